"""The manual's pages, with their samples, links and anchors.

A `yaml` sample is a whole configuration, and must pass `retinue check` and the schema. A page's `sh` and `python`
samples run in order and must succeed. They start in a copy of the checkout, and share one terminal's folder and
variables. HTML comments right before a fence, one to a line, change that:

    <!-- not run: REASON -->    It is left out.
    <!-- file: PATH -->         It is saved there. Of YAML files, only a `retinue.yaml` is a configuration.
    <!-- given: COMMAND -->     That runs first.
    <!-- with: COMMAND -->      That server runs for as long as the sample does.
    <!-- keeps running -->      It is a server: once it listens the page goes on, as in another terminal.
    <!-- stdin: LINE -->        It reads that line, and otherwise nothing.
    <!-- exits: CODE -->        It must end with that status.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[3]
MARKS = {"not run", "file", "given", "with", "keeps running", "stdin", "exits"}


@dataclass
class Sample:
    place: str
    language: str
    text: str
    marks: dict[str, str]

    @property
    def is_program(self):
        return self.language in ("sh", "python") and not self.marks.keys() & {"not run", "file"}

    @property
    def is_configuration(self):
        name = Path(self.marks.get("file", "retinue.yaml")).name
        return self.language == "yaml" and name == "retinue.yaml" and "not run" not in self.marks


class Page:
    def __init__(self, path):
        self.path, self.name = path, str(path.relative_to(ROOT))
        self.samples, self.links, self.anchors = [], [], set()
        marks, headings = {}, Counter()
        tokens = MarkdownIt("commonmark").enable("table").parse(path.read_text(encoding="utf-8"))
        for before, token in zip([None, *tokens], tokens, strict=False):
            if token.type == "fence":
                self.samples.append(Sample(f"{self.name}:{token.map[0] + 1}", token.info, token.content, marks))
            comment = token.type == "html_block" and re.fullmatch(
                r"<!-- ([^:]+?)(?:: (.+))? -->", token.content.strip()
            )
            marks = marks | {comment[1]: comment[2] or ""} if comment else {}
            if token.type != "inline":
                continue
            self.links += [
                child.attrs[key] for child in token.children for key in ("href", "src") if key in child.attrs
            ]
            if before.type == "heading_open":
                # As GitHub makes them.
                title = "".join(child.content for child in token.children)
                anchor = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
                self.anchors.add(f"{anchor}-{headings[anchor]}" if headings[anchor] else anchor)
                headings[anchor] += 1


page_at = cache(Page)

PAGES = [page_at(path) for glob in ("*.md", "docs/**/*.md", "examples/README.md") for path in sorted(ROOT.glob(glob))]
SAMPLES = [sample for page in PAGES for sample in page.samples]


def save(text, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
