#!/bin/sh
# Lints and runs one of the Python suites in this folder: tests/python/pytest.sh console|docs|interop [PYTEST ARGUMENTS].
# They drive RETINUE_BIN, by default what `cargo build` made.
set -eu

# A relative path is from the caller's folder, which is about to be left.
case "${RETINUE_BIN:-/}" in
    /*) ;;
    *) export RETINUE_BIN="$PWD/$RETINUE_BIN" ;;
esac

cd "$(dirname "$0")/$1"
venv="$(cd ../../.. && pwd)/target/$1-venv"
shift

# A build cache can bring back a part of the folder, or one whose interpreter is gone.
"$venv/bin/python" -m pip --version >/dev/null 2>&1 || "${PYTHON:-python3}" -m venv --clear "$venv"
PATH="$venv/bin:$PATH"
python -m pip install --quiet --disable-pip-version-check --requirement requirements.txt

ruff check --no-cache .
ruff format --no-cache --check .
pytest -p no:cacheprovider "$@"
