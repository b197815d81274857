#!/bin/sh
# Checks the web console. The tests drive RETINUE_BIN, by default what `cargo build` made, in the browser at CHROMIUM,
# by default /usr/bin/chromium. Types need `tsc` 5.7 or later on the path. Arguments go to pytest.
set -eu

# A relative path is from the caller's folder, which is about to be left.
case "${RETINUE_BIN:-/}" in
    /*) ;;
    *) export RETINUE_BIN="$PWD/$RETINUE_BIN" ;;
esac

cd "$(dirname "$0")"
venv="$(cd ../.. && pwd)/target/console-venv"

# conda-forge's `tsc` finds its files through this variable, which only an activated environment has.
tsc=$(command -v tsc) || { echo "tsc is missing; install TypeScript 5.7 or later" >&2; exit 1; }
CONDA_PREFIX="${tsc%/bin/tsc}" "$tsc" --project .

# A build cache can bring back a part of the folder, or one whose interpreter is gone.
"$venv/bin/python" -m pip --version >/dev/null 2>&1 || "${PYTHON:-python3}" -m venv --clear "$venv"
PATH="$venv/bin:$PATH"
python -m pip install --quiet --disable-pip-version-check --requirement requirements.txt

ruff check --no-cache .
ruff format --no-cache --check .
pytest -p no:cacheprovider "$@"
