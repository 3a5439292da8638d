"""A slow grammar holds up no other request, and the work on it ends with its request."""

import asyncio
import threading

import pytest

from baton.shared.protocol.constraints import Constraint
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.task import OutputFormat
from baton.shared.text.grammar_compiler import MAX_REGEX
from baton.shared.text.grammar_matcher import GrammarMatcher, prepare_masks
from tests.support.grammars import Grammars, allowed

SLOW = "a?" * (MAX_REGEX // 2 - 1)


@pytest.fixture(scope="module")
def grammars(tmp_path_factory):
    grammars = Grammars(tmp_path_factory.mktemp("tokenizer"))
    yield grammars
    grammars.compiler.close()


@pytest.fixture
def processes(monkeypatch):
    """The processes that have been started to compile grammars."""
    started, start = [], asyncio.create_subprocess_exec

    async def watched(*arguments, **options):
        started.append(await start(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", watched)
    return started


def build(grammars, **constraint):
    return grammars.compiler.build("f", OutputFormat(), Constraint("f", **constraint), None)


async def test_a_huge_grammar_is_refused_without_being_compiled(grammars, processes):
    with pytest.raises(ApiError, match="65,536 characters"):
        await build(grammars, regex="a?" * 500_000)
    with pytest.raises(ApiError, match="2 MiB"):
        await build(grammars, choices=("a" * (1 << 20), "b" * (1 << 20)))
    assert processes == []


async def test_requests_for_one_grammar_share_the_work_even_if_the_first_leaves(
    grammars, processes
):
    first, *others = [asyncio.create_task(build(grammars, regex="shared")) for _ in range(3)]
    await asyncio.sleep(0)
    first.cancel()
    grammar, same = await asyncio.gather(*others)
    assert (await grammars.compiler.matcher(grammar)).failure is None
    assert (grammar, len(processes)) == (same, 1)


async def test_a_compiled_grammar_passes_slow_ones_which_end_with_their_requests(
    grammars, processes
):
    grammar = await build(grammars, regex="quick")
    slow = [asyncio.create_task(build(grammars, regex=f"{SLOW}{number}")) for number in range(6)]
    while len(processes) < 5:
        await asyncio.sleep(0.001)
    assert await build(grammars, regex="quick") == grammar
    await grammars.compiler.matcher(grammar)
    assert not any(task.done() for task in slow)
    for task in slow:
        task.cancel()
    assert [await process.wait() for process in processes[1:]] == [-9] * 4


class Held:
    """llguidance's matcher, but with masks that take until they are let go."""

    def __init__(self, matcher, go):
        self.matcher, self.go = matcher, go

    def deep_copy(self):
        return Held(self.matcher.deep_copy(), self.go)

    def compute_bitmask(self):
        assert self.go.wait(60)
        return self.matcher.compute_bitmask()

    def __getattr__(self, name):
        return getattr(self.matcher, name)


async def test_late_masks_hold_up_neither_the_event_loop_nor_other_requests(grammars):
    quick = await grammars.compiler.matcher(await build(grammars, regex="quick"))
    go, woken = threading.Event(), asyncio.Event()
    slow = GrammarMatcher(Held(quick._start, go), "f")
    wanted = {slow: [], slow.copy(): [], quick: []}
    while quick in (late := prepare_masks(wanted, woken.set)):
        await asyncio.sleep(0.001)
    assert late == wanted.keys() - {quick}
    await asyncio.sleep(0.01)
    woken.clear()
    go.set()
    await woken.wait()
    while prepare_masks(wanted, woken.set):
        await asyncio.sleep(0.001)
    assert slow.masks([]) == quick.masks([])
    assert allowed(slow.masks([])[0], grammars.tokenizer.encode("quick", False)[0])
