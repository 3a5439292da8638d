"""The limits on a request's fields, as types that msgspec checks. docs/security.md lists them."""

from typing import Annotated

from msgspec import Meta

MAX_SAMPLES = 128
MAX_CHOICES = 1024  # samples times prompts
MAX_LOGPROBS = 20
MAX_PROMPT_LOGPROBS = 1 << 20  # in one reply
MAX_PROMPT_TOKENS = 2_500_000  # in all the prompts of a request
MAX_LIST_LENGTH = 1 << 20  # of any list in a body, such as one prompt's token ids
MAX_MESSAGES = 20_000
MAX_TOOLS = 512
MAX_LOGIT_BIASES = 1 << 16
MAX_STOP_TOKENS = 1024
MAX_ALLOWED_TOKENS = 1 << 18
MAX_BAD_WORDS = 256
MAX_BAD_WORD_LENGTH = 64
MAX_SALT_LENGTH = 4096
MAX_REPLY_BYTES = 256 << 20  # that a server holds at once, as protocol/cost.py estimates them

Count = Annotated[int, Meta(ge=1)]
NonNegative = Annotated[int, Meta(ge=0)]
Samples = Annotated[int, Meta(ge=1, le=MAX_SAMPLES)]
TokenId = Annotated[int, Meta(ge=0)]
PromptTokens = Annotated[list[TokenId], Meta(min_length=1, max_length=MAX_PROMPT_TOKENS)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]  # A lower one goes first.

Temperature = Annotated[float, Meta(ge=0, le=1e6)]
TopP = Annotated[float, Meta(gt=0, le=1)]
MinP = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=1e-3, le=1e3)]
LogitBias = Annotated[float, Meta(ge=-100, le=100)]

StopText = Annotated[str, Meta(max_length=1024)]
StopTexts = Annotated[tuple[StopText, ...], Meta(max_length=64)]
StopTokens = Annotated[tuple[TokenId, ...], Meta(max_length=MAX_STOP_TOKENS)]

AllowedTokens = Annotated[tuple[TokenId, ...], Meta(min_length=1, max_length=MAX_ALLOWED_TOKENS)]
BadWord = Annotated[str, Meta(max_length=MAX_BAD_WORD_LENGTH)]
BadWords = Annotated[tuple[BadWord, ...], Meta(max_length=MAX_BAD_WORDS)]
# Each word has two spellings, and a character takes four tokens at most.
_Spelling = Annotated[
    tuple[TokenId, ...], Meta(min_length=1, max_length=4 * MAX_BAD_WORD_LENGTH + 2)
]
BadSequences = Annotated[tuple[_Spelling, ...], Meta(max_length=2 * MAX_BAD_WORDS)]
