"""The messages that the leader and each follower exchange for a step."""

import itertools
from array import array
from collections.abc import Sequence

from msgspec import Struct

from baton.shared.engine.plan import ScheduledSequence, SequenceResult, StepPlan
from baton.shared.engine.tokens import SharedPrompt, Tokens
from baton.shared.kv.pool import Trim
from baton.shared.moe.balancer import RebalanceAction
from baton.shared.ops.batch import Batch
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


class StepRequest(Struct, array_like=True):
    """One replica's plan, encoded as its difference from the previous plan."""

    actions: list[RebalanceAction]
    block_size: int
    streams: int
    spans: list[_SequenceDelta]
    trim: Trim | None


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
        prompts = _Shared([span.tokens.prompt for span in self._previous])
        params = _Shared([span.params for span in self._previous])
        spans = [self._sequence(span, prompts, params) for span in plan.spans]
        if not plan.trim:
            self._previous = plan.spans
            self._sent = {id(s.tokens): (i, len(s.tokens.answer)) for i, s in enumerate(plan.spans)}
        return StepRequest(actions, plan.batch.block_size, plan.batch.streams, spans, plan.trim)

    def _sequence(
        self, span: ScheduledSequence, prompts: _Shared, params: _Shared
    ) -> _SequenceDelta:
        earlier, known = self._sent.get(id(span.tokens), (None, 0))
        same_prompt, same_params = (
            prompts.place_of(span.tokens.prompt),
            params.place_of(span.params),
        )
        return _SequenceDelta(
            earlier,
            span.tokens.prompt.ids.tobytes() if same_prompt is None else same_prompt,
            span.params if same_params is None else same_params,
            span.tokens.answer[known:].tolist(),
            span.start,
            span.count,
            span.drafts,
            array("i", span.blocks).tobytes(),
            span.index,
            (span.scored.start, span.scored.stop),
            list(span.masks),
            span.copied_block,
        )


class StepDecoder:
    """Turns successive requests back into plans, on a follower."""

    def __init__(self) -> None:
        self._previous: list[ScheduledSequence] = []

    def decode(self, request: StepRequest) -> StepPlan:
        plan = StepPlan(Batch(request.block_size, streams=request.streams), trim=request.trim)
        known = self._previous[:]
        for span in request.spans:
            known.append(_restore(span, known, request.block_size))
            plan.add(known[-1])
        if not plan.trim:
            self._previous = plan.spans
        return plan


def _restore(
    span: _SequenceDelta, known: list[ScheduledSequence], block_size: int
) -> ScheduledSequence:
    if span.earlier is not None:
        tokens = known[span.earlier].tokens
    elif isinstance(span.prompt, int):
        tokens = Tokens(known[span.prompt].tokens.prompt)
    else:
        tokens = Tokens(SharedPrompt(span.prompt))
    tokens.answer.extend(span.new_tokens)
    return ScheduledSequence(
        tokens=tokens,
        start=span.start,
        count=span.count,
        drafts=span.drafts,
        blocks=array("i", span.blocks),
        block_size=block_size,
        params=known[span.params].params if isinstance(span.params, int) else span.params,
        index=span.index,
        prompt_length=len(tokens.prompt),
        scored=range(*span.scored),
        masks=span.masks,
        copied_block=span.copied_block,
    )
