"""An `LLM` is a guest in its program: it changes no setting, and it never ends the process."""

import asyncio
import gc
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch

from tests.support.engines import LocalLLM, greedy
from tests.support.models import random_tokens
from tests.support.processes import thread_ids
from tests.support.sameness import sixteen_requests
from tests.support.servers import wait_for

REQUESTS = sixteen_requests(longest=100, max_tokens=8)

# It is written as for vLLM, and has no `if __name__ == "__main__"`.
SCRIPT = """
    import sys
    from vllm import LLM, SamplingParams

    prompts = ["Hello, my name is", "The capital of France is", "The future of AI is"]
    sampling_params = SamplingParams(temperature=0.8, top_p=0.95, max_tokens=10, seed=1)
    llm = LLM(
        model=sys.argv[1],
        tensor_parallel_size=2,
        enable_expert_parallel=True,
        distributed_executor_backend="mp",
        max_model_len=1024,
        gpu_memory_utilization=0.7,
        enforce_eager=True,
        trust_remote_code=True,
        disable_log_stats=False,
        revision="main",
        compilation_config={"level": 0},
    )
    for output in llm.generate(prompts, sampling_params):
        print(f"Prompt: {output.prompt!r}, Generated text: {output.outputs[0].text!r}")
"""


def test_a_vllm_script_with_tensor_and_expert_parallelism_runs(llm, tiny, tmp_path):
    script = tmp_path / "offline.py"
    script.write_text(textwrap.dedent(SCRIPT).replace("from vllm import", "from baton import"))
    done = subprocess.run([sys.executable, script, tiny], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    prompts = ["Hello, my name is", "The capital of France is", "The future of AI is"]
    params = greedy(10, temperature=0.8, top_p=0.95, seed=1, ignore_eos=False)
    assert done.stdout.splitlines() == [
        f"Prompt: {output.prompt!r}, Generated text: {output.outputs[0].text!r}"
        for output in llm.generate(prompts, params)
    ]


def test_two_llms_and_their_callers_do_not_disturb_each_other(llm, tiny_of):
    other = LocalLLM(tiny_of("qwen3_moe"), threads=3, dtype="bfloat16", kernels="portable")
    expected = [each.answers(REQUESTS) for each in (llm, other)]

    def logprobs(each):
        outputs = each.generate(*zip(*REQUESTS, strict=True), use_tqdm=False)
        return [output.outputs[0].logprobs for output in outputs]

    with ThreadPoolExecutor(4) as callers:
        got = list(callers.map(logprobs, [llm, other] * 2))
    assert (
        got == [[[each.logprobs for each in answer] for answer in batch] for batch in expected] * 2
    )
    other.close()
    assert llm.answers(REQUESTS) == expected[0]
    with pytest.raises(RuntimeError, match="closed"):
        other.generate("a")


def torch_settings():
    with ThreadPoolExecutor(1) as new_thread:
        threads = torch.get_num_threads(), new_thread.submit(torch.get_num_threads).result()
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    return threads, modes, torch.get_rng_state().tolist()


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_torch_keeps_its_settings(tiny, kernels):
    before = torch_settings()
    with LocalLLM(tiny, threads=torch.get_num_threads() + 1, kernels=kernels) as llm:
        llm.answers(REQUESTS[:4])
        assert torch_settings() == before
    assert torch_settings() == before


def test_deleting_an_llm_ends_its_threads(tiny):
    LocalLLM(tiny).answer("a", greedy(2))  # Libraries start threads of their own on first use.
    gc.collect()
    before = thread_ids()
    llm = LocalLLM(tiny, threads=4)
    llm.answer("a", greedy(2))
    assert thread_ids() - before
    del llm
    wait_for(lambda: thread_ids() <= before, 10)


def test_a_forked_child_gets_an_error_and_does_not_hang(llm):
    with mock.patch("os.getpid", return_value=1), pytest.raises(RuntimeError, match="fork"):
        llm.generate("a")


def test_a_lost_rank_raises_and_the_program_goes_on(llm, tiny):
    earlier = set(psutil.Process().children())
    with LocalLLM(tiny, tensor_parallel_size=2) as pair, ThreadPoolExecutor(1) as caller:
        (follower,) = set(psutil.Process().children()) - earlier
        running = caller.submit(pair.generate, random_tokens(5), greedy(100_000))
        wait_for(lambda: pair.metric("vllm:generation_tokens_total"))
        follower.kill()
        with pytest.raises(RuntimeError, match="Rank 1"):
            running.result()
        with pytest.raises(RuntimeError, match="Rank 1"):
            pair.generate("a")
    assert len(llm.answer("a", greedy(3))) == 3


def test_an_interrupted_call_stops_its_work_and_leaves_the_llm_usable(tiny, request):
    # A shell starts a background job with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def press_ctrl_c():
        wait_for(lambda: llm.metric("vllm:generation_tokens_total"))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with LocalLLM(tiny) as llm, ThreadPoolExecutor(1) as user:
        user.submit(press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["a", "b"], greedy(100_000))
        wait_for(lambda: llm.metric("vllm:num_requests_running") == 0, 10)
        assert len(llm.answer("a", greedy(3))) == 3


def test_an_interrupt_just_after_the_work_has_begun_stops_it_too(llm):
    began, ended, submit = threading.Event(), threading.Event(), asyncio.run_coroutine_threadsafe

    async def work(_):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    def interrupted(*arguments):
        submit(*arguments)
        assert began.wait(60)
        raise KeyboardInterrupt

    with (
        mock.patch("asyncio.run_coroutine_threadsafe", interrupted),
        pytest.raises(KeyboardInterrupt),
    ):
        llm.on_its_loop(work)
    assert ended.wait(60)
