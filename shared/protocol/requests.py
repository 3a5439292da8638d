"""OpenAI's requests with vLLM's extensions, as frozen types."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct

from baton.shared.protocol.body import Body, convert
from baton.shared.protocol.errors import ApiError

MAX_SAMPLES = 128
MAX_LOGPROBS = 20

Count = Annotated[int, Meta(ge=1)]
TokenId = Annotated[int, Meta(ge=0)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopText = Annotated[str, Meta(max_length=1024)]
TokenKey = Annotated[str, Meta(pattern=r"\A[0-9]{1,9}\Z")]

# These would change the answer, so any value but the ones that ask for nothing is refused.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("echo", "use_beam_search", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("tools", "functions", "bad_words", "logits_processors", "documents"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "structural_tag", "allowed_token_ids", "audio"), ()),
    **dict.fromkeys(("prompt_logprobs", "prompt_embeds", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("chat_template", "reasoning_effort", "web_search_options"), ()),
    "best_of": (1,),
    "modalities": (["text"],),
    "priority": (0,),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
}


class Request(Struct, frozen=True, kw_only=True):
    model: str | None = None


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(Request, frozen=True, kw_only=True):
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1e-3, le=1e3)] = 1.0
    logit_bias: dict[TokenKey, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop: StopText | Annotated[tuple[StopText, ...], Meta(max_length=64)] = ()
    stop_token_ids: Annotated[tuple[TokenId, ...], Meta(max_length=1024)] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    cache_salt: str = ""
    kv_transfer_params: dict[str, Any] | None = None


class CompletionRequest(GenerationRequest, frozen=True, kw_only=True):
    prompt: str | list[TokenId]
    add_special_tokens: bool = True
    logprobs: TopCount | None = None
    max_tokens: Count | None = 16

    @property
    def alternatives(self) -> int | None:
        return self.logprobs


class TextPart(Struct, frozen=True):
    type: Literal["text"]
    text: str = ""


class Message(Struct, frozen=True, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # the older name
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


class ChatRequest(GenerationRequest, frozen=True, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    add_generation_prompt: bool = True
    continue_final_message: Literal[False] = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool = False
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @property
    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self.top_logprobs if self.logprobs else None


class DetokenizeRequest(Request, frozen=True, kw_only=True):
    tokens: list[TokenId]


R = TypeVar("R", bound=Request)


def parse_request(body: Body, kind: type[R]) -> R:
    """Fields that we do not know are ignored, as vLLM ignores them."""
    for name in body.keys() & _UNSUPPORTED.keys():
        if body[name] not in _UNSUPPORTED[name]:
            raise ApiError(f"{name} is not supported.", name)
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ApiError("prompt must be one prompt. Send a request for each.", "prompt")
        body = body | {"prompt": prompt[0]}
    return convert(body, kind)
