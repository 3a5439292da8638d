"""Passes a request's `reasoning_effort` to a chat template, if that template obeys it."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

from msgspec.structs import replace

from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import Conversation, ReasoningEffort

_FIELD = "reasoning_effort"
_SWITCHES = "enable_thinking", "thinking"  # Many templates have only one of these.
Variables = dict[str, Any]


def _variables(effort: str) -> Variables:
    return {_FIELD: effort, **dict.fromkeys(_SWITCHES, effort != "none")}


def with_defaults(conversation: Conversation, defaults: Mapping[str, Any]) -> Conversation:
    """Adds a server's default variables. A request that says in any way whether to reason
    overrides all the defaults that do."""
    given, about_reasoning = conversation.chat_template_kwargs, {_FIELD, *_SWITCHES}
    decided = conversation.reasoning_effort or about_reasoning & given.keys()
    kept = {k: v for k, v in defaults.items() if not (decided and k in about_reasoning)}
    return replace(conversation, chat_template_kwargs=kept | given) if kept else conversation


def is_thinking(variables: Variables, default: bool) -> bool:
    switches = [variables[name] for name in _SWITCHES if name in variables]
    return any(switches) if switches else default


def obeyed_efforts(source: str, prompt_with: Callable[[Variables], str]) -> list[str]:
    """The efforts that a template tells from a meaningless one. `prompt_with` returns nothing where
    it refuses. GLM's takes all that it does not know for its default, which it names."""
    default = prompt_with(_variables("unheard_of"))
    named = re.findall(r"\w+", default.lower()) if _FIELD in source else []
    return [
        effort
        for effort in get_args(ReasoningEffort)
        if (prompt := prompt_with(_variables(effort))) and (prompt != default or effort in named)
    ]


def with_effort(conversation: Conversation, obeyed: Sequence[str]) -> Variables:
    """The request's variables for the template, with those that its effort stands for."""
    effort, given = conversation.reasoning_effort, conversation.chat_template_kwargs
    if effort is None:
        return given
    if effort not in obeyed and conversation.takes_nearest_effort:
        return _nearest(effort, obeyed) | given
    if effort in obeyed:
        wanted = _variables(effort)
    elif list(obeyed) == ["none"]:  # The template has only a switch, which any effort turns on.
        wanted = dict.fromkeys(_SWITCHES, True)
    else:
        remedy = f"It takes {', '.join(obeyed)}." if obeyed else "Leave the field out."
        raise ApiError(f"The model's chat template has no {_FIELD} of {effort}. {remedy}", _FIELD)
    for name, value in wanted.items():
        if given.get(name, value) != value:
            raise ApiError(f"{_FIELD} contradicts chat_template_kwargs.{name}. Drop one.", _FIELD)
    return given | wanted


def _nearest(effort: str, obeyed: Sequence[str]) -> Variables:
    """The variables for the nearest effort that reasons. Of two, it is the higher."""
    rank = get_args(ReasoningEffort).index
    if levels := [each for each in reversed(obeyed) if each != "none"]:
        return _variables(min(levels, key=lambda each: abs(rank(each) - rank(effort))))
    return {name: on for name, on in _variables(effort).items() if name != _FIELD and obeyed}
