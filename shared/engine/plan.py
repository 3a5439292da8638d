"""What one step computes. A plan is plain data, so the runner never sees a live request."""

from dataclasses import dataclass, field

from baton.shared.ops.batch import Batch
from baton.shared.protocol.sampling import SamplingParams


@dataclass(frozen=True, slots=True)
class Pick:
    """A token to sample: the one at `position` of a request's sample number `index`."""

    params: SamplingParams
    index: int
    position: int
    prompt_length: int
    history: list[int]  # the tokens before it, if penalties need them


@dataclass(frozen=True)
class StepPlan:
    batch: Batch
    picks: list[Pick] = field(default_factory=list)  # one for each of the batch's output rows
