"""Decodes the messages of protocol/routed.py in steps, one list of tokens at a time.

A long message is first decoded in outline, which leaves those lists as bytes.
"""

from typing import Annotated, Any, TypeVar, cast

from msgspec import Meta, Raw
from msgspec.structs import asdict

from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import MAX_CHOICES, MAX_PROMPT_TOKENS, TokenId
from baton.shared.protocol.pacing import Steps
from baton.shared.protocol.routed import Assignment, Prepared, decode
from baton.shared.protocol.task import Prompt, Task

T = TypeVar("T")
_ONE_STEP = 1 << 16  # bytes
_Lists = Annotated[tuple[Raw, ...], Meta(max_length=MAX_CHOICES)]
_Prompts = Annotated[tuple[Raw, ...], Meta(min_length=1, max_length=MAX_CHOICES)]
_Tokens = Annotated[list[TokenId], Meta(max_length=MAX_PROMPT_TOKENS)]


class _Task(Task, frozen=True):
    prompts: _Prompts  # type: ignore[assignment]


class _Prepared(Prepared, frozen=True):
    task: _Task


class _Assignment(Assignment, frozen=True):
    task: _Task
    sent: _Lists = ()  # type: ignore[assignment]


_OUTLINES: dict[type, type] = {Task: _Task, Prepared: _Prepared, Assignment: _Assignment}


def decode_in_steps(data: bytes, kind: type[T]) -> Steps[T]:
    """Gives what `routed.decode` gives."""
    if len(data) <= _ONE_STEP or kind not in _OUTLINES:
        return decode(data, kind)
    outline: Any = decode(data, _OUTLINES[kind])
    yield
    if kind is Task:
        return cast(T, (yield from _filled(outline)))
    fields: dict[str, Any] = asdict(outline) | {"task": (yield from _filled(outline.task))}
    if kind is Assignment:
        fields["sent"] = []
        for tokens in outline.sent:
            fields["sent"].append(decode(tokens, cast(Any, _Tokens)))
            yield
    return kind(**fields)


def _filled(outline: Any) -> Steps[Task]:
    prompts, total = [], 0
    for data in outline.prompts:
        prompts.append(decode(data, Prompt))
        if (total := total + len(prompts[-1].tokens)) > MAX_PROMPT_TOKENS:
            raise ApiError(f"The task holds more than {MAX_PROMPT_TOKENS:,} tokens.", "prompt")
        yield
    fields: dict[str, Any] = asdict(outline) | {"prompts": prompts}
    return Task(**fields)
