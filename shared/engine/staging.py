"""Loads other weights beside those in use, on every rank, and then puts them in their place."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import astuple, replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from msgspec import Struct

from baton.shared.engine.executor import Executor
from baton.shared.engine.numerics import describe_kernels
from baton.shared.engine.rank import Rank
from baton.shared.errors import SetupError
from baton.shared.models.loader import Model, ModelPlan
from baton.shared.models.rope import context_length
from baton.shared.models.snapshot import Snapshot
from baton.shared.models.versions import Versions
from baton.shared.options import ModelOptions
from baton.shared.parallel.followers import Leader
from baton.shared.torch_threads import limit_torch_threads

log = logging.getLogger(__name__)


class _Command(Struct):
    """From the leader to each follower, which answers with an `_Outcome`."""

    action: Literal["stage", "switch", "discard"]
    path: str = ""
    snapshot: str = ""  # the leader's, for the ranks on its host


class _Outcome(Struct):
    digest: str = ""
    problem: str = ""


class Staged(NamedTuple):
    """Weights that are ready to be switched to."""

    digest: str
    kernels: str
    origin: str


class _RankWeights:
    """Stages, switches and discards the weights of one rank."""

    def __init__(self, rank: Rank, options: ModelOptions, versions: Versions) -> None:
        self.versions = versions
        self._rank, self._options = rank, options
        self._snapshot: Snapshot | None = None
        self._model: Model | None = None

    def plan(self, path: str, snapshot: Snapshot | None = None) -> ModelPlan:
        """The plan has a back end of its own, so packing leaves the steps' threads alone."""
        self.discard()
        self._snapshot = snapshot or self.versions.take(path)
        if (device := self._rank.model.backend.device).type == "cuda":
            torch.cuda.set_device(device)  # Each thread has its own.
        return ModelPlan(self._options, self._rank.model.rank_info, self._snapshot)

    def load(self, plan: ModelPlan, check: Callable[[], None]) -> Staged:
        with contextlib.closing(plan.backend):
            model = plan.load(self._rank.moves_experts, check)
            kernels = describe_kernels(model)
        self._model = replace(model, backend=self._rank.model.backend)
        return Staged(model.digest, kernels, str(plan.snapshot.origin))

    def switch(self) -> None:
        """No step may be running."""
        assert self._model and self._snapshot
        self._rank.switch(self._model)
        try:
            self.versions.adopt(self._snapshot)
        except OSError as error:  # The weights have changed, so the update must go on.
            log.warning("After a restart, this worker will have its earlier weights: %s", error)
        self._model = self._snapshot = None

    def discard(self) -> None:
        if self._snapshot:
            self.versions.discard(self._snapshot.home)
        self._model = self._snapshot = None
        self.versions.prune()


class Staging:
    """Updates the weights of all ranks from the leader. Its methods block, and only one may run at
    a time."""

    def __init__(
        self, executor: Executor, plan: ModelPlan, options: ModelOptions, versions: Versions
    ) -> None:
        """`plan` is that of the weights in use."""
        self._executor = executor
        self._outline = _outline(plan)
        self._own = _RankWeights(executor.driver, options, versions)
        self._channels = executor.followers.weights if executor.followers else {}
        self._closing = threading.Event()

    def stage(self, path: str) -> Staged:
        """Steps may run meanwhile. After an error, no rank has anything staged."""
        try:
            with _explained():
                return self._stage(path)
        except Exception:
            self.discard()
            raise

    def switch(self) -> None:
        """Call it between steps, on their thread."""
        with _explained():
            self._own.switch()
        self._broadcast(_Command("switch"))
        self._outcomes()
        self._executor.note_new_weights()

    def discard(self) -> None:
        """Drops what is staged, if anything, and what earlier versions have left."""
        try:
            self._broadcast(_Command("discard"))
            self._outcomes()
        finally:
            self._own.discard()

    def interrupt(self) -> None:
        """Makes a call on another thread end soon. A later `stage` fails."""
        self._closing.set()
        for channel in self._channels.values():
            channel.shutdown()

    def _stage(self, path: str) -> Staged:
        plan = self._own.plan(path)
        for name, theirs in _outline(plan).items():
            if theirs != (ours := self._outline[name]):
                values = f": {theirs} against {ours}" if isinstance(ours, str | int) else ""
                raise SetupError(f"The checkpoint differs from the served one in {name}{values}.")
        with plan.snapshot.reading_weights():  # Training that has diverged still saves its weights.
            plan.checkpoint.check_finite(self._check)
        self._broadcast(_Command("stage", str(plan.snapshot.origin), str(plan.snapshot.home)))
        try:
            staged = self._own.load(plan, self._check)
        finally:
            outcomes = self._outcomes()
        for rank, outcome in outcomes.items():
            if outcome.digest != staged.digest:
                raise SetupError(f"Rank {rank}: {outcome.problem or 'It has other weights there.'}")
        return staged

    def _check(self) -> None:
        if self._closing.is_set():
            raise SetupError("The engine is closing.")

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """Wraps the use of the channels. If `interrupt` has shut them, the executor's guard must
        not wait to learn which rank was lost."""
        with self._executor.guard():
            try:
                yield
            except OSError:
                self._check()
                raise

    def _broadcast(self, command: _Command) -> None:
        with self._guard():
            for channel in self._channels.values():
                channel.send(command)

    def _outcomes(self) -> dict[int, _Outcome]:
        with self._guard():
            return {rank: channel.receive(_Outcome) for rank, channel in self._channels.items()}


def serve_weights(rank: Rank, options: ModelOptions, first: Snapshot, leader: Leader) -> None:
    """Carries out the leader's commands on a follower, on a thread of its own. The leader sends no
    step during a switch."""
    limit_torch_threads(rank.model.backend.torch_threads)
    weights = _RankWeights(rank, options, Versions(first, f"rank{rank.model.rank_info.rank}"))
    with contextlib.suppress(ConnectionError):  # The leader has gone.
        while True:
            command = leader.weights.receive(_Command)
            try:
                outcome = _execute(command, weights, leader)
            except Exception as error:
                log.exception("The rank failed")
                leader.heartbeat.report_failure(f"{error!r}.")
                os._exit(1)  # The other ranks may have switched.
            leader.weights.send(outcome)


def _execute(command: _Command, weights: _RankWeights, leader: Leader) -> _Outcome:
    if command.action != "stage":
        weights.switch() if command.action == "switch" else weights.discard()
        return _Outcome()
    try:
        with _explained():
            plan = weights.plan(command.path, Snapshot.at(Path(command.snapshot)))
            return _Outcome(weights.load(plan, leader.heartbeat.check).digest)
    except Exception as error:
        return _Outcome(problem=str(error) if isinstance(error, SetupError) else f"{error!r}.")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise SetupError(
            "The GPU has no room for two sets of weights. Lower --gpu-memory-utilization."
        ) from None
    except OSError as error:
        raise SetupError(f"The checkpoint cannot be loaded: {error}.") from None


def _outline(plan: ModelPlan) -> dict[str, object]:
    """Returns the properties that new weights must keep, because the KV pool, the balancer and the
    checks of requests depend on them."""
    decoder, state = plan.full_decoder, plan.full_decoder.state
    return {
        "its architecture": plan.config.text("model_type"),
        "its precision, which --dtype can set": plan.precision.description,
        "its vocabulary": decoder.vocabulary,
        "its width": decoder.head.inputs,
        "its number of layers": len(decoder.layers),
        "its context length": context_length(plan.config),
        "the shape of its KV cache": [astuple(each) for each in (*decoder.caches, state) if each],
        "its experts": [len(each.expert_map.loads) for each in decoder.experts],
    }
