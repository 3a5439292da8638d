#!/usr/bin/env bash
# Serves a model through a router, a prefill and a decode worker. Usage: ./launch.sh [MODEL] [flags]
set -euo pipefail
root=$(dirname "$0")
"$root/scripts/setup.sh"
exec "$root/.venv/bin/baton" up "$@"
