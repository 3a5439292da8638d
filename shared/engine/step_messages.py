"""The messages that the leader and each follower exchange for a step."""

import itertools
from array import array
from collections.abc import Sequence

from msgspec import Struct

from baton.shared.engine.plan import ScheduledSequence, SequenceResult, StepPlan
from baton.shared.engine.tokens import SharedPrompt, Tokens
from baton.shared.kv.pool import Trim
from baton.shared.moe.balancer import RebalanceAction
from baton.shared.ops.batch import Batch, StateSegment, WindowBlocks
from baton.shared.protocol.sampling import Sampling


class _SequenceDelta(Struct, array_like=True):
    """A `ScheduledSequence` without the tokens and parameters that the follower has already."""

    earlier: int | None  # its index in the previous plan, unless it is new
    prompt: int | bytes  # see `_Shared`
    params: int | Sampling
    new_tokens: list[int]  # of its answer
    start: int
    count: int
    drafts: list[int]
    blocks: bytes
    index: int
    scored: tuple[int, int]
    masks: list[bytes]
    copied_block: int | None
    segments: list[StateSegment]
    window: WindowBlocks | None


class StepRequest(Struct, array_like=True):
    """One replica's plan, encoded as its difference from the previous plan."""

    actions: list[RebalanceAction]
    block_size: int
    decodes: int
    sequences: list[_SequenceDelta]
    trim: Trim | None
    reports_experts: bool


class StepReply(Struct, array_like=True):
    """What a rank reports after a step."""

    results: list[SequenceResult]  # from a replica's first rank only
    loads: bytes  # see `Rank.loads`
    fetched: bool  # False while the rank is still fetching experts


class _Shared:
    """Finds the prompts, or the parameters, that a follower has already. Many sequences may share
    one, so only the first carries it. The others give that sequence's place: its index in the
    previous plan and this one, laid end to end."""

    def __init__(self, previous: Sequence[object]) -> None:
        self._places = {id(value): place for place, value in enumerate(previous)}
        self._next = itertools.count(len(previous))

    def place_of(self, value: object) -> int | None:
        """Returns None if `value` is new. It must be called for each sequence, in order."""
        own = next(self._next)
        place = self._places.setdefault(id(value), own)
        return None if place == own else place


class StepEncoder:
    """Turns one replica's successive plans into requests, on the leader."""

    def __init__(self) -> None:
        # Things are recognised by their ids, which stay valid because this keeps them alive.
        self._previous: list[ScheduledSequence] = []
        self._sent: dict[int, tuple[int, int]] = {}  # tokens' id -> (index, answer's tokens sent)

    def encode(self, plan: StepPlan, actions: list[RebalanceAction]) -> StepRequest:
        prompts = _Shared([scheduled.tokens.prompt for scheduled in self._previous])
        params = _Shared([scheduled.params for scheduled in self._previous])
        sequences = [self._sequence(scheduled, prompts, params) for scheduled in plan.sequences]
        if not plan.trim:
            self._previous = plan.sequences
            self._sent = {
                id(s.tokens): (i, len(s.tokens.answer)) for i, s in enumerate(plan.sequences)
            }
        batch = plan.batch
        return StepRequest(
            actions, batch.block_size, batch.decodes, sequences, plan.trim, batch.reports_experts
        )

    def _sequence(
        self, scheduled: ScheduledSequence, prompts: _Shared, params: _Shared
    ) -> _SequenceDelta:
        earlier, known = self._sent.get(id(scheduled.tokens), (None, 0))
        same_prompt, same_params = (
            prompts.place_of(scheduled.tokens.prompt),
            params.place_of(scheduled.params),
        )
        return _SequenceDelta(
            earlier,
            scheduled.tokens.prompt.ids.tobytes() if same_prompt is None else same_prompt,
            scheduled.params if same_params is None else same_params,
            scheduled.tokens.answer[known:].tolist(),
            scheduled.start,
            scheduled.count,
            scheduled.drafts,
            array("i", scheduled.blocks).tobytes(),
            scheduled.index,
            (scheduled.scored.start, scheduled.scored.stop),
            list(scheduled.masks),
            scheduled.copied_block,
            list(scheduled.segments),
            scheduled.window,
        )


class StepDecoder:
    """Turns successive requests back into plans, on a follower."""

    def __init__(self) -> None:
        self._previous: list[ScheduledSequence] = []

    def decode(self, request: StepRequest) -> StepPlan:
        plan = StepPlan(Batch(request.block_size, decodes=request.decodes), trim=request.trim)
        plan.batch.reports_experts = request.reports_experts
        known = self._previous[:]
        for scheduled in request.sequences:
            known.append(_restore(scheduled, known, request.block_size))
            plan.add(known[-1])
        if not plan.trim:
            self._previous = plan.sequences
        return plan


def _restore(
    scheduled: _SequenceDelta, known: list[ScheduledSequence], block_size: int
) -> ScheduledSequence:
    if scheduled.earlier is not None:
        tokens = known[scheduled.earlier].tokens
    elif isinstance(scheduled.prompt, int):
        tokens = Tokens(known[scheduled.prompt].tokens.prompt)
    else:
        tokens = Tokens(SharedPrompt(scheduled.prompt))
    tokens.answer.extend(scheduled.new_tokens)
    return ScheduledSequence(
        tokens=tokens,
        start=scheduled.start,
        count=scheduled.count,
        drafts=scheduled.drafts,
        blocks=array("i", scheduled.blocks),
        block_size=block_size,
        params=known[scheduled.params].params
        if isinstance(scheduled.params, int)
        else scheduled.params,
        index=scheduled.index,
        prompt_length=len(tokens.prompt),
        scored=range(*scheduled.scored),
        masks=scheduled.masks,
        copied_block=scheduled.copied_block,
        segments=scheduled.segments,
        window=scheduled.window,
    )
