#!/usr/bin/env bash
# Serves DeepSeek-R1 in W8A8 on 16 ranks, on port 8006, and puts load on it.
# Usage: [MODEL=...] r1_w8a8.sh N [bench flags]. N is the expert_tensor_parallel_size: with 1 each
# rank holds whole experts, and with 16 a slice of every expert.
# Without MODEL the script makes a tiny checkpoint.
slices=${1:?Give the expert_tensor_parallel_size, such as 1 or 16.}
source "$(dirname "$0")/common.sh"
model=${MODEL:-}
if [[ -z $model ]]; then
  tiny_model deepseek_v3
  model=$(python -m tests.support.quantizers "$model" "$scratch")
fi

baton serve --model="$model" --trust-remote-code --distributed-executor-backend=mp -tp=16 -dp=1 \
  --port 8006 --max-num-seqs 24 --max-model-len 32768 --max-num-batched-tokens 32768 \
  --block-size 128 --enable-expert-parallel --compilation_config 0 --gpu-memory-utilization 0.96 \
  --additional-config "{\"expert_tensor_parallel_size\":$slices, \"ascend_scheduler_config\":{}}" &
await_health 8006 $!

baton bench serve --port 8006 --num-prompts 48 --max-concurrency 24 --model "$model" "${@:2}"
check_empty 8006
