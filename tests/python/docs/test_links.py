"""The manual's links lead somewhere, and its tables of reference are whole."""

import re
import subprocess
from urllib.parse import unquote, urlsplit

import pytest

from manual import PAGES, ROOT, page_at
from product import BINARY


def resolves(page, link):
    parts = urlsplit(link)
    target = (page.path.parent / unquote(parts.path)).resolve() if parts.path else page.path
    return target.exists() and (not parts.fragment or unquote(parts.fragment) in page_at(target).anchors)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert [link for link in page.links if not urlsplit(link).scheme and not resolves(page, link)] == []


def test_the_readme_lists_every_page():
    assert {page.name for page in PAGES} - set(page_at(ROOT / "README.md").links) == {"README.md"}


def commands_and_flags(words):
    usage = subprocess.check_output([BINARY, *words, "--help"], env={}, text=True)
    yield from re.findall(r"^ +(?:-\w, )?(--[\w-]+)", usage, re.M)
    for command in re.findall(r"^  ([a-z]+) ", usage.partition("Commands:\n")[2].partition("\n\n")[0], re.M):
        if command != "help":
            yield command
            yield from commands_and_flags([*words, command])


def test_the_command_line_page_names_every_command_and_flag():
    page = (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
    offered = set(commands_and_flags([])) - {"--help", "--version"}
    assert {"decide", "--listen"} <= offered
    assert {word for word in offered if not re.search(rf"`(retinue )?{word}[ `]", page)} == set()
