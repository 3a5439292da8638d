#!/usr/bin/env bash
# Makes .venv and installs Baton into it, or does nothing if that is up to date.
# Usage: scripts/setup.sh [dev]
set -euo pipefail
cd "$(dirname "$0")/.."

# Two launches at once must not install over each other.
if command -v flock >/dev/null; then
  exec 9>.venv.lock
  flock 9
fi

stamp=".venv/installed${1:+-$1}"
wanted=$({ pwd; command -v "${CXX:-c++}" || true; cat pyproject.toml setup.py csrc/*; } | cksum)
built() { compgen -G 'shared/ops/native/_portable*.so' >/dev/null; }
state() { echo "$wanted $(built && echo native)"; }
if [[ $(cat "$stamp" 2>/dev/null) == "$(state)" ]]; then
  exit
fi

find_python() {
  for python in ${PYTHON:-} python3 python3.13 python3.12 python3.11; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  echo "Baton needs Python 3.11 or newer. Install one, or name it in \$PYTHON." >&2
  return 1
}

pip() { .venv/bin/python -m pip --disable-pip-version-check "$@"; }

# On Linux the default torch brings gigabytes of CUDA. Take a CPU build that pip already sees, or
# else let uv fetch PyTorch's own. If neither works, installing Baton brings the default torch.
install_cpu_torch() {
  local version
  version=$(pip index versions torch 2>/dev/null | grep -oE '[0-9.]+\+cpu' | head -n 1) || true
  [[ -n $version ]] && pip install -q "torch==$version" 'torch>=2.11' && return
  pip install -q uv && .venv/bin/uv pip install -q --python .venv --torch-backend cpu 'torch>=2.11'
}

if ! pip --version &>/dev/null; then
  python=$(find_python)
  echo "Creating .venv" >&2
  "$python" -m venv .venv
fi
if [[ $(uname) == Linux ]] && ! nvidia-smi &>/dev/null && ! pip show -q torch 2>/dev/null; then
  echo "Installing torch for the CPU" >&2
  install_cpu_torch || echo "No CPU build of torch was found; taking the default." >&2
fi
echo "Installing Baton and compiling its kernels, which takes a few minutes" >&2
rm -f shared/ops/native/*.so
pip install -q -e ".${1:+[$1]}"
if ! built; then
  echo "WARNING: THE NATIVE KERNELS DID NOT BUILD, so Baton will use its much slower torch back" \
    "end. Install a C++20 compiler and run this again; '.venv/bin/pip install -v -e .' shows why." >&2
fi
state | tee "$stamp" >.venv/installed
