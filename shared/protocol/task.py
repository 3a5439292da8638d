"""A task is a request with nothing left to decide: any worker gives it the same answer.

It is planned once. The router then carries it to the workers, and sends it again after a failover.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from baton.shared.protocol import limits
from baton.shared.protocol.sampling import Sampling

# Whether an answer has no reasoning, may open some, or starts inside reasoning that its prompt
# has opened.
Reasoning = Literal["none", "possible", "begun"]


class Prompt(Struct, frozen=True):
    tokens: limits.PromptTokens
    text: str | None = None  # only if the reply repeats the prompt
    offsets: list[int] = []  # where each token begins in `text`, if the reply has logprobs too


# For each function, the JSON types of each argument, if its format of calls does not show them.
# The name "" stands for the arguments that are not declared.
Signatures = dict[str, dict[str, list[str]]]


class Grammar(Struct, frozen=True):
    source: str  # in llguidance's dialect of Lark
    field: str  # the request's field that asked for it, for error messages
    functions: Signatures = {}  # for the parser


class OutputFormat(Struct, frozen=True):
    """The parts that an answer can have: reasoning, then content, then tool calls."""

    reasoning: Reasoning = "none"
    tool_format: str | None = None  # a name in text/tool_formats.py, if it may call tools
    constrained: bool = False  # Constrained content and tool calls exclude each other.
    reasoning_format: str = "think"  # a name in text/reasoning.py


class TextOptions(Struct, frozen=True):
    """How an answer's tokens become text."""

    stop: limits.StopTexts = ()
    include_stop: bool = False
    skip_special_tokens: bool = True
    kept_tokens: frozenset[int] = frozenset()  # markers that the parser must see, special or not
    format: OutputFormat = OutputFormat()
    thinking_budget: limits.NonNegative | None = None  # tokens, after which the reasoning is closed


class Task(Struct, frozen=True):
    """Choice i of a task is sample i % samples of prompt i // samples."""

    prompts: Annotated[list[Prompt], Meta(min_length=1)]
    sampling: Sampling
    samples: limits.Samples = 1
    text: TextOptions = TextOptions()
    grammar: Grammar | None = None
    cache_salt: str = ""  # a digest of the request's own
    priority: limits.Priority = 0
    id: str = ""
    created: int = 0
    model: str = ""
    fingerprint: str = ""  # of the worker that planned it; see generation/identity.py
    stream: bool = False
    reply_options: dict[str, Any] = {}  # Only the dialect that wrote them reads them.

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.samples

    def for_prefill(self, number: int) -> "Task":
        """The task of computing one prompt's KV cache, and its logprobs if they are wanted."""
        sampling = Sampling(max_tokens=0, prompt_logprobs=self.sampling.prompt_logprobs)
        prompt = Prompt(self.prompts[number].tokens)
        return Task([prompt], sampling, cache_salt=self.cache_salt, priority=self.priority)
