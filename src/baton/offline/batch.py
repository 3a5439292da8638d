"""Answers the lines of a batch file, each as its route would."""

import asyncio
from collections.abc import Callable, Sequence

from baton.offline.batch_file import Line
from baton.shared.dialects.dialect import Dialect, Json
from baton.shared.generation.core import Core
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.task import Task

Outcome = Json | ApiError


async def run_batch(
    core: Core, lines: Sequence[Line], most_at_once: int, deliver: Callable[[Line, Outcome], None]
) -> None:
    """Delivers each line's outcome, in the order of the lines. A bad line fails alone, but a failed
    engine ends the run with its error."""
    slots = asyncio.Semaphore(most_at_once)
    started: asyncio.Queue[asyncio.Future[Outcome]] = asyncio.Queue()

    async def start(line: Line) -> asyncio.Future[Outcome]:
        """Lines are planned in turn, so that `--seed` gives each the same seed in every run."""
        try:
            return group.create_task(_answer(core, *await _plan(core, line)))
        except ApiError as error:
            (refused := asyncio.Future[Outcome]()).set_result(error)
            return refused

    async def deliver_in_order() -> None:
        for line in lines:
            outcome = await (await started.get())
            if core.engine.failure and isinstance(outcome, ApiError):
                raise core.engine.failure
            deliver(line, outcome)

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(deliver_in_order())
            for line in lines:
                await slots.acquire()
                (running := await start(line)).add_done_callback(lambda _: slots.release())
                started.put_nowait(running)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _plan(core: Core, line: Line) -> tuple[Dialect, Task]:
    dialect, body = line.parse()
    request = dialect.parse(body)
    if request.stream:
        raise ApiError("A batch cannot stream. Drop stream.", "stream")
    return dialect, await core.planner.plan(request)


async def _answer(core: Core, dialect: Dialect, task: Task) -> Outcome:
    try:
        return dialect.reply(task, core.text.tokenizer.token_bytes).whole(await core.events(task))
    except ApiError as error:
        return error
