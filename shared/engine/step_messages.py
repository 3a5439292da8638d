"""What a leader and its followers say to each other for each step."""

from array import array

from msgspec import Struct

from baton.shared.engine.plan import ScheduledSequence, SequenceResult, StepPlan
from baton.shared.moe.balancer import Move
from baton.shared.ops.batch import Batch
from baton.shared.protocol.sampling import Sampling


class _Span(Struct, array_like=True):
    origin: int | Sampling  # its place in the previous plan, or else its parameters
    new_tokens: list[int]
    start: int
    count: int
    drafts: list[int]
    blocks: bytes
    index: int
    prompt_length: int
    scored: tuple[int, int]
    masks: list[bytes]


class Order(Struct, array_like=True):
    """One replica's plan, as its difference from the previous one."""

    moves: list[Move]
    block_size: int
    streams: int
    spans: list[_Span]


class Report(Struct, array_like=True):
    results: list[SequenceResult]  # from a replica's first rank only
    loads: bytes
    fetched: bool


class OrderWriter:
    def __init__(self) -> None:
        self._previous: list[
            ScheduledSequence
        ] = []  # It keeps alive the lists whose ids are compared.
        self._sent: dict[int, tuple[int, int]] = {}

    def write(self, plan: StepPlan, moves: list[Move]) -> Order:
        spans = [self._span(span) for span in plan.spans]
        self._previous = plan.spans
        self._sent = {id(s.tokens): (place, len(s.tokens)) for place, s in enumerate(plan.spans)}
        return Order(moves, plan.batch.block_size, plan.batch.streams, spans)

    def _span(self, span: ScheduledSequence) -> _Span:
        origin, known = self._sent.get(id(span.tokens)) or (span.params, 0)
        return _Span(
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


class OrderReader:
    def __init__(self) -> None:
        self._previous: list[ScheduledSequence] = []

    def read(self, order: Order) -> StepPlan:
        plan = StepPlan(Batch(order.block_size, streams=order.streams))
        for span in order.spans:
            plan.add(self._span(span, order.block_size))
        self._previous = plan.spans
        return plan

    def _span(self, span: _Span, block_size: int) -> ScheduledSequence:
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
