"""What an operator or a trainer may do to a running core: pause it, and change its weights."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

from baton.shared.engine.engine import Engine
from baton.shared.engine.staging import Staged, Staging
from baton.shared.engine.step_thread import StepThread
from baton.shared.errors import SetupError
from baton.shared.generation.identity import Identity
from baton.shared.parallel.heartbeat import RankLostError
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.gate import Gate, PauseMode, to_its_end

log = logging.getLogger(__name__)

T = TypeVar("T")


class Control:
    """A front door keeps each request inside `gate.passage()`, from its plan to its last token.
    The weights change only while nobody is there, so one version answers the whole request."""

    def __init__(self, engine: Engine, identity: Identity, staging: Staging, origin: str) -> None:
        self.gate = Gate(engine.fail_requests)
        self.before_switch: list[Callable[[], None]] = []
        self.origin = origin  # the weights' hub id, folder or file
        self.updates = 0
        self._engine, self._identity, self._staging = engine, identity, staging
        self._staged: Staged | None = None
        self._thread: StepThread | None = None
        self._lock = asyncio.Lock()

    async def update_weights(self, path: str, abort: bool = False) -> str:
        """Returns the new fingerprint. With `abort`, running requests are not waited for."""

        async def update() -> str:
            async with self._lock:
                self.gate.check_not_frozen()
                await self._stage(path)
                return await self._switch(abort)

        return await to_its_end(update())

    async def stage(self, path: str) -> str:
        """Loads weights beside those in use, which changes no answer. Returns their digest."""

        async def stage() -> str:
            async with self._lock:
                return (await self._stage(path)).digest

        return await to_its_end(stage())

    async def switch(self, digest: str) -> str:
        """Switches to the staged weights with this digest. Returns the new fingerprint."""

        async def switch() -> str:
            async with self._lock:
                if not self._staged or self._staged.digest != digest:
                    raise ApiError("Those weights are not staged.", status=404)
                self.gate.check_not_frozen()
                return await self._switch(abort=False)

        return await to_its_end(switch())

    async def discard(self) -> None:
        async def discard() -> None:
            async with self._lock:
                await self._discard()

        await to_its_end(discard())

    async def reset_prefix_cache(self, disk: bool = False) -> None:
        self._engine.clear_prefix_cache()
        if disk and self._engine.disk:
            await self._engine.disk.clear()

    async def pause(self, mode: PauseMode) -> None:
        if mode == "keep":  # It would freeze the requests that an update is waiting for.
            async with self._lock:
                self._set_paused(mode)
            return await self._engine.after_passes()
        self._set_paused(mode)
        await to_its_end(self.gate.settled())

    async def resume(self) -> None:
        self._set_paused(None)

    def close(self) -> None:
        self._staging.interrupt()
        if self._thread:
            self._thread.close()

    def _set_paused(self, mode: PauseMode | None) -> None:
        self.gate.set_paused(mode)
        self._engine.frozen = mode == "keep"
        self._engine.wake()

    async def _stage(self, path: str) -> Staged:
        self._staged = None
        self._staged = await self._on_thread(partial(self._staging.stage, path))
        return self._staged

    async def _switch(self, abort: bool) -> str:
        assert self._staged is not None
        staged = self._staged
        async with self.gate.closed(abort):
            for prepare in self.before_switch:
                prepare()
            with _public_errors():
                await self._engine.switch_weights(self._staging.switch, staged.kernels)
            self._identity.follow(self._engine)
            self.origin, self.updates = staged.origin, self.updates + 1
        log.info("Serving the weights of %r as %s", staged.origin, self._identity.fingerprint)
        await self._discard()
        return self._identity.fingerprint

    async def _discard(self) -> None:
        self._staged = None
        await self._on_thread(self._staging.discard)

    async def _on_thread(self, work: Callable[[], T]) -> T:
        if self._engine.failure:
            raise self._engine.failure
        self._thread = self._thread or StepThread()
        with _public_errors():
            return await self._thread.run(work)


@contextlib.contextmanager
def _public_errors() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        log.warning("The weights stay as they are. %r", str(error))
        raise ApiError(str(error), "model_path") from None
    except RankLostError as error:
        raise ApiError(f"The worker has failed. {error}", status=503) from None
