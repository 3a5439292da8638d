"""Runs a step's plan on one rank's model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, Protocol

from msgspec.structs import replace
from torch import Tensor

from baton.shared.engine.lockstep import Lockstep
from baton.shared.engine.logprobs import score_prompts
from baton.shared.engine.plan import ScheduledSequence, SequenceResult, StepPlan
from baton.shared.engine.routed_experts import ExpertFormat, hidden_and_experts
from baton.shared.engine.sampler import SamplingSlot, sample
from baton.shared.models.loader import Model
from baton.shared.ops.batch import Batch
from baton.shared.ops.indexing import Indexers
from baton.shared.ops.interface import Backend, Cache, CacheSpec, Forward, Program
from baton.shared.parallel.communicators import Communicators
from baton.shared.protocol.sampling import Sampled


class Drafter(Protocol):
    """Proposes tokens for speculative decoding."""

    @property
    def depth(self) -> int:
        """The most tokens in a draft."""

    def draft(
        self, plan: StepPlan, accepted: Sequence[Sequence[int]], hidden: Tensor | None
    ) -> list[list[int]]:
        """Returns, for each sequence of the plan, a guess at what follows its accepted tokens. If
        the model has an MTP layer or an assistant, `hidden` has every row's final hidden state."""


class DraftPrograms(NamedTuple):
    """The forward passes that a drafter needs to use a model's MTP layer or its assistant."""

    backend: Backend
    layer: Program  # An MTP layer uses the experts, so every replica must call it equally often.
    head: Program
    of_assistant: bool = False


@dataclass(frozen=True)
class RolePolicy:
    """The parts of a step that the prefill and decode packages supply to the engine."""

    indexers: Indexers
    make_drafter: Callable[[DraftPrograms | None], Drafter] | None = None


class Runner:
    """Runs the forward pass, samples, verifies the previous drafts and makes new ones."""

    def __init__(
        self,
        model: Model,
        caches: Mapping[CacheSpec, Cache],
        max_rows: int,
        policy: RolePolicy,
        communicators: Communicators,
    ) -> None:
        backend, decoder = model.backend, model.decoder
        lockstep = Lockstep(model.rank_info, backend, communicators)

        def prepare(forward: Forward) -> Program:
            return backend.prepare(forward, caches, max_rows, communicators)

        def with_experts(forward: Forward) -> Program:
            return partial(lockstep.run, prepare(forward))

        @cache
        def reporting() -> tuple[ExpertFormat | None, Program, Program]:
            """Prepares the passes that report routed experts on first use, since few need them."""
            body = with_experts(partial(hidden_and_experts, decoder))
            return ExpertFormat.of(decoder), body, prepare(decoder.logits_of_hidden)

        self._reporting = reporting
        self._backend = backend
        self._indexers = policy.indexers
        self._hidden, drafting = None, None
        if decoder.mtp:
            layer, head = with_experts(decoder.draft_hidden), prepare(decoder.draft_logits)
            drafting = DraftPrograms(backend, layer, head)
        elif decoder.assistant:
            layer, head = prepare(decoder.assistant_states), prepare(decoder.assistant.logits)
            drafting = DraftPrograms(backend, layer, head, of_assistant=True)
        if drafting:
            self._hidden = with_experts(decoder.hidden)
            self._logits = prepare(decoder.logits_of_hidden)
        else:
            self._logits = with_experts(decoder.logits)
        self.drafter = policy.make_drafter(drafting) if policy.make_drafter else None

    def run(self, plan: StepPlan) -> list[SequenceResult]:
        batch = plan.batch
        batch.indexers = self._indexers
        if batch.reports_experts:
            logits, experts = self._logits_and_experts(plan)
        else:
            batch.hidden = self._hidden(batch) if self._hidden else None
            logits, experts = self._logits(batch), [b""] * len(plan.sequences)
        logits, scores = score_prompts(self._backend, logits, plan.sequences)
        picks = [
            SamplingSlot(scheduled, ahead)
            for scheduled in plan.sequences
            for ahead in range(scheduled.outputs)
        ]
        sampled = iter(sample(self._backend, logits, picks))
        kept = [
            _verify([next(sampled) for _ in range(scheduled.outputs)], scheduled.drafts)
            for scheduled in plan.sequences
        ]
        for later in plan.later:
            pairs = zip(plan.sequences, kept, strict=True)
            if any(scheduled.params.is_ending(own[-1].token) for scheduled, own in pairs):
                break
            self._run_pass(later, plan.sequences, kept)
        drafts: list[list[int]] = [[] for _ in kept]
        if self.drafter:
            accepted = [[each.token for each in tokens] for tokens in kept]
            drafts = self.drafter.draft(plan, accepted, batch.hidden)
        return list(map(SequenceResult, kept, drafts, scores, experts))

    def _run_pass(
        self, batch: Batch, sequences: list[ScheduledSequence], kept: list[list[Sampled]]
    ) -> None:
        """Adds a token to each of `kept`."""
        slots = []
        for row, scheduled in enumerate(sequences):
            tokens = [each.token for each in kept[row]]
            batch.tokens[row] = tokens[-1]
            # To the sampler, this step's earlier tokens are drafts that were right.
            slots.append(SamplingSlot(replace(scheduled, drafts=tokens), len(tokens)))
        batch.indexers = self._indexers
        for row, sampled in enumerate(sample(self._backend, self._logits(batch), slots)):
            kept[row].append(sampled)

    def _logits_and_experts(self, plan: StepPlan) -> tuple[Tensor, list[bytes]]:
        (form, body, head), batch = self._reporting(), plan.batch
        assert form is not None
        batch.hidden, experts = form.split(body(batch))
        edges = [row * form.token_bytes for row in batch.row_starts]
        return head(batch), [
            b"" if scheduled.params.experts_from is None else experts[edges[at] : edges[at + 1]]
            for at, scheduled in enumerate(plan.sequences)
        ]


def _verify(sampled: list[Sampled], drafts: Sequence[int]) -> list[Sampled]:
    """Keeps the sampled tokens up to the first that differs from its draft. A draft is accepted
    only if it is the token that was sampled there, so drafts change no answer."""
    for right, draft in enumerate(drafts):
        if sampled[right].token != draft:
            return sampled[: right + 1]
    return sampled
