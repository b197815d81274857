"""The configuration's JSON Schema agrees with the reader.

Given a key or a word that is far from any it knows, the reader lists those that it does know. So the binary itself says
what each place in every-key.yaml takes.
"""

import json
import re
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from manual import ROOT, save
from product import SCHEMA, load, reader_problems, schema_problems

STRANGE = "z" * 20
PROJECTS = [ROOT / "crates/cli/template/retinue.yaml", ROOT / "examples/remote/operations.yaml"]
PROJECTS += [*ROOT.glob("examples/*/retinue.yaml"), *ROOT.glob("deploy/**/retinue.yaml")]


@pytest.fixture
def config():
    return load(Path(__file__).with_name("every-key.yaml"))


@pytest.fixture
def read(tmp_path):
    def read(config):
        save("{}", tmp_path / "script.yaml")
        save(json.dumps(config), tmp_path / "retinue.yaml")
        return reader_problems(tmp_path / "retinue.yaml")

    return read


def forms(rule):
    """A rule of the schema, and those that it offers."""
    return [rule, *(form for part in rule.get("anyOf", []) for form in forms(part))]


def places(value, rule=SCHEMA):
    """Each `(container, key, rule)` below a value."""
    for form in forms(rule):
        if isinstance(value, list) and "items" in form:
            children = [(index, form["items"]) for index in range(len(value))]
        elif isinstance(value, dict) and "additionalProperties" in form:
            children = [(key, form.get("properties", {}).get(key) or form["additionalProperties"]) for key in value]
        else:
            continue
        for key, child in children:
            if child is False:
                continue
            yield from ((value, key, form) for form in forms(child))
            yield from places(value[key], child)


def maps(config):
    """Each map with fixed keys, and its rule."""
    below = [(within[key], rule) for within, key, rule in places(config) if isinstance(within[key], dict)]
    return [(config, SCHEMA), *((value, rule) for value, rule in below if is_closed(rule))]


def is_closed(rule):
    return rule.get("additionalProperties") is False


def all_rules(rule=SCHEMA):
    yield rule
    parts = [*rule.get("properties", {}).values(), *rule.get("anyOf", [])]
    for part in [*parts, rule.get("items"), rule.get("additionalProperties")]:
        if isinstance(part, dict):
            yield from all_rules(part)


@contextmanager
def changed(within, key, value):
    before = within.copy()
    within[key] = value
    yield
    within.clear()
    within.update(before) if isinstance(within, dict) else within.extend(before)


def offered(problems):
    """What the reader takes in place of the strange key or word."""
    (fix,) = [problem["fix"] for problem in problems if f"`{STRANGE}`" in problem["cause"]]
    return set(re.findall(r"`([^`]+)`", fix))


def test_the_binary_prints_a_valid_schema():
    Draft7Validator.check_schema(SCHEMA)


def test_every_key_is_described():
    keys = [pair for rule in all_rules() for pair in rule.get("properties", {}).items()]
    assert [key for key, rule in keys if "description" not in rule] == []


@pytest.mark.parametrize("path", PROJECTS, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_projects_in_the_repository_pass(path):
    assert schema_problems(load(path)) == []


def test_both_accept_every_kind_of_value(config, read):
    assert (read(config), schema_problems(config)) == ([], [])


def test_a_misspelt_key_is_rejected():
    (problem,) = schema_problems({"agents": {"lead": {"model": "openai/gpt-6.1-terra", "max_step": 3}}})
    assert "'max_step' was unexpected" in problem


def test_both_know_the_same_keys(config, read):
    known = defaultdict(set)
    for value, rule in maps(config):
        with changed(value, STRANGE, 1):
            known[id(rule)] |= offered(read(config))
    for _, rule in maps(config):
        assert known[id(rule)] == rule["properties"].keys()
    in_schema = {key for rule in all_rules() for key in rule.get("properties", {})}
    assert set().union(*known.values()) == in_schema


def test_both_know_the_same_words(config, read):
    known = {}
    for within, key, rule in list(places(config)):
        if within[key] in rule.get("enum", []):
            with changed(within, key, STRANGE):
                known[id(rule)] = offered(read(config))
    assert known
    for rule in all_rules():
        if "enum" in rule:
            assert known.get(id(rule)) == set(rule["enum"])


def test_both_have_the_same_bounds_on_whole_numbers(config, read):
    bounds = {}
    for value, rule in maps(config):
        for key, child in rule["properties"].items():
            if "maximum" in child and (id(rule), key) not in bounds:
                with changed(value, key, -1):
                    bounds[id(rule), key] = f"from {child['minimum']} to {child['maximum']}", read(config)
    assert bounds
    for expected, problems in bounds.values():
        assert problems[0]["cause"].endswith(expected)


def test_the_schema_takes_an_empty_value_wherever_the_reader_does(config, read):
    for value, rule in maps(config):
        for key, child in rule["properties"].items():
            if not Draft7Validator(SCHEMA).evolve(schema=child).is_valid(None):
                with changed(value, key, None):
                    assert read(config) != [], key
    emptied = {"providers": {"openai": None}, "tools": None, "agents": {"a": {"model": "openai/m", "remote": None}}}
    assert (read(emptied), schema_problems(emptied)) == ([], [])


def test_the_schema_refuses_a_safety_key_without_a_value(config, read):
    refused, probed = set(), set()
    for value, rule in maps(config):
        for key, child in rule["properties"].items():
            if (id(rule), key) in probed:
                continue
            probed.add((id(rule), key))
            with changed(value, key, None):
                if any(f"`{key}` has no value" in problem["cause"] for problem in read(config)):
                    refused.add(key)
                    assert not Draft7Validator(SCHEMA).evolve(schema=child).is_valid(None), key
    assert {"needs_approval", "api_keys", "token_env"} <= refused
