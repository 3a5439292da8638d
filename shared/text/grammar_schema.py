"""Reduces a JSON schema to the few shapes of values that a grammar can spell.

References, `allOf`, `anyOf`, `oneOf` and the keywords beside them are multiplied out. Every value
that the schema allows has one of the resulting shapes. For a strict schema the converse holds too,
or else `UnenforceableError` is raised.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from baton.shared.protocol.messages import Schema

MAX_DEPTH = 32
_MAX_WORK = 50_000  # subschemas visited
_ENDLESS = 10**8  # No answer has this many characters or items.
_MAX_DIGITS = 30  # of a bound, before or after the point

_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_CHECKED = _BOUNDS | {"minLength", "maxLength", "pattern", "format", "minItems", "maxItems"}
_CHECKED |= {"items", "prefixItems", "properties", "required", "additionalProperties"}
_UNCHECKED = {"not", "if", "contains", "uniqueItems", "propertyNames", "patternProperties"}
_UNCHECKED |= {"minProperties", "maxProperties", "unevaluatedProperties", "unevaluatedItems"}
_UNCHECKED |= {"dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef"}
_UNCHECKED |= {"$recursiveRef"}


class UnenforceableError(ValueError):
    """A schema asks for something that the grammar cannot check. The message names it."""


@dataclass(eq=False)
class Node:
    """A value has any one of these shapes. Nodes may form cycles."""

    shapes: list["Shape"] = field(default_factory=list)


@dataclass(frozen=True)
class Constant:
    value: bool | int | float | str | None


@dataclass(frozen=True)
class Bound:
    value: Decimal
    exclusive: bool = False


@dataclass(frozen=True)
class Number:
    integer: bool = False
    low: Bound | None = None
    high: Bound | None = None
    multiples: tuple[float, ...] = ()


@dataclass(frozen=True)
class String:
    shortest: int = 0
    longest: int | None = None
    patterns: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Array:
    first: tuple[Node, ...]
    others: Node
    fewest: int = 0
    most: int | None = None


@dataclass(frozen=True)
class Object:
    properties: dict[str, Node]  # The required ones are all among them.
    required: frozenset[str]
    others: Node


Shape = Constant | Number | String | Array | Object

NOTHING, ANYTHING = Node(), Node()
ANY_OBJECT = Object({}, frozenset(), ANYTHING)
ANYTHING.shapes += [*map(Constant, (None, True, False)), Number(), String()]
ANYTHING.shapes += [Array((), ANYTHING), ANY_OBJECT]

_NULL: Schema = {"type": "null"}
_Parts = list[Schema]  # A value must fit all of these, leaving aside their combinators.


class SchemaReader:
    def __init__(self, root: Schema, strict: bool, depth: int = MAX_DEPTH) -> None:
        """References lead into `root`. What lies below `depth` is passed over."""
        self._root = root
        self._strict = strict
        self._depth = depth
        self._work = 0
        # By the identity of their schemas, which are kept so that no identity is used twice.
        self._nodes: dict[frozenset[int], tuple[Node, Sequence[object]]] = {}
        self._unfinished: set[Node] = set()

    def node(self, *schemas: object) -> Node:
        """The values that fit all the schemas."""
        schemas = tuple({id(each): each for each in schemas if each not in (True, {})}.values())
        if not schemas:
            return ANYTHING
        if (key := frozenset(map(id, schemas))) in self._nodes:
            return self._nodes[key][0]
        if len(self._unfinished) >= self._depth:
            self._pass_over(f"nesting deeper than {self._depth} levels")
            return ANYTHING
        self._nodes[key] = (node := Node()), schemas
        self._unfinished.add(node)
        for parts in self._product([self._alternatives(each, 0) for each in schemas]):
            node.shapes += self._shapes(parts)
        self._unfinished.remove(node)
        return node

    def _pass_over(self, what: str) -> None:
        if self._strict:
            raise UnenforceableError(f"{what} is not supported in a strict schema")

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_WORK:
            raise UnenforceableError(f"it has more than {_MAX_WORK:,} parts when multiplied out")

    def _given(self, parts: _Parts, keyword: str, *kinds: type) -> list[Any]:
        """The keyword's values, leaving out any that is not of one of the `kinds`."""
        values = [part[keyword] for part in parts if part.get(keyword) is not None]
        if any(type(value) not in kinds for value in values):
            self._pass_over(f"such a value of {keyword}")
        return [value for value in values if type(value) in kinds]

    def _product(self, factors: list[list[_Parts]]) -> list[_Parts]:
        product = []
        for choice in itertools.product(*factors):
            product.append([part for parts in choice for part in parts])
            self._spend(1 + len(product[-1]) // 8)
        return product

    def _alternatives(self, schema: object, depth: int) -> list[_Parts]:
        if isinstance(schema, bool):
            return [[]] if schema else []
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            self._pass_over("a schema that is not an object, or a long chain of $ref")
            return [[]]
        for keyword in sorted(schema.keys() & _UNCHECKED):
            if (keyword, schema[keyword]) != ("uniqueItems", False):
                self._pass_over(keyword)
        parts = [schema]
        inner = [self._target(each) for each in self._given(parts, "$ref", str)]
        inner += itertools.chain(*self._given(parts, "allOf", list))
        factors = [[parts], *(self._alternatives(each, depth + 1) for each in inner)]
        for keyword in ("anyOf", "oneOf"):
            for options in self._given(parts, keyword, list):
                groups = [self._alternatives(each, depth + 1) for each in options]
                if keyword == "oneOf" and self._strict and not self._exclusive(parts, groups):
                    self._pass_over("a oneOf whose options may overlap")
                factors.append(list(itertools.chain(*groups)))
        return self._product(factors) + [[_NULL]] * (schema.get("nullable") is True)

    def _target(self, reference: str) -> object:
        base, *steps = unquote(reference).split("/")
        target: Any = self._root if base == "#" else None
        for step in steps:
            if isinstance(target, list):
                target = {str(at): item for at, item in enumerate(target)}
            step = step.replace("~1", "/").replace("~0", "~")
            target = target.get(step) if isinstance(target, dict) else None
        if target is None:
            self._pass_over(f"the $ref {reference!r}")
            return True
        return target

    def _exclusive(self, common: _Parts, groups: list[list[_Parts]]) -> bool:
        """Whether no value can fit two groups, as their types or their constants show."""
        for one, other in itertools.combinations(groups, 2):
            for a, b in itertools.product(one, other):
                self._spend(1)
                both = [*common, *a, *b]
                types = self._types(both)
                required = itertools.chain(*self._given(both, "required", list))
                tags = (self._values(self._dicts(both, str(name))) for name in required)
                if types and self._values(both) != [] and not (types == ["object"] and [] in tags):
                    return False
        return True

    def _dicts(self, parts: _Parts, name: str) -> _Parts:
        return [each for each in self._property(parts, name) if isinstance(each, dict)]

    def _types(self, parts: _Parts) -> list[str]:
        types = list(_TYPES)
        for given in self._given(parts, "type", str, list):
            names = [given] if isinstance(given, str) else given
            if names and all(name in _TYPES for name in names):
                types = [t for t in types if t in names or (t == "integer" and "number" in names)]
            else:
                self._pass_over(f"the type {given!r}")
        return types

    def _values(self, parts: _Parts) -> list[Any] | None:
        """The only values that `enum` and `const` leave, or None if there is neither."""
        lists = self._given(parts, "enum", list) + [[p["const"]] for p in parts if "const" in p]
        if not lists:
            return None
        values, *others = lists
        self._spend(len(values) * (1 + sum(map(len, others))) // 100)
        for other in others:
            values = [value for value in values if any(_same(value, each) for each in other)]
        return list(values)

    def _shapes(self, parts: _Parts) -> Iterator[Shape]:
        types, values = self._types(parts), self._values(parts)
        if values is not None:
            for keyword in sorted({keyword for part in parts for keyword in part} & _CHECKED):
                self._pass_over(f"{keyword} beside enum or const")
            typed = [value for value in values if value_type(value) in types]
            yield from map(_exactly, typed if typed or self._strict else values)
            # A list's enum is often put beside its type, although it is meant for the items.
            if typed or self._strict or not values or "array" not in types:
                return
        if "null" in types:
            yield Constant(None)
        if "boolean" in types:
            yield from (Constant(True), Constant(False))
        if "integer" in types:
            yield from self._number(parts, "number" not in types)
        if "string" in types:
            yield from self._string(parts)
        if "array" in types:
            yield from self._array(parts)
        if "object" in types:
            yield from self._object(parts)

    def _number(self, parts: _Parts, integer: bool) -> Iterator[Number]:
        lows, highs = self._bounds(parts, "minimum"), self._bounds(parts, "maximum")
        low = max(lows, key=lambda bound: (bound.value, bound.exclusive), default=None)
        high = min(highs, key=lambda bound: (bound.value, not bound.exclusive), default=None)
        if low and high:
            room = high.value - low.value
            if integer:  # The first whole number must fit.
                first = low.value.__floor__() + 1 if low.exclusive else low.value.__ceil__()
                room, low = high.value - first, Bound(Decimal(first))
            if room < 0 or (room == 0 and (low.exclusive or high.exclusive)):
                return
        yield Number(integer, low, high, tuple(self._given(parts, "multipleOf", int, float)))

    def _bounds(self, parts: _Parts, keyword: str) -> Iterator[Bound]:
        exclusive = f"exclusive{keyword.title()}"  # In draft 4 it is a flag beside the bound.
        for part in parts:
            given = [
                (v, part.get(exclusive) is True) for v in self._given([part], keyword, int, float)
            ]
            given += [(v, True) for v in self._given([part], exclusive, int, float, bool)]
            for value, is_exclusive in given:
                if isinstance(value, bool):
                    continue
                if abs((number := Decimal(repr(value))).adjusted()) < _MAX_DIGITS:
                    yield Bound(number, is_exclusive)
                else:
                    self._pass_over(f"a {keyword} of more than {_MAX_DIGITS} digits")

    def _counts(self, parts: _Parts, what: str) -> tuple[int, int | None]:
        least = max([0, *self._given(parts, f"min{what}", int)])
        most = min([_ENDLESS, *self._given(parts, f"max{what}", int)])
        return min(least, _ENDLESS), most if most < _ENDLESS else None

    def _string(self, parts: _Parts) -> Iterator[String]:
        least, most = self._counts(parts, "Length")
        if most is None or least <= most:
            patterns, formats = (tuple(self._given(parts, k, str)) for k in ("pattern", "format"))
            yield String(least, most, patterns, formats)

    def _array(self, parts: _Parts) -> Iterator[Array]:
        layouts = []  # for each part, the schemas of the first items and of the others
        for part in parts:
            if isinstance(items := part.get("items", True), list):  # before draft 2020-12
                layouts.append((items, part.get("additionalItems", True)))
            else:
                layouts.append((next(iter(self._given([part], "prefixItems", list)), []), items))
        first = [
            self.node(*(own[at] if at < len(own) else rest for own, rest in layouts))
            for at in range(max((len(own) for own, _ in layouts), default=0))
        ]
        others = self.node(*(rest for _, rest in layouts))
        least, most = self._counts(parts, "Items")
        ends = [at for at, node in enumerate([*first, others]) if self._is_empty(node)]
        most = min(ends + ([] if most is None else [most]), default=None)
        if most is None or least <= most:
            yield Array(tuple(first[:most]), others, least, most)

    def _object(self, parts: _Parts) -> Iterator[Object]:
        required = list(map(str, itertools.chain(*self._given(parts, "required", list))))
        names = dict.fromkeys(itertools.chain(*self._given(parts, "properties", dict), required))
        self._spend(len(names) * len(parts) // 4)
        properties = {name: self.node(*self._property(parts, name)) for name in names}
        impossible = [name for name in required if self._is_empty(properties[name])]
        if not impossible:
            yield Object(properties, frozenset(required), self.node(*self._property(parts, None)))

    def _property(self, parts: _Parts, name: str | None) -> Iterator[object]:
        """The schemas of a property's value. None stands for any name that is not declared."""
        for part in parts:
            if isinstance(declared := part.get("properties"), dict) and name in declared:
                yield declared[name]
            elif "patternProperties" not in part:
                yield part.get("additionalProperties", True)

    def _is_empty(self, node: Node) -> bool:
        return not node.shapes and node not in self._unfinished


def type_of(shape: Shape) -> str:
    """The JSON type of a shape's values."""
    if isinstance(shape, Constant):
        return value_type(shape.value)
    if isinstance(shape, Number) and shape.integer:
        return "integer"
    return type(shape).__name__.lower()


def value_type(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def _same(one: object, other: object) -> bool:
    return one == other and value_type(one) == value_type(other)  # To Python, True is 1.


def _exactly(value: Any) -> Shape:
    if isinstance(value, list):
        items = tuple(Node([_exactly(item)]) for item in value)
        return Array(items, NOTHING, len(items), len(items))
    if isinstance(value, dict):
        properties = {name: Node([_exactly(item)]) for name, item in value.items()}
        return Object(properties, frozenset(value), NOTHING)
    return Constant(value)
