"""Workers whose model is a toy, so that thousands of steps take a second. The engine, the ranks'
messages, the KV store, the leases and the transfer with its sockets are the real ones."""

import asyncio
import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import msgspec
import torch
from msgspec.structs import replace

from baton.decode.role import DecodeRole
from baton.prefill.role import PrefillRole
from baton.shared.engine.engine import Engine
from baton.shared.engine.metrics import Metrics
from baton.shared.engine.plan import SequenceResult, StepPlan
from baton.shared.engine.rank import Rank
from baton.shared.engine.step_messages import StepDecoder, StepEncoder, StepRequest
from baton.shared.generation.generator import Generator
from baton.shared.generation.model_text import ModelText
from baton.shared.kv.sizing import PoolSize
from baton.shared.models.hub import locate
from baton.shared.ops.batch import NO_STATE, Batch, slots_of
from baton.shared.ops.interface import CacheSpec, StateSpec
from baton.shared.ops.row_cache import RowCache
from baton.shared.options import CacheOptions, PromptOptions, StepLimits, TransferOptions
from baton.shared.protocol.events import NewToken, PromptComputed
from baton.shared.protocol.sampling import Sampled, Sampling
from baton.shared.protocol.task import Prompt, Task
from tests.support.tiny import TOKENIZER
from tests.support.tiny_configs import COMMON

HOST, SPEC = "127.0.0.1", CacheSpec(heads=1, width=1)
STATE = StateSpec(CacheSpec(1, 1, shared_by_heads=True), layer=2, layers=3)
WINDOWED = CacheSpec(heads=1, width=1, window=6)


def toy_token(total, index):
    """A position's KV cache is its token, and the next token depends on the sum of them all."""
    return 100 + (total * 31 + index) % 997


def toy_answers(task):
    answers = []
    for prompt in task.prompts:
        for index in range(task.samples):
            total, answer = sum(prompt.tokens), []
            for _ in range(task.sampling.max_tokens):
                answer.append(toy_token(total, index))
                total += answer[-1]
            answers.append(answer)
    return answers


def toy_task(prompts, samples=1, max_tokens=1, **others):
    return Task(list(map(Prompt, prompts)), Sampling(max_tokens), samples, **others)


@functools.cache
def model_text():
    return ModelText(locate(TOKENIZER, weights=False), COMMON["vocab_size"], PromptOptions())


class ToyRunner:
    drafter = None

    def __init__(self, model, caches, *others):
        self._cache = caches[SPEC].storage.numpy()[:, 0, 0]
        self._states = STATE.of(caches).numpy()[:, 0, 0] if model.decoder.state else None
        self._windows = caches[WINDOWED].storage.numpy()[:, 0, 0] if WINDOWED in caches else None

    def run(self, plan):
        self._cache[plan.batch.slots] = plan.batch.tokens
        if self._windows is not None:
            self._windows[plan.batch.window_slots] = plan.batch.tokens
        for scheduled in plan.sequences:
            self._advance_states(scheduled)
            self._check_window(scheduled)
        sampled = [self._sample(scheduled) for scheduled in plan.sequences]
        for batch in plan.later:
            self._cache[batch.slots] = tokens = [each[-1].token for each in sampled]
            if self._windows is not None:
                self._windows[batch.window_slots] = tokens
            for each, scheduled in zip(sampled, plan.sequences, strict=True):
                each += self._sample(scheduled, len(each))
        return [SequenceResult(each, [], []) for each in sampled]

    def _advance_states(self, scheduled):
        """A state is the sum of the tokens before its position."""
        start = scheduled.start
        for end, source, target in scheduled.segments:
            assert (0 if source == NO_STATE else self._states[source]) == sum(
                scheduled.tokens[:start]
            )
            self._states[target], start = sum(scheduled.tokens[:end]), end
        assert self._states is None or start == scheduled.start + scheduled.count

    def _check_window(self, scheduled):
        if self._windows is not None:
            seen = max(0, scheduled.start + 1 - WINDOWED.window), scheduled.start + scheduled.count
            assert seen[0] >= scheduled.window.first * scheduled.block_size
            slots = scheduled.window.slots(scheduled.block_size, *seen)
            assert list(self._windows[slots]) == list(scheduled.tokens[slice(*seen)])

    def _sample(self, scheduled, ahead=0):
        if not scheduled.outputs:
            return []
        slots = slots_of(scheduled.blocks, scheduled.block_size, 0, len(scheduled.tokens) + ahead)
        return [Sampled(toy_token(int(self._cache[slots].sum()), scheduled.index))]


class ToyExecutor:
    """Each replica is one rank, which gets its plans as a follower does, and their later passes."""

    followers = balancer = None
    guard = contextlib.nullcontext

    def __init__(self, size, replicas, windowed):
        cpu, state = torch.device("cpu"), STATE if size.states and not windowed else None
        caches = [SPEC, WINDOWED] if windowed else [SPEC]
        model = SimpleNamespace(
            backend=SimpleNamespace(
                name="toy",
                exact=False,
                torch_threads=1,
                new_cache=lambda *shape: RowCache(*shape, cpu),
            ),
            decoder=SimpleNamespace(
                caches=caches, state=state, experts=[], mtp=None, assistant=None
            ),
            digest="toy",
            precision=SimpleNamespace(cache_dtype=torch.int32, description="toy"),
            rank_info=mock.Mock(**{"tp_group.index": 0, "layout.ranks": 1}),
        )
        with mock.patch("baton.shared.engine.rank.Runner", ToyRunner):
            alone = SimpleNamespace(background=None)
            self._ranks = [Rank(model, size, 0, None, alone) for _ in range(replicas)]
        self._codecs = [(StepEncoder(), StepDecoder()) for _ in range(replicas)]
        self.driver, self.size, self.layout = self._ranks[0], size, SimpleNamespace(dp=replicas)
        self.memory = self.driver.memory
        self.steps = self.moves = self.largest_message = 0

    def run(self, plans):
        self.steps += 1
        return self._step(plans), 0

    def trim(self, trims):
        self.moves += sum(len(trim.moves) for trim in trims)
        self._step([StepPlan(Batch(self.size.block_size), trim=trim) for trim in trims])

    def _step(self, plans):
        results = []
        for rank, (encoder, decoder), plan in zip(self._ranks, self._codecs, plans, strict=True):
            message = msgspec.msgpack.encode(encoder.encode(plan, []))
            self.largest_message = max(self.largest_message, len(message))
            request = msgspec.msgpack.decode(message, type=StepRequest)
            results.append(
                rank.step(replace(decoder.decode(request), later=plan.later), []).results
            )
        return results

    def store(self, number):
        """Returns what stands in for a `ShardedStore`."""
        stores = [rank.stores[number] for rank in self._ranks]
        return SimpleNamespace(
            read=lambda replica, slots: stores[replica].read(slots),
            write=lambda replica, slots, data: stores[replica].write(slots, data),
        )

    def close(self):
        pass


class ToyWorker:
    """It has both roles. Its leases last longer than any test."""

    def __init__(
        self,
        blocks,
        block_size=4,
        idle_limit=0,
        replicas=1,
        limits=None,
        states=0,
        windowed=False,
        disk=None,
    ):
        idle_states = states // 2 if idle_limit else 0
        size = PoolSize(blocks, block_size, blocks * block_size, idle_limit, states, idle_states)
        self.executor = ToyExecutor(size, replicas, windowed)
        self.engine = Engine(
            self.executor, CacheOptions(disk=disk), limits or StepLimits(), Metrics("toy")
        )
        if replicas > 1:
            parts = self.engine.kv._parts
            parts[:] = [
                each._replace(sharded=self.executor.store(n)) for n, each in enumerate(parts)
            ]
        options = TransferOptions("kv_both", lease_seconds=3600, timeout_seconds=3600)
        self.producer = PrefillRole(self.engine, options, HOST)
        self.consumer = DecodeRole(self.engine, options)
        self.generator = Generator(self.engine, model_text())

    async def __aenter__(self):
        self._tasks = [
            asyncio.create_task(each.run()) for each in (self.engine, self.producer.exporter)
        ]
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, *exception):
        for task in self._tasks:
            task.cancel()
        ends = await asyncio.gather(*self._tasks, return_exceptions=True)
        self.engine.close()
        for end in ends:
            if isinstance(end, Exception):
                raise end

    def metric(self, name):
        labels = {"model_name": "toy", "engine": "0"}
        return self.engine.metrics.registry.get_sample_value(name, labels)

    @property
    def empty(self):
        engine = self.engine
        return not (
            engine.running or engine.waiting or engine.kv_usage or self.producer.has_leases()
        )

    async def answer(self, task, tickets=None, on_token=lambda: None, sent=None):
        def start(number, group):
            group.start(tickets and self.consumer.source(tickets[number], group.prompt_hash))

        answers = [[] for _ in range(task.choices)]
        async with contextlib.aclosing(self.generator.generate(task, start, sent)) as events:
            async for event in events:
                if isinstance(event, NewToken):
                    answers[event.choice].append(event.token)
                    on_token()
        return answers

    @contextlib.asynccontextmanager
    async def tickets_for_router(self, task):
        with contextlib.ExitStack() as stack:
            tickets = []
            for number in range(len(task.prompts)):
                group = stack.enter_context(self.generator.prompt_only(task.for_prefill(number)))
                stack.enter_context(self.producer.promise(group, HOST))
                tickets.append(group.ticket)
            yield tickets

    @contextlib.asynccontextmanager
    async def tickets_for_proxy(self, task):
        """If the block is cancelled, the proxy ends the leases, which decode may not have seen."""
        task = replace(task, samples=1, sampling=Sampling(1))
        events = self.generator.generate(task, lambda _, group: self.producer.prefill(group, HOST))
        async with contextlib.aclosing(events):
            found = {e.prompt: e.ticket async for e in events if isinstance(e, PromptComputed)}
        try:
            yield [found[number] for number in range(len(task.prompts))]
        except asyncio.CancelledError:
            for ticket in found.values():
                self.producer.end_lease(ticket.lease)
            raise


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.002)
