#!/bin/sh
# Checks the web console. The tests drive RETINUE_BIN, by default what `cargo build` made, in the browser at CHROMIUM,
# by default /usr/bin/chromium. Types need `tsc` 5.7 or later on the path. Arguments go to pytest.
set -eu

here=$(dirname "$0")

# conda-forge's `tsc` finds its files through this variable, which only an activated environment has.
tsc=$(command -v tsc) || { echo "tsc is missing; install TypeScript 5.7 or later" >&2; exit 1; }
CONDA_PREFIX="${tsc%/bin/tsc}" "$tsc" --project "$here"

exec "$here/../pytest.sh" console "$@"
