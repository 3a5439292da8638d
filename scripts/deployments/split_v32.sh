#!/usr/bin/env bash
# Serves DeepSeek-V3.2 on one machine, with 8 ranks for prefill and 8 for decode, and puts load on
# it. It uses ports 8000 to 8002.
# Usage: [MODEL=...] split_v32.sh [bench flags]. Without MODEL the script makes a tiny checkpoint.
source "$(dirname "$0")/common.sh"
model=${MODEL:-}
[[ -n $model ]] || tiny_model deepseek_v32

worker=(baton serve "$model" -tp=2 -dp 4 --trust-remote-code --enable-expert-parallel
  --gpu_memory_utilization=0.9 --max-model-len 102400 --tokenizer-mode=deepseek_v32 --enable-eplb
  --kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'
  --num-gpu-blocks-override 2000
  --speculative-config.method=mtp --speculative-config.num_speculative_tokens=1)

"${worker[@]}" --all2all-backend=deepep_high_throughput --eplb-config \
  '{"window_size":"32","step_interval":"32","num_redundant_experts":"8", "async": "True"}' &
await_health 8000 $!
"${worker[@]}" --all2all-backend=deepep_low_latency --port 8002 &
await_health 8002 $!
baton router --prefiller-hosts 127.0.0.1 --decoder-host 127.0.0.1 --prefiller-ports 8000 \
  --decoder-ports 8002 --port 8001 &
await_health 8001 $!

baton bench serve --port 8001 --random-input-len 4096 --random-output-len 200 --num-prompts 500 \
  --max-concurrency 128 --seed 7 --model "$model" "$@"
check_empty 8000
check_empty 8002
