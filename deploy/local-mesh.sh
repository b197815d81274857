#!/usr/bin/env bash
# Runs the five services as separate processes on this machine, with the API on 127.0.0.1:7700. Ctrl-C stops them.
#
#   deploy/local-mesh.sh CONFIG DATABASE_URL [WORKERS]
#
# RETINUE names the binary (default: retinue), and PORT moves the API; the next three ports are used too.
set -euo pipefail

config=${1:?give the configuration file} database=${2:?give the database URL} workers=${3:-2}
port=${PORT:-7700}
export RETINUE_CONFIG=$config
export RETINUE_STORE=http://127.0.0.1:$((port + 1))
export RETINUE_APPROVALS=http://127.0.0.1:$((port + 2))
export RETINUE_ORCHESTRATOR=http://127.0.0.1:$((port + 3))

# Each process in a group of its own, so that Ctrl-C reaches only this script, which stops the store last.
set -m
serve() { "${RETINUE:-retinue}" serve --role "$1" --listen "127.0.0.1:$2" </dev/null & }
stop() { kill "$@" 2>/dev/null || true; wait "$@" || true; }

RETINUE_DATABASE=$database serve store $((port + 1))
store=$! others=()
trap 'stop "${others[@]}"; stop "$store"' EXIT
serve approvals $((port + 2)); others+=($!)
serve orchestrator $((port + 3)); others+=($!)
for _ in $(seq "$workers"); do serve worker 0; others+=($!); done
serve gateway "$port"; others+=($!)
wait "$store"
