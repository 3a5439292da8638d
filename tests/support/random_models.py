"""Random pydantic models, each with a function that makes random arguments for it."""

import datetime
import enum
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model

WORDS = ["", "a", "null", "12", ' a "b" \\ /c\n', "é🦜\x7f\x01", "</b>{<", "\t[1, 2]", "\n\nx\n"]
KEYS = ["path", "pat", "limit", "name", "arguments", "a/b", "größe", "two words", "type", "$ref"]
REALS = [0.0, 1.0, -2.5, 1e-7, 1.5e22, 123456.789]


class Colour(enum.Enum):
    RED = "red"
    OTHER = "grün/blau"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]
    lives: str


class Tree(BaseModel):
    label: str = ""
    children: list["Tree"]


def _tree(rng, depth=3):
    return {"label": "x", "children": [_tree(rng, depth - 1) for _ in range(rng.randrange(depth))]}


def _among(kind, *values, **limits):
    return Annotated[kind, Field(**limits)], lambda rng: rng.choice(values)


LEAVES = [
    _among(str, *WORDS),
    _among(str, "é", "🦜🦜🦜", '"\n', min_length=1, max_length=3),
    _among(str, "AB-1", "XY-123", pattern=r"^[A-Z]{2}-\d+$"),
    _among(str, "a.py", "b.py.txt", pattern=r"\.py"),
    _among(int, 0, -7, 10**20),
    _among(int, -(2**63), 0, 2**63 - 1, ge=-(2**63), le=2**63 - 1),
    _among(int, 1, 99, gt=0, lt=100),
    _among(int, -5, 0, 35, multiple_of=5),
    _among(float, *REALS, 3),
    _among(float, 1e-9, 0.5, 1, 1.0, gt=0, le=1),
    _among(bool, True, False),
    _among(None, None),
    _among(Literal["a", "ab", 1, 2.5, True, None], "a", "ab", 1, 2.5, True, None),
    _among(Colour, "red", "grün/blau"),
    _among(datetime.date, "2024-02-29"),
    _among(uuid.UUID, str(uuid.UUID(int=5))),
    _among(Any, *WORDS[:2], 1, None, [1, {"a": []}], {"b": 1, "a": {}}),
    _among(Cat | Dog, {"kind": "cat"}, {"kind": "dog", "lives": "1"}, discriminator="kind"),
    (Tree, _tree),
]
# These ask for more than a grammar can check.
LOOSE_LEAVES = [
    _among(datetime.datetime, "2024-01-01T10:00:00", "2024-01-01T10:00:00Z"),
    _among(Path, "/tmp/a b"),
    _among(Decimal, "1.50", 2.5),
    _among(set[int], [], [2, 1]),
    _among(float, 0.25, 1e22, multiple_of=0.25),
    _among(dict[Colour, int], {}, {"red": 1}),
    _among(dict[Annotated[str, Field(pattern="^x")], int], {"xa": 1, "xb": 2}, min_length=1),
]


def random_model(rng, leaves, depth=2):
    """Returns the model, and a function from a random generator to valid arguments."""
    fields = {key: _random_type(rng, leaves, depth) for key in rng.sample(KEYS, rng.randint(1, 5))}
    required = {key for key in fields if rng.random() < 0.5}
    extra = rng.choice(["allow", "forbid", "ignore"])
    definitions = {
        f"field{at}": (kind, Field(... if key in required else None, alias=key))
        for at, (key, (kind, _)) in enumerate(fields.items())
    }
    name = f"Model{rng.getrandbits(32)}"

    def arguments(rng):
        given = [key for key in fields if key in required or rng.random() < 0.7]
        more = {"paths": rng.choice([1, "b", [None]])} if extra == "allow" else {}
        return {key: fields[key][1](rng) for key in given} | more

    return create_model(name, __config__=ConfigDict(extra=extra), **definitions), arguments


def _random_type(rng, leaves, depth):
    if depth == 0 or rng.random() < 0.5:
        return rng.choice(leaves)
    (one, a), (other, b) = (_random_type(rng, leaves, depth - 1) for _ in range(2))
    options = [
        (list[one], lambda rng: [a(rng) for _ in range(rng.randrange(3))]),
        (Annotated[list[one], Field(min_length=2, max_length=3)], lambda rng: [a(rng), a(rng)]),
        (tuple[one, other], lambda rng: [a(rng), b(rng)]),
        (dict[str, one], lambda rng: {key: a(rng) for key in rng.sample(WORDS, 2)}),
        (one | None, lambda rng: rng.choice([a(rng), None])),
        (one | other, lambda rng: rng.choice([a, b])(rng)),
    ]
    return rng.choice(options) if rng.random() < 0.7 else random_model(rng, leaves, depth - 1)
