"""An engine inside the test's process."""

import contextlib
from dataclasses import fields

from baton.runtime.policy import INDEXERS, policy
from baton.shared.engine.engine import Engine
from baton.shared.engine.job import Job
from baton.shared.engine.metrics import Metrics
from baton.shared.engine.runner import RolePolicy
from baton.shared.engine.startup import start_alone
from baton.shared.models.loader import ModelPlan
from baton.shared.options import CacheOptions, ModelOptions, StepLimits
from baton.shared.text.tokenizer import Tokenizer


class LocalEngine:
    def __init__(self, model, speculation=None, make_drafter=None, **settings):
        """`settings` are fields of the options classes."""

        def take(kind, *first):
            names = [field.name for field in fields(kind) if field.name in settings]
            return kind(*first, **{name: settings.pop(name) for name in names})

        settings.setdefault("mtp", bool(speculation and speculation.method == "mtp"))
        roles = RolePolicy(INDEXERS, make_drafter) if make_drafter else policy(speculation)
        plan = ModelPlan(take(ModelOptions, str(model)))
        self.tokenizer = Tokenizer(plan.checkpoint.folder)
        cache, limits = take(CacheOptions), take(StepLimits)
        executor = start_alone(plan, cache, limits.tokens, roles)
        self.engine = Engine(executor, cache, limits, Metrics("test"))
        assert not settings

    def metric(self, name):
        labels = {"model_name": "test", "engine": "0"}
        return self.engine.metrics.registry.get_sample_value(name, labels)

    async def generate(self, requests):
        """The `Sampled` tokens of each (prompt, params), all submitted at once."""
        with contextlib.ExitStack() as stack:
            jobs = [Job(self.engine, self.tokenizer, *request) for request in requests]
            for job in jobs:
                await stack.enter_context(job).compute_here()
            while await self.engine.step():
                pass
            assert self.metric("vllm:kv_cache_usage_perc") == 0
            return [[output.sampled async for output in job] for job in jobs]

    async def one_by_one(self, requests):
        return [(await self.generate([request]))[0] for request in requests]
