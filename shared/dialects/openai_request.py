"""The fields that OpenAI's completions and chat requests have in common, with vLLM's additions."""

from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, field

from baton.shared.dialects import other_servers
from baton.shared.protocol import constraints
from baton.shared.protocol.body import Body, convert
from baton.shared.protocol.constraints import Choices, Constraint
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import Count, Priority, TopCount
from baton.shared.protocol.messages import Schema
from baton.shared.protocol.request import SamplingFields, Truncation

T = TypeVar("T")
Unsupported = dict[str, tuple[object, ...]]

# Fields that would change the answer and that Baton lacks, each with its values that ask for
# nothing. Any other value is refused.
UNSUPPORTED: Unsupported = {
    **dict.fromkeys(("functions", "logits_processors", "documents"), ([],)),
    **dict.fromkeys(("guided_whitespace_pattern", "structural_tag", "audio", "prompt_embeds"), ()),
    **dict.fromkeys(("chat_template", "web_search_options"), ()),
    **dict.fromkeys(("repetition_detection", "logprob_token_ids"), ()),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "suffix": ("",),
    "use_beam_search": (False,),
    "vllm_xargs": ({},),
    **other_servers.UNSUPPORTED,
}


def refuse(body: Body, unsupported: Unsupported) -> None:
    for name in sorted(body.keys() & unsupported.keys()):
        if body[name] not in unsupported[name]:
            raise ApiError(f"{name} is not supported.", name)


def read(body: Body, kind: type[T], unsupported: Unsupported) -> T:
    """Validates a body. Fields that Baton does not know are ignored, as vLLM ignores them."""
    body, renamed = other_servers.translated(body)
    try:
        refuse(body, unsupported)
        return convert(body, kind)
    except ApiError as error:
        if error.param not in renamed:
            raise
        path = renamed[error.param]
        raise ApiError(str(error).replace(error.param, path, 1), path.partition(".")[0]) from None


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchemaFormat(Struct, frozen=True):
    json_schema: Schema | None = field(name="schema", default=None)
    strict: bool | None = None


class ResponseFormat(Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None
    schema: Schema | None = None  # llama.cpp's place for the schema
    value: Schema | None = None  # TGI's

    def constraints(self) -> list[Constraint]:
        if self.type == "text":
            return []
        inner = self.json_schema or JsonSchemaFormat()
        given = [each for each in (inner.json_schema, self.schema, self.value) if each is not None]
        if self.type == "json_object":
            given = [each for each in given if each] or [constraints.ANY_OBJECT]
        if not given:
            raise ApiError("response_format needs json_schema.schema.", "response_format")
        if any(each != given[0] for each in given):
            raise ApiError("response_format holds two schemas. Keep one.", "response_format")
        return [Constraint("response_format", given[0], strict=bool(inner.strict))]


class OpenAIBody(SamplingFields, frozen=True, kw_only=True):
    model: str | None = None
    max_completion_tokens: Count | None = None  # It goes before max_tokens.
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: TopCount | None = None
    response_format: ResponseFormat = ResponseFormat("text")
    structured_outputs: dict[str, Any] = field(default_factory=dict)
    guided_json: Schema | str | None = None  # These four are older spellings of the above.
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    grammar: str = ""  # llama.cpp's
    ebnf: str = ""  # SGLang's
    json_schema: Schema | str = ""  # llama.cpp's and SGLang's
    regex: str = ""  # SGLang's
    format: Schema | Literal["json", ""] = ""  # Ollama's
    cache_salt: str = ""
    priority: Priority = 0
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] = "left"

    def truncation(self) -> Truncation | None:
        if (length := self.truncate_prompt_tokens) == 0:
            message = "truncate_prompt_tokens must be at least 1, or -1 for all that fit."
            raise ApiError(message, "truncate_prompt_tokens")
        return None if length is None else Truncation(length, self.truncation_side)

    def constraint(self) -> Constraint | None:
        found = self.response_format.constraints()
        found += constraints.structured_outputs(self.structured_outputs)
        if self.guided_json is not None:
            found.append(constraints.json_constraint("guided_json", self.guided_json))
        if self.guided_regex is not None:
            found.append(Constraint("guided_regex", regex=self.guided_regex))
        if self.guided_choice:
            found.append(Constraint("guided_choice", choices=tuple(self.guided_choice)))
        if self.guided_grammar is not None:
            found.append(Constraint("guided_grammar", grammar=self.guided_grammar))
        for name, grammar in (("grammar", self.grammar), ("ebnf", self.ebnf)):
            found += [Constraint(name, grammar=grammar)] if grammar else []
        if self.json_schema != "":
            found.append(constraints.json_constraint("json_schema", self.json_schema))
        if self.regex:
            found.append(Constraint("regex", regex=self.regex))
        if self.format:
            schema = self.format if isinstance(self.format, dict) else constraints.ANY_OBJECT
            found.append(Constraint("format", schema))
        return constraints.only_constraint(found)

    def reply_options(self) -> dict[str, Any]:
        """The fields of `openai_reply.ReplyOptions` that both dialects have."""
        return {
            "include_usage": bool(self.stream_options.include_usage),
            "continuous_usage": bool(self.stream_options.continuous_usage_stats),
            "token_ids": self.return_token_ids,
            "tokens_as_ids": self.return_tokens_as_token_ids,
            "prompt_logprobs": self.prompt_logprobs,
        }
