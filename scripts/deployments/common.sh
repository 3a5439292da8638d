# Set-up and functions that the other scripts in this folder source.
set -euo pipefail
cd "$(dirname "$0")/../.."
scripts/setup.sh dev
PATH="$PWD/.venv/bin:$PATH"
scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$scratch"' EXIT

# Usage: tiny_model ARCH [flags]. Sets $model, and keeps its packed weights out of the user's cache.
tiny_model() {
  model=$scratch/model
  export BATON_CACHE_DIR=$scratch/packed
  python -m tests.support.tiny "$1" "$model" "${@:2}"
}

# Usage: await_health PORT PID. Waits until the server is healthy, and fails if its process exits.
await_health() {
  until curl -fs --noproxy '*' -m 2 -o /dev/null "http://127.0.0.1:$1/health"; do
    kill -0 "$2"
    sleep 0.5
  done
}

# Usage: check_empty PORT. Prints a worker's counters, and fails if it still holds a request,
# a block or a lease, or if a KV transfer has failed.
check_empty() {
  local metrics held='vllm:num_requests_running|vllm:num_requests_waiting'
  held+='|vllm:kv_cache_usage_perc|baton:kv_leases|baton:kv_transfer_failures_total'
  metrics=$(curl -fs --noproxy '*' "http://127.0.0.1:$1/metrics" | sed 's/{.*}//')
  echo "The worker on port $1:"
  grep -E "^($held|baton:expert_|baton:kv_received|vllm:num_preemptions)" <<<"$metrics"
  [[ $(grep -cE "^($held) 0.0$" <<<"$metrics") == 5 ]]
}
