"""The two judges of a configuration: the binary's reader, and the schema."""

import json
import os
import subprocess
from pathlib import Path

from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from manual import ROOT

BINARY = Path(os.environ.get("RETINUE_BIN", ROOT / "target/debug/retinue"))
SCHEMA = json.loads(subprocess.check_output([BINARY, "schema"]))

# Seconds. Only a failing test waits this long.
PATIENCE = 60


def load(path):
    """As YAML 1.2, in which `on` is not a boolean."""
    return YAML(typ="safe", pure=True).load(path)


def reader_problems(path):
    command = [BINARY, "check", "--json", "--config", path]
    checked = subprocess.run(command, env={}, stdout=subprocess.PIPE, timeout=PATIENCE)
    return json.loads(checked.stdout)["problems"] if checked.returncode else []


def schema_problems(config):
    return [f"{error.json_path}: {error.message}" for error in Draft7Validator(SCHEMA).iter_errors(config)]
