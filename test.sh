#!/usr/bin/env bash
# Runs the quick set of tests, in two processes. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")"
scripts/setup.sh dev
exec .venv/bin/python -m pytest -n 2 "$@"
