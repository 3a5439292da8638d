#!/usr/bin/env bash
# Checks the Triton back end's answers on a GPU, and then times it. It uses no network, and time
# limits keep it under ten minutes. Run `scripts/setup.sh dev` first. docs/gpu.md explains the report.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-.venv/bin/python}
export HF_HUB_OFFLINE=1

fail() {
  echo "$1" >&2
  exit 2
}

flags=" $*"
known='^( --tiny| --patient| --layers[ =][1-9][0-9]*)* ?$'
[[ $flags =~ $known ]] || fail "Usage: scripts/gpu_check.sh [--tiny] [--layers N] [--patient]"
"$python" -c 'import pytest, triton, xdist' || fail "Run scripts/setup.sh dev first."

limit=170 processes=12 chosen=''
[[ $flags == *--patient* ]] && limit=0
[[ $flags == *--tiny* ]] && limit=0 processes=1 chosen=granitemoe-w8a8
if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  [[ $flags == *--tiny* ]] ||
    fail "There is no GPU, or torch has no CUDA. --tiny runs a toy in Triton's interpreter."
  export TRITON_INTERPRET=1
fi

echo "== Correctness"
timeout -s INT -k 5 "$limit" "$python" -m pytest -q --tb=line --show-capture=no \
  -n auto --maxprocesses "$processes" --dist worksteal -m 'not exhaustive' -k "$chosen" \
  tests/triton/test_models.py tests/triton/test_kernels.py tests/triton/test_fusion.py
correctness=$?
echo "== Speed"
"$python" -m benchmarks.gpu "$@"
speed=$?

case $correctness in
  0) echo "Correctness: passed." ;;
  124 | 137) echo "Correctness: NOT FINISHED in $limit s. Run it again, now that kernels are compiled." ;;
  *) echo "Correctness: FAILED." ;;
esac
((correctness == 0 && speed == 0))
