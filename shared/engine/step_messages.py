"""The messages that the leader and each follower exchange for a step."""

from array import array

from msgspec import Struct

from baton.shared.engine.plan import ScheduledSequence, SequenceResult, StepPlan
from baton.shared.moe.balancer import RebalanceAction
from baton.shared.ops.batch import Batch
from baton.shared.protocol.sampling import Sampling


class _SequenceDelta(Struct, array_like=True):
    """A `ScheduledSequence` without the tokens and parameters that the follower has already."""

    origin: int | Sampling  # its index in the previous plan or, if it is new, its parameters
    new_tokens: list[int]
    start: int
    count: int
    drafts: list[int]
    blocks: bytes
    index: int
    prompt_length: int
    scored: tuple[int, int]
    masks: list[bytes]


class StepRequest(Struct, array_like=True):
    """One replica's plan, encoded as its difference from the previous plan."""

    actions: list[RebalanceAction]
    block_size: int
    streams: int
    spans: list[_SequenceDelta]


class StepReply(Struct, array_like=True):
    """What a rank reports after a step."""

    results: list[SequenceResult]  # from a replica's first rank only
    loads: bytes  # see `Rank.loads`
    fetched: bool  # False while the rank is still fetching experts


class StepEncoder:
    """Turns one replica's successive plans into requests, on the leader."""

    def __init__(self) -> None:
        # Sequences are recognised by the id of their token list, which this keeps alive.
        self._previous: list[ScheduledSequence] = []
        self._sent: dict[int, tuple[int, int]] = {}  # id -> (index in the plan, tokens sent)

    def encode(self, plan: StepPlan, actions: list[RebalanceAction]) -> StepRequest:
        spans = [self._sequence(span) for span in plan.spans]
        self._previous = plan.spans
        self._sent = {id(s.tokens): (index, len(s.tokens)) for index, s in enumerate(plan.spans)}
        return StepRequest(actions, plan.batch.block_size, plan.batch.streams, spans)

    def _sequence(self, span: ScheduledSequence) -> _SequenceDelta:
        origin, known = self._sent.get(id(span.tokens)) or (span.params, 0)
        return _SequenceDelta(
            origin,
            span.tokens[known:],
            span.start,
            span.count,
            span.drafts,
            array("i", span.blocks).tobytes(),
            span.index,
            span.prompt_length,
            (span.scored.start, span.scored.stop),
            list(span.masks),
        )


class StepDecoder:
    """Turns successive requests back into plans, on a follower."""

    def __init__(self) -> None:
        self._previous: list[ScheduledSequence] = []

    def decode(self, request: StepRequest) -> StepPlan:
        plan = StepPlan(Batch(request.block_size, streams=request.streams))
        for span in request.spans:
            plan.add(self._sequence(span, request.block_size))
        self._previous = plan.spans
        return plan

    def _sequence(self, span: _SequenceDelta, block_size: int) -> ScheduledSequence:
        if isinstance(span.origin, int):
            earlier = self._previous[span.origin]
            tokens, params = earlier.tokens, earlier.params
            tokens += span.new_tokens
        else:
            tokens, params = span.new_tokens, span.origin
        return ScheduledSequence(
            tokens=tokens,
            start=span.start,
            count=span.count,
            drafts=span.drafts,
            blocks=array("i", span.blocks),
            block_size=block_size,
            params=params,
            index=span.index,
            prompt_length=span.prompt_length,
            scored=range(*span.scored),
            masks=span.masks,
        )
