import pytest

from baton.shared.engine.job import Job
from baton.shared.protocol.sampling import Sampling
from tests.support.engines import LocalEngine
from tests.support.models import random_tokens


def submit(local, length, seed=0):
    job = Job(local.engine, local.tokenizer, random_tokens(length, seed), Sampling(100))
    sequence = next(job.unstarted)
    local.engine.submit(sequence)
    return sequence


async def test_a_stream_gets_a_token_with_every_chunk_of_a_long_prompt(tiny):
    local = LocalEngine(tiny, tokens=32)
    stream = submit(local, 4)
    await local.engine.step()
    prompt = submit(local, 500)
    for step in range(1, 10):
        await local.engine.step()
        assert (stream.generated, prompt.computed) == (1 + step, 31 * step)


@pytest.mark.parametrize("limit", [{"prompts": 2}, {"sequences": 2}, {"tokens": 20}])
async def test_a_step_takes_no_more_than_its_limits(tiny, limit):
    local = LocalEngine(tiny, **limit)
    sequences = [submit(local, 10, seed) for seed in range(4)]
    await local.engine.step()
    assert [sequence.generated for sequence in sequences] == [1, 1, 0, 0]
