"""The parts that a front door works with."""

import contextlib
from dataclasses import dataclass

from baton.shared.engine.engine import Engine
from baton.shared.generation.control import Control
from baton.shared.generation.generator import Generator
from baton.shared.generation.identity import Identity
from baton.shared.generation.model_text import ModelText
from baton.shared.generation.planner import Planner
from baton.shared.protocol.events import Event
from baton.shared.protocol.task import Task


@dataclass(frozen=True)
class Core:
    """Tasks make progress only while `engine.run()` runs on the same event loop."""

    identity: Identity
    text: ModelText
    planner: Planner
    generator: Generator
    engine: Engine
    control: Control

    async def events(self, task: Task) -> list[Event]:
        """Runs a task to its end."""
        async with contextlib.aclosing(self.generator.generate(task)) as events:
            return [event async for event in events]
