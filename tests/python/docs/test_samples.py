"""Every sample in the manual works, or says why it is not run. manual.py explains the marks."""

import json
import re

import pytest

from manual import MARKS, PAGES, SAMPLES, save
from product import load, reader_problems, schema_problems
from terminal import Terminal

# A run succeeds although one of its calls failed, and an RPC although its run did.
HIDDEN_FAILURE = re.compile(r'^ *\[.*\] \S+ failed: |FINISH_REASON_ERROR|"finishReason":"error"|^event: error', re.M)

CONFIGURATIONS = [pytest.param(page, s, id=s.place) for page in PAGES for s in page.samples if s.is_configuration]
WITH_PROGRAMS = [pytest.param(page, id=page.name) for page in PAGES if any(s.is_program for s in page.samples)]


def test_no_sample_escapes_by_its_language_or_a_mark():
    assert CONFIGURATIONS
    assert WITH_PROGRAMS
    for sample in SAMPLES:
        assert sample.language in ("sh", "python", "yaml", "json", "markdown", "text"), sample.place
        assert sample.marks.keys() <= MARKS, sample.place
        assert sample.marks.get("not run") != "", f"{sample.place} gives no reason"
        if sample.language == "json" and "not run" not in sample.marks:
            assert isinstance(json.loads(sample.text), dict | list), sample.place


@pytest.mark.parametrize(("page", "sample"), CONFIGURATIONS)
def test_configuration(page, sample, tmp_path):
    for file in page.samples:
        if "file" in file.marks:
            save(file.text, tmp_path / file.marks["file"])
    path = tmp_path / sample.marks.get("file", "retinue.yaml")
    save(sample.text, path)
    assert reader_problems(path) == []
    assert schema_problems(load(path)) == []


@pytest.mark.parametrize("page", WITH_PROGRAMS)
def test_programs(page, tmp_path):
    with Terminal(tmp_path) as terminal:
        for sample in page.samples:
            if "file" in sample.marks:
                save(terminal.on_free_ports(sample.text), terminal.folder / sample.marks["file"])
            elif sample.is_program:
                status, output = terminal.follow(sample)
                print(f"{sample.place}\n{sample.text}{output}")
                assert status == int(sample.marks.get("exits", 0)), sample.place
                assert not HIDDEN_FAILURE.search(output), sample.place
