#!/bin/sh
# Checks the manual's samples and links, and the configuration's schema. The tests drive RETINUE_BIN, by default what
# `cargo build` made. The samples need bash, curl 7.82 or later, jq and grpcurl on the path. Arguments go to pytest.
set -eu

for program in bash curl jq grpcurl; do
    command -v "$program" >/dev/null || { echo "$program is missing; install it" >&2; exit 1; }
done

exec "$(dirname "$0")/../pytest.sh" docs "$@"
