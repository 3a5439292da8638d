"""Starts the generation core that a worker, `LLM` and `baton run-batch` all run on."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from baton.flags.engine_flags import WorkerOptions
from baton.runtime.engine import place_lone_rank, running_engine
from baton.runtime.policy import GPU_MEMORY_ADVICE
from baton.shared.engine.staging import Staging
from baton.shared.errors import SetupError
from baton.shared.generation.control import Control
from baton.shared.generation.core import Core
from baton.shared.generation.defaults import Defaults
from baton.shared.generation.generator import Generator
from baton.shared.generation.identity import Identity
from baton.shared.generation.model_text import ModelText
from baton.shared.generation.planner import Planner
from baton.shared.models.loader import ModelPlan
from baton.shared.models.versions import Versions
from baton.shared.parallel import numa
from baton.shared.parallel.layout import RankInfo
from baton.shared.torch_threads import limited_torch_threads


@contextlib.contextmanager
def running_core(options: WorkerOptions, name: str = "baton") -> Iterator[Core]:
    """Yields a core for an event loop on this thread. Everything that can be checked quickly is
    checked before the weights are loaded. If a worker of this `name` has had its weights updated in
    this launch, the core starts with those."""
    with numa.unbinding():
        if options.parallel.layout.ranks == 1:
            place_lone_rank(options)
        yield from _run_core(options, name)


def _run_core(options: WorkerOptions, name: str) -> Iterator[Core]:
    plan = ModelPlan(options.model, RankInfo(options.parallel.layout))
    folder = plan.snapshot.folder
    with plan.snapshot.naming_origin():
        text = ModelText(folder, plan.full_decoder.vocabulary, options.prompts)
        defaults = Defaults.read(folder, options.prompts)
    if options.prompts.returns_experts and not plan.full_decoder.experts:
        raise SetupError("--enable-return-routed-experts needs a model that has experts.")
    versions = Versions(plan.snapshot, name)
    if (updated := versions.current) is not plan.snapshot:
        options = replace(options, model=replace(options.model, model=str(updated.origin)))
        plan = ModelPlan(options.model, plan.rank_info, updated)
    try:
        with contextlib.closing(text), running_engine(plan, options) as engine:
            identity = Identity.of(options.names, engine, text, defaults)
            planner = Planner(text, defaults, options.prompts, identity, engine.max_model_len)
            staging = Staging(engine.executor, plan, options.model, versions)
            with (
                contextlib.closing(
                    Control(engine, identity, staging, options.model.model)
                ) as control,
                limited_torch_threads(engine.model.backend.torch_threads),
            ):
                yield Core(identity, text, planner, Generator(engine, text), engine, control)
    except torch.OutOfMemoryError:
        raise SetupError(GPU_MEMORY_ADVICE) from None
