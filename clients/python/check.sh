#!/bin/sh
# Checks the Python client. The tests drive RETINUE_BIN, by default what `cargo build` made. Arguments go to pytest.
set -eu

# A relative path is from the caller's folder, which is about to be left.
case "${RETINUE_BIN:-/}" in
    /*) ;;
    *) export RETINUE_BIN="$PWD/$RETINUE_BIN" ;;
esac

cd "$(dirname "$0")"
root=$(cd ../.. && pwd)
venv="$root/target/python-venv"
example="$root/examples/on-call"

# A build cache can bring back a part of the folder, or one whose interpreter is gone.
"$venv/bin/python" -m pip --version >/dev/null 2>&1 || "${PYTHON:-python3}" -m venv --clear "$venv"
PATH="$venv/bin:$PATH"
python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'

python generate.py --check
ruff check --no-cache --config pyproject.toml . "$example"
ruff format --no-cache --config pyproject.toml --check . "$example"
mypy --cache-dir "$root/target/mypy" src generate.py "$example"
pytest -p no:cacheprovider "$@"
