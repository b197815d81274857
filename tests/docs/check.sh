#!/bin/sh
# Checks the manual's samples and links, and the configuration's schema. The tests drive RETINUE_BIN, by default what
# `cargo build` made. The samples need bash, curl 7.82 or later, jq and grpcurl on the path. Arguments go to pytest.
set -eu

# A relative path is from the caller's folder, which is about to be left.
case "${RETINUE_BIN:-/}" in
    /*) ;;
    *) export RETINUE_BIN="$PWD/$RETINUE_BIN" ;;
esac

for program in bash curl jq grpcurl; do
    command -v "$program" >/dev/null || { echo "$program is missing; install it" >&2; exit 1; }
done

cd "$(dirname "$0")"
venv="$(cd ../.. && pwd)/target/docs-venv"

# A build cache can bring back a part of the folder, or one whose interpreter is gone.
"$venv/bin/python" -m pip --version >/dev/null 2>&1 || "${PYTHON:-python3}" -m venv --clear "$venv"
PATH="$venv/bin:$PATH"
python -m pip install --quiet --disable-pip-version-check --requirement requirements.txt

ruff check --no-cache .
ruff format --no-cache --check .
pytest -p no:cacheprovider "$@"
