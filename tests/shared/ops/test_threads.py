"""A back end has threads of its own, and leaves torch's settings alone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from baton.shared.models.loader import ModelPlan
from baton.shared.ops.encodings.int8 import Int8
from baton.shared.ops.interface import MatrixFormat
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.options import ModelOptions
from baton.shared.torch_threads import limit_torch_threads, limited_torch_threads
from tests.support.kernels import packed, run
from tests.support.processes import thread_ids
from tests.support.servers import wait_for


def multiplier(backend, x, stack):
    weight = packed(backend, stack, MatrixFormat(512, 512, Int8.rotating(512)))
    return lambda: run(backend, lambda ops: ops.linear(x, weight), len(x))


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def test_two_back_ends_compute_at_once_and_give_the_same_bits(native):
    x, stack, other = torch.randn(50, 512), torch.randn(1, 512, 512), NativeBackend(native.name)
    expected, together = multiplier(other, x, stack)(), threading.Barrier(2)
    other.set_threads(2)

    def repeat(backend):
        multiply = multiplier(backend, x, stack)
        together.wait()
        return all(torch.equal(multiply(), expected) for _ in range(100))

    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(repeat, [native, other]))


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_threads_start_with_the_first_work_and_end_with_their_own_back_end(native, ending):
    x, stack = torch.randn(50, 512), torch.randn(1, 512, 512)
    multiplier(native, x, stack)()
    before, backend = thread_ids(), NativeBackend(native.name)
    backend.set_threads(4)
    assert thread_ids() <= before
    multiplier(backend, x, stack)()
    assert len(thread_ids() - before) == 3
    if ending == "closed":
        backend.close()
    else:
        del backend
    wait_for(lambda: thread_ids() <= before, 5)
    multiplier(native, x, stack)()
    assert thread_ids() <= before  # It still has the threads that it had.


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_plan_starts_no_thread_and_loading_keeps_torchs_settings(tiny, kernels):
    before, count, default = (
        thread_ids(),
        torch.get_num_threads(),
        on_a_new_thread(torch.get_num_threads),
    )
    plan = ModelPlan(ModelOptions(tiny, quantization="w8a8", kernels=kernels, threads=count + 1))
    wait_for(lambda: thread_ids() <= before, 5)
    plan.load().backend.close()
    assert (torch.get_num_threads(), on_a_new_thread(torch.get_num_threads)) == (count, default)


def test_a_limit_on_torch_holds_for_one_thread_alone():
    count, default = torch.get_num_threads(), on_a_new_thread(torch.get_num_threads)

    def compute():
        limit_torch_threads(1)
        before, x = thread_ids(), torch.randn(1000, 1000)
        (x @ x).exp().sum()
        return torch.get_num_threads(), thread_ids() - before

    assert on_a_new_thread(compute) == (1, set())
    with limited_torch_threads(count + 1):
        assert torch.get_num_threads() == count + 1
    assert (torch.get_num_threads(), on_a_new_thread(torch.get_num_threads)) == (count, default)
