"""What a large request may cost, and what it may not cost others. Time is counted in steps."""

import asyncio
import contextlib
import gc
import threading
import tracemalloc
import weakref

import pytest
from msgspec.structs import replace

from baton.shared.generation import event_queue, generator
from baton.shared.kv import pool
from baton.shared.options import StepLimits
from baton.shared.protocol.events import NewToken
from baton.shared.protocol.sampling import Sampling
from baton.shared.protocol.task import Grammar
from baton.shared.text.grammar_matcher import GrammarMatcher
from tests.support.simulation import ToyWorker, toy_answers, toy_task, until

COMPUTED = "baton:prefill_computed_tokens_total"


@contextlib.asynccontextmanager
async def in_background(work):
    task = asyncio.create_task(work)
    yield task
    assert task.cancel(), "it ended too soon to be in anybody's way"
    await asyncio.wait([task])


@pytest.mark.parametrize("idle_limit", [0, 100])
@pytest.mark.parametrize("max_tokens", [1, 5])
async def test_samples_compute_and_store_their_prompt_once(idle_limit, max_tokens):
    task = toy_task([list(range(1000))], 128, max_tokens)
    async with ToyWorker(63 + 128, 16, idle_limit, limits=StepLimits(passes=1)) as worker:
        assert await worker.answer(task) == toy_answers(task)
        assert worker.metric(COMPUTED) == 1000 + 127  # Each computes the last token for itself.
        assert worker.executor.steps == 2 + max_tokens


async def test_two_prompts_that_do_not_fit_together_are_each_computed_once():
    tasks = [toy_task([[number] * 600], 50, 3) for number in range(2)]
    async with ToyWorker(64, 16) as worker:
        assert await asyncio.gather(*map(worker.answer, tasks)) == list(map(toy_answers, tasks))
        assert worker.metric(COMPUTED) == 2 * (600 + 49)


async def test_other_ranks_get_a_shared_prompt_and_bias_once():
    task = toy_task([[5] * 4000], 127, 2)
    task = replace(task, sampling=Sampling(2, logit_bias=dict.fromkeys(range(49_152), 1.0)))
    async with ToyWorker(1000, 16) as worker:
        await worker.answer(task)
        assert worker.executor.largest_message < 1_000_000  # One bias takes 0.6 MB.


async def test_a_large_request_takes_little_memory_and_none_after_it_has_left(monkeypatch):
    task = toy_task([[300 + n] * 130_000 for n in range(8)], 128, cache_salt="s" * 4096)
    groups, salts, salt_class = weakref.WeakSet(), [], pool.Salt
    monkeypatch.setattr(generator, "Salt", lambda text: salts.append(text) or salt_class(text))

    async def read(events):
        async with contextlib.aclosing(events):
            await anext(events)

    def start(number, group):
        groups.add(group)
        group.start()

    async with ToyWorker(10_000, 16, 100, limits=StepLimits(tokens=16)) as worker:
        with contextlib.ExitStack() as stack:
            gc.disable()
            stack.callback(gc.enable)
            tracemalloc.start()
            stack.callback(tracemalloc.stop)
            async with in_background(read(worker.generator.generate(task, start))):
                await until(lambda: worker.engine.running + worker.engine.waiting == 8)
                assert tracemalloc.get_traced_memory()[1] < 20e6
            await until(lambda: worker.empty and not groups)
    assert len(salts) == 1


LARGE = {
    "every seat": (toy_task([[5] * 20], 128, 500), {"blocks": 10_000}),
    "every block": (toy_task([[5] * 20], 128, 500), {"blocks": 40}),
    "every token": (toy_task([[5] * 20], 128, 500), {"blocks": 10_000, "limits": StepLimits(32)}),
    "many prompts": (toy_task([[n] * 500 for n in range(1024)]), {"blocks": 64}),
    "long answers": (toy_task([[n] for n in range(1024)], 1, 500), {"blocks": 10_000}),
    "long prompts": (toy_task([[n] * 130_000 for n in range(8)]), {"blocks": 20_000}),
}


@pytest.mark.parametrize("case", LARGE)
async def test_a_small_request_does_not_wait_for_a_large_one(case):
    (large, options), small = LARGE[case], toy_task([[7] * 30], max_tokens=5)
    async with ToyWorker(block_size=16, **options) as worker, in_background(worker.answer(large)):
        await until(lambda: worker.executor.steps > 10)
        before = worker.executor.steps
        assert await worker.answer(small) == toy_answers(small)
        assert worker.executor.steps - before < 20


async def test_a_small_hand_off_does_not_wait_for_a_large_batch():
    """Prefill stands still while the small prompt is asked for and while it is sent, because
    sockets take a time that has nothing to do with steps."""

    async def hand_off(task):
        async with prefill.tickets_for_router(task) as tickets:
            return await decode.answer(task, tickets)

    def go_on_at_the_small_prompt(sequence):
        submit(sequence)
        if sequence.tokens[0] == 70:
            prefill.engine.frozen = False

    def stop_after_the_small_prompt(plans):
        ended = (each for each in plans[0].sequences if each.start + each.count == len(each.tokens))
        if any(each.tokens[0] == 70 for each in ended):
            prefill.engine.frozen = True
        return run(plans)

    large, small = toy_task([[n] * 4000 for n in range(64)]), toy_task([[70] * 30])
    async with (
        ToyWorker(20_000, 16) as prefill,
        ToyWorker(20_000, 16) as decode,
        in_background(hand_off(large)),
    ):
        await until(lambda: prefill.executor.steps > 10)
        prefill.engine.frozen, before = True, prefill.metric(COMPUTED)
        submit, prefill.engine.submit = prefill.engine.submit, go_on_at_the_small_prompt
        run, prefill.executor.run = prefill.executor.run, stop_after_the_small_prompt
        assert await asyncio.wait_for(hand_off(small), 60) == toy_answers(small)
        assert prefill.engine.frozen
        assert prefill.metric(COMPUTED) - before < 5 * 4000


async def test_a_request_whose_reader_lags_waits_without_blocks(monkeypatch):
    monkeypatch.setattr(event_queue, "MAX_BACKLOG", 100)
    task, answers = toy_task([[5] * 30], 8, 60), [[] for _ in range(8)]
    async with ToyWorker(1000, limits=StepLimits(passes=1)) as worker:
        events = worker.generator.generate(task)
        await anext(events)
        await until(lambda: worker.engine.waiting == 8 and not worker.engine.kv_usage)
        assert 100 <= worker.metric("vllm:generation_tokens_total") <= 108
        async for event in events:
            if isinstance(event, NewToken):
                answers[event.choice].append(event.token)
    assert answers == toy_answers(task)


async def test_a_replay_resumes_samples_that_are_at_different_points():
    task = toy_task([[5] * 30, [6] * 9], 3, 10)
    whole = toy_answers(task)
    sent = [answer[:count] for answer, count in zip(whole, [10, 0, 4, 10, 10, 10], strict=True)]
    async with ToyWorker(100) as prefill, ToyWorker(100) as decode:
        async with prefill.tickets_for_router(task) as tickets:
            assert await decode.answer(task, tickets, sent=sent) == whole
        assert decode.metric("vllm:generation_tokens_total") == 16


async def test_steps_go_on_while_a_grammars_mask_is_late(monkeypatch):
    began, go, compute = threading.Event(), threading.Event(), GrammarMatcher._compute

    def held(matcher, drafts):
        began.set()
        assert go.wait(30)
        return compute(matcher, drafts)

    monkeypatch.setattr(GrammarMatcher, "_compute", held)
    slow, small = toy_task([[5]], grammar=Grammar("start: /.+/", "f")), toy_task([[6]], 1, 5)
    async with ToyWorker(100) as worker:
        late = asyncio.create_task(worker.answer(slow))
        await until(began.is_set)
        assert await worker.answer(small) == toy_answers(small)
        assert not late.done()
        go.set()
        assert await asyncio.wait_for(late, 30) == toy_answers(slow)
