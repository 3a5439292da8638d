"""Reads a request of the Messages or the Responses API as the chat request that it amounts to.

So one conversation has the same tokens in all three APIs, and all take vLLM's further fields.
"""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace

from msgspec import Struct, structs

from baton.shared.dialects import chat, openai_request
from baton.shared.dialects.dialect import Json
from baton.shared.protocol.body import Body
from baton.shared.protocol.constraints import Constraint, only_constraint
from baton.shared.protocol.messages import Conversation, Message, Role, Schema, ToolCall
from baton.shared.protocol.request import GenerationRequest

log = logging.getLogger(__name__)

# Fields of chat for whose results these APIs' replies have no place.
_CHAT_ONLY: openai_request.Unsupported = {
    **dict.fromkeys(("logprobs", "return_token_ids", "top_logprobs"), (False,)),
    "include_reasoning": (True,),
    "n": (1,),
    "return_routed_experts": (False,),
    "prompt_logprobs": (),
}


def parse(
    body: Body, asked: Struct, translated: Body, constraint: Constraint | None
) -> GenerationRequest:
    """`asked` has the API's own fields of `body`, which `translated` says in chat's terms.

    Agents ask for the length and the effort that suit their makers' models, so both are fitted to
    this model and not refused."""
    others = {name: body[name] for name in body.keys() - set(asked.__struct_fields__)}
    openai_request.refuse(others, _CHAT_ONLY)
    others["return_routed_experts"] = False
    if body.get("context_management"):  # Agents send it unasked, and work without it.
        log.info("context_management is not applied. The prompt has the whole conversation.")
    request = chat.parse(others | {name: v for name, v in translated.items() if v is not None})
    constraint = only_constraint([each for each in (constraint, request.constraint) if each])
    (conversation,) = request.inputs.prompts
    assert isinstance(conversation, Conversation)
    prompts = [structs.replace(conversation, takes_nearest_effort=True)]
    inputs = replace(request.inputs, prompts=prompts)
    return replace(request, inputs=inputs, constraint=constraint, clamps_max_tokens=True)


def message(role: Role, texts: Sequence[str], tool_call_id: str | None = None) -> Message:
    return Message(role, list(texts) if texts[1:] else "".join(texts), tool_call_id=tool_call_id)


def answer(thoughts: Sequence[str], texts: Sequence[str], calls: list[ToolCall]) -> Message:
    """An earlier answer, which these APIs have in several blocks or items."""
    content = message("assistant", texts).content
    reasoning = "\n".join(filter(None, thoughts)) or None
    return Message("assistant", content, reasoning=reasoning, tool_calls=calls or None)


def tool(name: str, description: str | None, schema: Schema | None, strict: bool | None) -> Json:
    function = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"type": "function", "function": {k: v for k, v in function.items() if v is not None}}


def named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def note_hosted_tools(kinds: Collection[object]) -> None:
    """Logs the hosted tools that are left out. Agents offer them unasked, and need none."""
    if kinds:
        names = ", ".join(sorted({ascii(str(kind)[:40]) for kind in kinds})[:8])
        log.info("Tools of a type that Baton lacks are left out of the prompt: %s", names)
