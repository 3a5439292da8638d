"""Runs a step plan on the model."""

from baton.shared.engine.plan import StepPlan
from baton.shared.engine.sampler import sample
from baton.shared.kv.store import KVStore
from baton.shared.models.loader import Model
from baton.shared.protocol.sampling import Sampled


class Runner:
    def __init__(self, model: Model, store: KVStore, max_rows: int) -> None:
        self._backend = model.backend
        self._logits = model.backend.prepare(model.decoder.logits, store.caches, max_rows)

    def run(self, plan: StepPlan) -> list[Sampled]:
        return sample(self._backend, self._logits(plan.batch), plan.picks)
