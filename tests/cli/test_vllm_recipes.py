"""The flags of command lines in vllm-project/recipes, on a tiny checkpoint of the same family."""

import shlex

import pytest

from baton.cli.main import build_parser, parse_command_line
from baton.flags.engine_flags import worker_options
from baton.flags.vllm_table import SERVE
from tests.support import vllm_page
from tests.support.servers import run_baton

TOOLS = "--enable-auto-tool-choice --tool-call-parser"
NIXL = '{"kv_connector":"NixlConnector","kv_role":"kv_producer","kv_load_failure_policy":"fail"}'
HOPPER = """
no-enable-prefix-caching: true
max-cudagraph-capture-size: 2048
max-num-batched-tokens: 8192
stream-interval: 20
"""
STARTING = [
    ("deepseek_v3", "--trust-remote-code --tensor-parallel-size 8 --enable-expert-parallel"),
    (
        "deepseek_v32",
        f"--tensor-parallel-size 8 --tokenizer-mode deepseek_v32 {TOOLS} deepseek_v32 "
        "--reasoning-parser deepseek_v3",
    ),
    (
        "glm4_moe",
        "--tensor-parallel-size 4 --speculative-config.method mtp "
        f"--speculative-config.num_speculative_tokens 1 {TOOLS} glm47 --reasoning-parser glm45",
    ),
    (
        "glm_moe_dsa",
        "--tensor-parallel-size 8 --speculative-config.method mtp "
        f"--speculative-config.num_speculative_tokens 3 {TOOLS} glm47 --reasoning-parser glm45 "
        "--chat-template-content-format=string --served-model-name glm-5.1-fp8",
    ),
    ("gemma4_text", "--max-model-len 32768 --gpu-memory-utilization 0.90"),
    ("gemma4_text", """--max-model-len 8192 --limit-mm-per-prompt '{"image": 4, "audio": 1}'"""),
    (
        "minimax_m2",
        f"--data-parallel-size 8 --enable-expert-parallel {TOOLS} minimax_m2 "
        "--reasoning-parser minimax_m2 --compilation-config "
        """'{"mode":3,"pass_config":{"fuse_minimax_qk_norm":true}}'""",
    ),
    (
        "minimax_m2",
        f"--tensor-parallel-size 2 --attention-backend ROCM_AITER_FA {TOOLS} minimax_m2 "
        "--reasoning-parser minimax_m2 --trust-remote-code",
    ),
    (
        "gpt_oss",
        "--tensor-parallel-size=8 --attention-backend ROCM_AITER_UNIFIED_ATTN "
        "-cc.pass_config.fuse_rope_kvcache=True -cc.use_inductor_graph_partition=True "
        "--gpu-memory-utilization 0.95 --block-size=64",
    ),
    ("gpt_oss", "--config hopper.yaml --tensor-parallel-size 1"),
    (
        "qwen3_moe",
        f"--max-model-len 32000 --enable-expert-parallel --tensor-parallel-size 8 {TOOLS} "
        "qwen3_coder",
    ),
    (
        "qwen3_moe",
        "--trust-remote-code -tp 4 --disable-log-requests --swap-space 32 "
        "--distributed-executor-backend mp --max-num-batched-tokens 32768 --max-model-len 32768 "
        "--no-enable-prefix-caching --gpu-memory-utilization 0.8",
    ),
    (
        "qwen3_next",
        "--tokenizer-mode auto --gpu-memory-utilization 0.8 --speculative-config "
        """'{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}' """
        "--tensor-parallel-size 4 --no-enable-chunked-prefill",
    ),
    (
        "qwen3_5_moe_text",
        "-dp 8 --enable-expert-parallel --mm-encoder-tp-mode data --mm-processor-cache-type shm "
        "--reasoning-parser qwen3 --enable-prefix-caching",
    ),
    (
        "kimi_k2",
        f"--tensor-parallel-size 8 --decode-context-parallel-size 8 {TOOLS} kimi_k2 "
        "--reasoning-parser kimi_k2 --trust-remote-code",
    ),
    (
        "kimi_k2",
        "-tp 4 --mm-encoder-tp-mode data --compilation_config.pass_config.fuse_allreduce_rms true "
        f"{TOOLS} kimi_k2 --reasoning-parser kimi_k2 --trust-remote-code",
    ),
]
REFUSED = [
    (
        "--kv-cache-dtype",
        "--trust-remote-code --tokenizer-mode auto --tensor-parallel-size 8 "
        "--pipeline-parallel-size 2 --dtype bfloat16 --quantization fp8 --max-model-len 2048 "
        "--max-num-seqs 1 --max-num-batched-tokens 1024 --enable-chunked-prefill "
        "--disable-log-requests --kv-cache-dtype fp8 -dcp 8",
    ),
    (
        "--data-parallel-rank",
        "--tensor-parallel-size 1 --data-parallel-size 4 --data-parallel-rank 0 "
        "--data-parallel-address 127.0.0.1 --data-parallel-rpc-port 1 --enable-expert-parallel "
        f"--kv-transfer-config '{NIXL}' --trust-remote-code",
    ),
    (
        "--speculative-config.method",
        "--tensor-parallel-size 8 --trust-remote-code --speculative-config "
        """'{"model": "a/b", "method": "eagle3", "num_speculative_tokens": 3}'""",
    ),
    (
        "--tokenizer-mode",
        f"--tokenizer_mode mistral --config_format mistral --load_format mistral {TOOLS} mistral",
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "line"), STARTING, ids=[family for family, _ in STARTING])
async def test_a_recipe_starts_and_answers(servers, tiny_of, tmp_path, family, line):
    """The line is checked as it stands. It then runs on one rank, or on two with whole experts."""
    (config := tmp_path / "hopper.yaml").write_text(HOPPER)
    words = ["serve", tiny_of(family), *shlex.split(line.replace(config.name, str(config)))]
    given = parse_command_line(words, build_parser())
    layout = worker_options(given).parallel.layout
    most = 2 if given.enable_expert_parallel else 1
    worker = servers.start(*words, "-tp", min(layout.tp, most), "-dp", min(layout.dp, most))
    assert (await worker.complete([5, 6, 7], max_tokens=3))["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize(("flag", "line"), REFUSED, ids=[flag for flag, _ in REFUSED])
def test_a_recipe_is_refused_for_a_feature_that_the_docs_list(flag, line):
    done = run_baton("serve", "./model", "--port", 0, *shlex.split(line))
    (message,) = done.stderr.splitlines()
    named = message.removeprefix("baton: error: ").split()[0]
    reason = SERVE.rules[named][-1].reason
    assert (done.returncode, named) == (1, flag) and message.endswith(reason)
    assert reason in vllm_page.PAGE.read_text().replace("`", "").partition("**Refused:**")[2]
