import asyncio
import os
import threading

import psutil
import pytest
import torch

from baton.shared.cores import ENTRY_BYTES, ClaimTable, CoreShare
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.interface import MatrixFormat
from tests.support.kernels import packed, run
from tests.support.servers import run_baton


@pytest.fixture
def pair(tmp_path):
    def make(cores, decode_share):
        (path := tmp_path / "claims_file").write_bytes(bytes(2 * ENTRY_BYTES))
        with path.open("r+b") as file:
            return [
                CoreShare(ClaimTable(file.fileno()), at, cores, decode_share) for at in range(2)
            ]

    return make


@pytest.mark.parametrize(
    ("cores", "share", "period"),
    [(2, 0.5, 1), (2, 0.25, 2), (1, 0.5, 2), (16, 0.25, 1), (2, None, 5)],
)
async def test_streams_rest_for_their_share_or_for_part_of_a_chunk(pair, cores, share, period):
    prefill, decode = pair(cores, share)
    prefill.claim(decoding=False)
    await prefill.after_step(35)
    decode.claim(decoding=True)
    assert decode.period(1) == period and decode.contended
    prefill.release()
    assert decode.period(1) == 1 and not decode.contended


async def test_one_slow_chunk_barely_slows_the_streams_and_is_forgotten_when_prefill_idles(pair):
    prefill, decode = pair(1, None)
    prefill.claim(decoding=False)
    decode.claim(decoding=True)
    for seconds in (7, 7, 14):
        await prefill.after_step(seconds)
    assert decode.period(0.01) == 1.25
    prefill.release()
    prefill.claim(decoding=False)
    assert decode.period(0.01) == 0.02


async def test_a_step_goes_on_after_its_claim_was_dropped(pair):
    _, decode = pair(2, None)
    decode.claim(decoding=True)
    decode.table.clear(decode.index)
    await decode.after_step(1)
    assert decode.period(1) == 1


async def test_a_rest_lends_the_cores_and_ends_when_nobody_wants_them(pair):
    prefill, decode = pair(2, 0.25)
    prefill.claim(decoding=False)
    decode.claim(decoding=True)
    rest = asyncio.create_task(decode.after_step(3600))
    assert not (await asyncio.wait([rest], timeout=0.05))[0]
    assert prefill.table.claims[1] == 0
    prefill.release()
    await asyncio.wait_for(rest, 60)


def test_helpers_come_and_go_with_the_claims_and_change_no_bit(native, pair):
    def helpers_seconds():
        threads = psutil.Process().threads()
        return sum(t.user_time + t.system_time for t in threads if t.id not in others)

    form, x = MatrixFormat(1024, 1024, Floats(torch.float32)), torch.randn(300, 1024)
    weight, (own, other) = packed(native, torch.randn(1, 1024, 1024), form), pair(2, 0.5)
    expected = run(native, lambda ops: ops.linear(x, weight), 300)

    def multiply():
        for _ in range(20):
            assert torch.equal(run(native, lambda ops: ops.linear(x, weight), 300), expected)

    def flicker():
        while not done.wait(0.0005):
            other.release() if other.table.claims[1] else other.claim(decoding=True)

    others, done = {thread.id for thread in psutil.Process().threads()}, threading.Event()
    native.share_cores(own)
    own.claim(decoding=False)
    other.claim(decoding=True)
    multiply()
    assert helpers_seconds() == 0
    (thread := threading.Thread(target=flicker)).start()
    try:
        multiply()
    finally:
        done.set()
        thread.join()
    other.release()
    multiply()
    assert helpers_seconds() > 0 or len(os.sched_getaffinity(0)) == 1
    native.set_threads(1)


def test_a_share_that_cannot_be_kept_is_refused(tiny):
    done = run_baton("up", tiny, "--decode-share", 0.5, "--decode-args", "--threads 1")
    assert (
        done.stderr
        == "baton: error: --decode-share divides the cores, which --threads rules out.\n"
    )
