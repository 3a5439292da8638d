"""The fields that OpenAI's completions and chat requests have in common, with vLLM's additions."""

from typing import Any, Literal, TypeVar

from msgspec import Struct, field

from baton.shared.protocol import constraints
from baton.shared.protocol.body import Body, convert
from baton.shared.protocol.constraints import Choices, Constraint
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import Count, TopCount
from baton.shared.protocol.messages import Schema
from baton.shared.protocol.request import SamplingFields

T = TypeVar("T")
Unsupported = dict[str, tuple[object, ...]]

# Fields that would change the answer and that Baton lacks, each with its values that ask for
# nothing. Any other value is refused.
UNSUPPORTED: Unsupported = {
    **dict.fromkeys(("use_beam_search", "return_tokens_as_token_ids"), (False,)),
    **dict.fromkeys(("functions", "bad_words", "logits_processors", "documents"), ([],)),
    **dict.fromkeys(("guided_grammar", "guided_whitespace_pattern", "structural_tag"), ()),
    **dict.fromkeys(("allowed_token_ids", "audio", "prompt_embeds", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("chat_template", "reasoning_effort", "web_search_options"), ()),
    **dict.fromkeys(("thinking_token_budget", "repetition_detection", "logprob_token_ids"), ()),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "priority": (0,),
    "suffix": ("",),
    "vllm_xargs": ({},),
}


def read(body: Body, kind: type[T], unsupported: Unsupported) -> T:
    """Validates a body. Fields that Baton does not know are ignored, as vLLM ignores them."""
    for name in body.keys() & unsupported.keys():
        if body[name] not in unsupported[name]:
            raise ApiError(f"{name} is not supported.", name)
    return convert(body, kind)


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchemaFormat(Struct, frozen=True):
    json_schema: Schema | None = field(name="schema", default=None)


class ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    def constraints(self) -> list[Constraint]:
        if self.type == "text":
            return []
        if self.type == "json_object":
            return [Constraint("response_format", constraints.ANY_OBJECT)]
        if not self.json_schema or self.json_schema.json_schema is None:
            raise ApiError("response_format needs json_schema.schema.", "response_format")
        return [Constraint("response_format", self.json_schema.json_schema)]


class OpenAIBody(SamplingFields, frozen=True, kw_only=True):
    model: str | None = None
    max_completion_tokens: Count | None = None  # It goes before max_tokens.
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    prompt_logprobs: TopCount | None = None
    response_format: ResponseFormat = ResponseFormat("text")
    structured_outputs: dict[str, Any] = field(default_factory=dict)
    guided_json: Schema | str | None = None  # These three are older spellings of the above.
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    cache_salt: str = ""

    def constraint(self) -> Constraint | None:
        found = self.response_format.constraints()
        found += constraints.structured_outputs(self.structured_outputs)
        if self.guided_json is not None:
            found.append(constraints.json_constraint("guided_json", self.guided_json))
        if self.guided_regex is not None:
            found.append(Constraint("guided_regex", regex=self.guided_regex))
        if self.guided_choice:
            found.append(Constraint("guided_choice", choices=tuple(self.guided_choice)))
        return constraints.only_constraint(found)

    def reply_options(self) -> dict[str, Any]:
        """The fields of `openai_reply.ReplyOptions` that both dialects have."""
        return {
            "include_usage": bool(self.stream_options.include_usage),
            "continuous_usage": bool(self.stream_options.continuous_usage_stats),
            "token_ids": self.return_token_ids,
            "prompt_logprobs": self.prompt_logprobs,
        }
