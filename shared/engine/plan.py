"""What one step computes, and what comes of it. Both are plain data."""

from collections.abc import Sequence

from msgspec import Struct

from baton.shared.engine.tokens import Tokens
from baton.shared.kv.pool import Trim
from baton.shared.ops.batch import Batch, StateSegment, WindowBlocks
from baton.shared.protocol.sampling import Sampled, Sampling, TokenLogprobs


class ScheduledSequence(Struct, frozen=True):
    """One sequence's share of a step: `count` of its tokens from `start`, then its drafts."""

    tokens: Tokens  # the sequence's own, which do not change during the step
    start: int
    count: int
    drafts: list[int]
    blocks: Sequence[int]
    block_size: int
    params: Sampling
    index: int  # among its prompt's samples
    prompt_length: int
    scored: range = range(0)  # the positions whose logits give the prompt's logprobs
    masks: Sequence[bytes] = ()  # if any, then for each output: a bit for each allowed token
    # Before the step, the positions before `start` in its block are copied from this block.
    copied_block: int | None = None
    segments: Sequence[StateSegment] = ()
    window: WindowBlocks | None = None

    @property
    def outputs(self) -> int:
        """How many tokens are sampled: none in the middle of a prompt, or if none are wanted."""
        at_end = self.start + self.count == self.prompt_length + len(self.tokens.answer)
        return 1 + len(self.drafts) if at_end and self.params.max_tokens else 0

    @property
    def max_length(self) -> int:
        return self.prompt_length + self.params.max_tokens


class StepPlan(Struct, frozen=True):
    """One step of one replica: the rows for the model, and the sequences that they belong to."""

    batch: Batch
    sequences: list[ScheduledSequence] = []  # in the batch's order
    trim: Trim | None = None  # With this, the step runs no model, on any replica.
    # The batches of further passes, whose tokens are those that the pass before has sampled. The
    # event loop may empty this list to end the step early.
    later: list[Batch] = []

    def add(self, scheduled: ScheduledSequence) -> None:
        tokens = [
            *scheduled.tokens[scheduled.start : scheduled.start + scheduled.count],
            *scheduled.drafts,
        ]
        self.batch.add(
            tokens,
            scheduled.start,
            scheduled.blocks,
            scheduled.outputs,
            scheduled.scored,
            scheduled.segments,
            scheduled.window,
        )
        self.sequences.append(scheduled)
        if scheduled.params.experts_from is not None:
            self.batch.reports_experts = True


class SequenceResult(Struct, frozen=True):
    sampled: list[Sampled]  # the drafts that were right and one token more, or one for each pass
    drafts: list[int]  # for the next step
    prompt_logprobs: list[TokenLogprobs]
    experts: bytes = b""  # of each of its rows, if they are wanted; see routed_experts.py
