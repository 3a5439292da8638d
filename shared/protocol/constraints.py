"""What a request may demand of its answer's shape. The planner turns these into a grammar."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct

from baton.shared.protocol.body import convert, embedded_object
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import Function, Schema

Choices = Annotated[list[str], Meta(min_length=1)]
ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class Constraint:
    """The content must match a JSON schema, a regex or a grammar, or be one of some choices."""

    field: str  # the request's field that asked for it, for error messages
    schema: Schema | None = None
    regex: str | None = None
    choices: tuple[str, ...] = ()
    strict: bool = True  # If not, what cannot be enforced of the schema is passed over.
    grammar: str | None = None  # in llama.cpp's form of EBNF, or in llguidance's Lark


@dataclass(frozen=True)
class ToolUse:
    """The functions that an answer may call."""

    functions: tuple[Function, ...]
    required: bool = False
    parallel: bool = True


class _StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: Schema | str | None = None
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


def structured_outputs(given: dict[str, Any]) -> list[Constraint]:
    """The constraints in vLLM's `structured_outputs` object."""
    field = "structured_outputs"
    present = {key: value for key, value in given.items() if value is not None}
    wanted = convert(present, _StructuredOutputs, field)
    found = [Constraint(field, ANY_OBJECT)] if wanted.json_object else []
    if wanted.json is not None:
        found.append(json_constraint(field, wanted.json))
    if wanted.regex is not None:
        found.append(Constraint(field, regex=wanted.regex))
    if wanted.choice:
        found.append(Constraint(field, choices=tuple(wanted.choice)))
    if wanted.grammar is not None:
        found.append(Constraint(field, grammar=wanted.grammar))
    return found


def json_constraint(field: str, given: Schema | str) -> Constraint:
    """The schema may come as an object or as JSON text."""
    schema = embedded_object(given) if isinstance(given, str) else given
    if schema is None:
        raise ApiError(f"{field} must hold a JSON schema.", field)
    return Constraint(field, schema)


def only_constraint(found: list[Constraint]) -> Constraint | None:
    if len(found) > 1:
        names = " and ".join(each.field for each in found)
        raise ApiError(f"{names} each constrain the answer. Keep one.", found[-1].field)
    return found[0] if found else None
