#!/usr/bin/env bash
# Runs the kernels' tests under AddressSanitizer and UBSan, on a build of their own. Needs gcc.
# Arguments replace the list of tests.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

mkdir "$scratch/source"
git ls-files -z --cached --others --exclude-standard | tar -c --null -T - | tar -x -C "$scratch/source"
# With optimisation on, the instrumented kernels take a very long time to compile.
flags="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer"
BATON_CXXFLAGS="$flags -O0 -g1" LDFLAGS=$flags .venv/bin/python -m pip install -q --no-deps \
  --no-build-isolation --target "$scratch/site" "$scratch/source"
compgen -G "$scratch/site/baton/shared/ops/native/_portable*.so" >/dev/null

(($#)) || set -- tests/shared/ops tests/decode/test_indexer.py tests/shared/parallel/test_layouts.py \
  -k 'not test_layouts or balanced-async or uneven'
# Python is not built with the sanitizers, so their runtime is preloaded and leaks are not checked.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0 PYTHONPATH="$scratch/site" .venv/bin/python -m pytest -s "$@"
