"""Starts the generation core that a worker, `LLM` and `baton run-batch` all run on."""

import contextlib
from collections.abc import Iterator

import torch

from baton.flags.engine_flags import WorkerOptions
from baton.runtime.engine import running_engine
from baton.runtime.policy import GPU_MEMORY_ADVICE
from baton.shared.errors import SetupError
from baton.shared.generation.core import Core
from baton.shared.generation.defaults import Defaults
from baton.shared.generation.generator import Generator
from baton.shared.generation.identity import Identity
from baton.shared.generation.model_text import ModelText
from baton.shared.generation.planner import Planner
from baton.shared.models.loader import ModelPlan
from baton.shared.parallel.layout import RankInfo
from baton.shared.torch_threads import limited_torch_threads


@contextlib.contextmanager
def running_core(options: WorkerOptions) -> Iterator[Core]:
    """Yields a core for an event loop on this thread. Everything that can be checked quickly is
    checked before the weights are loaded."""
    plan = ModelPlan(options.model, RankInfo(options.parallel.layout))
    folder = plan.snapshot.folder
    with plan.snapshot.naming_origin():
        text = ModelText(folder, plan.full_decoder.vocabulary, options.prompts)
        defaults = Defaults.read(folder, options.prompts)
    try:
        with contextlib.closing(text), running_engine(plan, options) as engine:
            identity = Identity.of(options.names, engine, text, defaults)
            planner = Planner(text, defaults, options.prompts, identity, engine.max_model_len)
            with limited_torch_threads(engine.model.backend.torch_threads):
                yield Core(identity, text, planner, Generator(engine, text), engine)
    except torch.OutOfMemoryError:
        raise SetupError(GPU_MEMORY_ADVICE) from None
