#!/usr/bin/env bash
# Writes .env beside compose.yaml, with random secrets that only its owner can read.
set -euo pipefail

file=$(dirname "$0")/.env
if [[ -e $file ]]; then
  echo "$file exists and is kept: the database has the password in it." >&2
  exit 0
fi

umask 077
{
  echo COMPOSE_PROJECT_NAME=retinue
  for name in RETINUE_API_KEY RETINUE_MESH_TOKEN RETINUE_METRICS_TOKEN POSTGRES_PASSWORD; do
    secret=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')
    echo "$name=$secret"
  done
} >"$file"
echo "Wrote $file." >&2
