"""A grammar allows every valid call, however it is written, and a strict one allows no other."""

import json
import random
import re
from decimal import Decimal

import jsonschema
import pytest
from msgspec.structs import replace

from baton.shared.protocol.constraints import Constraint
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import Function, FunctionCall
from baton.shared.text.call_syntax import ArgumentTags
from baton.shared.text.tool_formats import TOOL_FORMATS
from tests.support.grammars import END, Grammars, allowed, every_grammar
from tests.support.random_models import LEAVES, LOOSE_LEAVES, random_model
from tests.support.schemas import record

HERMES, DSML = TOOL_FORMATS["hermes"], TOOL_FORMATS["deepseek_v32"]
XML = TOOL_FORMATS["qwen3_coder"]
GEMMA = TOOL_FORMATS["gemma4"]
typed_syntaxes = pytest.mark.parametrize(
    "calls",
    [HERMES, DSML, pytest.param(GEMMA, marks=pytest.mark.slow)],
    ids=["json", "dsml", "gemma"],
)

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # noqa: E501


@pytest.fixture(scope="module")
def grammars(tmp_path_factory):
    grammars = Grammars(tmp_path_factory.mktemp("tokenizer"))
    yield grammars
    grammars.compiler.close()


@pytest.fixture(scope="module")
def models():
    """Functions, each with its model and a maker of arguments. Every second one is strict."""
    rng, found = random.Random(0), []
    for number in range(24):
        model, make = random_model(rng, LEAVES if number % 2 else LEAVES + LOOSE_LEAVES)
        function = Function(f"f{number}", None, model.model_json_schema(), bool(number % 2))
        found.append((function, model, make))
    return found


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffled(each, rng) for each in value] if isinstance(value, list) else value


def write(calls, name, arguments):
    text = calls.write([FunctionCall(name, arguments)])
    if calls.name == "openai":  # A call is a message of its own, and its tail is an end token.
        return "<|end|><|start|>assistant" + text.removesuffix(calls.tail)
    return text


def with_json(calls, name, text):
    """A call whose JSON arguments are exactly this text."""
    return write(calls, name, {}).replace("{}", text)


@every_grammar
def test_every_valid_instance_of_a_pydantic_model_passes_in_any_order(grammars, models, calls):
    # These refuse some strict unions, since they cannot tell the string "12" from the number.
    is_bare = isinstance(calls.syntax, ArgumentTags)
    functions = [replace(f, strict=f.strict and not is_bare) for f, _, _ in models]
    language, rng = grammars.of(calls, functions), random.Random(1)
    reordered = 0
    for function, model, make in models:
        for _ in range(8):
            arguments = shuffled(make(rng), rng)
            model.model_validate_json(json.dumps(arguments))
            reordered += [k for k in function.parameters["properties"] if k in arguments] != list(
                arguments
            )
            texts = [write(calls, function.name, arguments)]
            if calls.syntax == "json":
                style = rng.choice([{"indent": 2}, {"indent": "\t"}, {"separators": (",", ":")}])
                texts.append(with_json(calls, function.name, json.dumps(arguments, **style)))
            for text in texts:
                assert text in language, (function.parameters, text)
                ((name, parsed),) = language.calls_in(text, rng)
                assert name == function.name
                if is_bare:  # A string that reads as another valid value is taken for that.
                    model.model_validate_json(json.dumps(parsed))
                    for key in (key for key in parsed if parsed[key] != arguments[key]):
                        assert parsed[key] == json.loads(arguments[key])
                        parsed[key] = arguments[key]
                assert parsed == arguments
    assert reordered > 60


def damaged(value, rng):
    """The value with one part dropped, added or replaced."""
    junk = rng.choice([None, True, 0, -1, 100, 0.5, 2**63, "", "long text", "cat", [], {}])
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return junk
    items = dict(value if isinstance(value, dict) else enumerate(value))
    key, change = rng.choice(list(items)), rng.random()
    if change < 0.2:
        del items[key]
    else:
        items["more" if change < 0.3 else key] = damaged(items[key], rng)
    return items if isinstance(value, dict) else list(items.values())


@typed_syntaxes
def test_a_strict_grammar_allows_no_invalid_call_and_has_no_dead_end(grammars, models, calls):
    strict = [(function, make) for function, _, make in models if function.strict]
    language, rng = grammars.of(calls, [function for function, _ in strict]), random.Random(0)
    invalid = 0
    for function, make in strict:
        checker = jsonschema.FormatChecker()
        validator = jsonschema.Draft202012Validator(function.parameters, format_checker=checker)
        for arguments in (damaged(make(rng), rng) for _ in range(20)):
            if isinstance(arguments, dict) and not validator.is_valid(arguments):
                assert write(calls, function.name, arguments) not in language, arguments
                invalid += 1
        matcher = language.start.copy()
        tokens = grammars.tokenizer.encode(write(calls, function.name, make(rng)), False)
        for token in tokens[: rng.randrange(len(tokens) // 3, len(tokens))]:
            matcher.push(token)
        for _ in range(12):  # From the middle of a call, any allowed token leads on.
            (mask,) = matcher.masks([])
            assert matcher.failure is None
            if allowed(mask, END):
                break
            matcher.push(rng.choice([t for t in range(400) if allowed(mask, t)] or [lowest(mask)]))
    assert invalid > 60


def lowest(mask):
    bits = int.from_bytes(mask, "little")
    return (bits & -bits).bit_length() - 1


def one(schema):
    return {"properties": {"a": schema}}


MANY = [f"key{number}" for number in range(80)]
CHAIN = {f"a{i}": record(next={"$ref": f"#/$defs/a{i + 1}"}) for i in range(200)} | {"a200": {}}
# For each schema that is not strict: arguments that must pass, and arguments that must not.
LOOSE = {
    "read_file": (
        {"properties": {"limit": INTEGER, "offset": INTEGER, "path": STRING}, "required": ["path"]},
        [{"path": "notes.txt", "offset": 40, "limit": 15}, {"other": [], "path": "a"}],
        [{"limit": 15}, {"path": "a", "limit": "15"}, {"path": "a", "limit": 1.5}],
    ),
    "closed": (record(a=STRING), [{"a": "b"}], [{"a": "b", "c": 1}]),
    "no_parameters": (None, [{}], [{"a": 1}]),
    "look_ahead": (one(STRING | {"pattern": ZOD_EMAIL}), [{"a": "a@b.co"}], [{"a": 1}]),
    "pattern": (one(STRING | {"pattern": "^a+$"}), [{"a": "aa"}], [{"a": "ab"}]),
    "words": (one(STRING | {"pattern": r"^[\w-]+$"}), [{"a": "José-漢"}], [{"a": "a b"}]),
    "misplaced_enum": (one({"type": "array", "enum": ["x", "y"]}), [{"a": ["x"]}], [{"a": 1}]),
    "required_null": (one(STRING) | {"required": None}, [{}, {"a": "b"}], [{"a": 1}]),
    "required_flag": (one(STRING | {"required": True}), [{"a": "b"}], [{"a": 1}]),
    "int64": (
        one(INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}),
        [{"a": 2**63 - 1}, {"a": -(2**63)}],
        [{"a": 2**63}],
    ),
    "double": (one({"type": "number", "maximum": 1.7976931348623157e308}), [{"a": 1e300}], []),
    "float": (one({"type": "float"}) | {"required": ["a"]}, [{"a": 0.5}], [{}]),
    "one_of": (
        {"properties": {"a": STRING}, "oneOf": [{"required": ["a"]}, record(b=INTEGER)]},
        [{"a": "x", "c": 1}, {"b": 1}],
        [{}, {"a": 1}, {"b": "x"}],
    ),
    "all_of": (
        {"allOf": [one(STRING), {"properties": {"b": INTEGER}, "required": ["a", "b"]}]},
        [{"b": 1, "a": "x"}],
        [{"b": 1}],
    ),
    "nullable": (one({"enum": ["x"], "nullable": True}), [{"a": None}, {"a": "x"}], [{"a": "y"}]),
    "optional_text": (
        one({"anyOf": [STRING, {"type": "null"}]}),
        [{"a": 'say "hi"\n'}, {"a": None}],
        [{"a": 1}],
    ),
    "lost_reference": (one({"$ref": "other.json#/b"}), [{"a": [1]}], []),
    "own_reference": (
        one({"$ref": "#"}) | {"type": "object"},
        [{"a": {"a": {}}}],
        [{"a": {"b": 1, "a": 1}}],
    ),
    "deep": (one({"$ref": "#/$defs/a0"}) | {"$defs": CHAIN}, [{}], [{"a": {"next": 1}}]),
    "contradiction": (record(a=INTEGER | {"minimum": 2, "maximum": 1}), [{"a": 1}], [{}]),
    "many": (
        {"properties": dict.fromkeys(MANY, INTEGER), "required": MANY[70:]},
        [dict.fromkeys(reversed(MANY), 1)],
        [dict.fromkeys(MANY[:-1], 1)],
    ),
    "constant": (
        one({"const": {"x": 1, "y": [2]}}),
        [{"a": {"y": [2.0], "x": 1}}],
        [{"a": {"x": 1}}],
    ),
}


@typed_syntaxes
def test_what_cannot_be_checked_is_passed_over_and_the_rest_still_holds(grammars, calls):
    functions = [Function(name, None, schema) for name, (schema, _, _) in LOOSE.items()]
    language, rng = grammars.of(calls, functions), random.Random(0)
    for name, (_, good, bad) in LOOSE.items():
        for arguments in good:
            assert write(calls, name, arguments) in language, (name, arguments)
            assert language.calls_in(write(calls, name, arguments), rng) == [(name, arguments)]
        for arguments in bad:
            assert write(calls, name, arguments) not in language, (name, arguments)
    assert language.masks_allow(write(calls, "read_file", LOOSE["read_file"][1][0]))


def test_a_call_may_be_spelled_in_any_way_that_json_allows(grammars):
    schema = record(a={"enum": ["é/<"]}, b=INTEGER, c=STRING | {"maxLength": 2})
    language, rng = grammars.of(HERMES, [Function("f", None, schema)]), random.Random(0)
    arguments = r'{ "c":"\ud83e\udd9c\/" ,"b" : 1.0e2,' + '\r\n"a": "\\u00E9\\/\\u003c"}'
    for call in (
        f'{{"name":"f","arguments":{arguments}}}',
        f'\n\n{{\n  "arguments": {arguments},\n  "name": "f"\n}}\n',
    ):
        text = f"<tool_call>{call}</tool_call>\n\n" * 2
        assert language.masks_allow(text)
        assert language.calls_in(text, rng) == [("f", {"a": "é/<", "b": 100, "c": "🦜/"})] * 2
    for bad in (arguments.replace("{", '{"b": 1,'), arguments.replace("{", "{" + " " * 200)):
        assert with_json(HERMES, "f", bad) not in language


PATTERNS = [r"\S", r"^.{1,3}$", r"^\w+$", r"^[^/\"]*$", r"^(?:a|é)+/?$", r"\\|\n", "<$"]
PATTERNS += [r"^[à-ü🦜]\s?", r'^"a*"?$', r"^\d{1,2}\.?$", r"\u00e9\/", r"^\W\D$", "^$"]


def test_a_string_under_a_pattern_may_use_any_escape(grammars):
    """Python's own search is the oracle."""
    patterns = {f"f{number}": pattern for number, pattern in enumerate(PATTERNS)}
    functions = [Function(f, None, one(STRING | {"pattern": p})) for f, p in patterns.items()]
    language, rng = grammars.of(HERMES, functions), random.Random(0)
    letters = ["", *'aé/"\\\n<7🦜']
    values = {a + b for a in letters for b in letters} | {"7.", "é ", "\x7f", "aaaa"}
    for name, pattern in patterns.items():
        # Python's $ may also come before a last newline.
        good = sorted(v for v in values if re.search(pattern, v) and not v.endswith("\n"))
        bad = sorted(v for v in values if v.isascii() and not re.search(pattern, v))
        assert good, pattern
        assert bad, pattern
        for value in rng.sample(good, min(len(good), 15)) + rng.sample(bad, min(len(bad), 10)):
            plain = json.dumps({"a": value}, ensure_ascii=False)
            escaped = json.dumps({"a": value}).replace("/", r"\/").replace("<", r"\u003C")
            for text in (plain, escaped):
                assert (with_json(HERMES, name, text) in language) == (value in good), pattern


@pytest.mark.parametrize("calls", [HERMES, XML], ids=["json", "xml"])
def test_a_long_call_can_be_replayed_without_its_masks(grammars, calls):
    schema = one(STRING | {"pattern": r"\S", "maxLength": 5000})
    language = grammars.of(calls, [Function("f", None, schema)])
    assert write(calls, "f", {"a": "Some words, and then more. " * 100}) in language


def test_arguments_before_the_name_do_not_lead_to_another_function(grammars):
    read = Function("read", None, {"properties": {"path": STRING, "limit": INTEGER}})
    listing = Function("list", None, {"properties": {"path": STRING}})
    language, rng = grammars.of(HERMES, [read, listing]), random.Random(0)
    call = '<tool_call>{"arguments": {"path": "a", "limit": 15}, "name": "read"}</tool_call>'
    assert call in language
    assert language.calls_in(call, rng) == [("read", {"path": "a", "limit": 15})]
    for name in ("read", "list"):
        assert call.replace("15", '"15"').replace("read", name) not in language


def test_the_schema_tells_what_a_bare_value_in_xml_is(grammars):
    short, null = STRING | {"minLength": 1, "maxLength": 2}, {"type": "null"}
    maybe = {"anyOf": [short, null]}
    schema = record(a=STRING, b=INTEGER, c={"type": "boolean"}, d=maybe, e=maybe, f={})
    language, rng = grammars.of(XML, [Function("f", None, schema, True)]), random.Random(0)
    written = {"f": "[1]", "e": "None", "d": "12", "c": "True", "b": "12", "a": "12\n"}
    assert language.masks_allow(text := write(XML, "f", written))
    parsed = {"f": [1], "e": None, "d": "12", "c": True, "b": 12, "a": "12\n"}
    assert language.calls_in(text, rng) == [("f", parsed)]
    for wrong in ({"b": "x"}, {"d": ""}, {"d": "abc"}, {"c": "None"}):
        assert write(XML, "f", written | wrong) not in language
    with pytest.raises(ApiError, match=r"function g, .*union"):
        grammars.of(XML, [Function("g", None, one({"type": ["string", "integer"]}), True)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["glm45", "glm47", "minimax_m2"])
def test_a_value_between_tags_keeps_its_white_space_and_has_no_python_in_it(grammars, name):
    calls, maybe = TOOL_FORMATS[name], {"type": ["string", "null"]}
    short = STRING | {"maxLength": 2}
    schema = record(a=STRING, b={"enum": ["x"]}, c={"type": "boolean"}, d=maybe, e=maybe, f=short)
    language, rng = grammars.of(calls, [Function("f", None, schema, True)]), random.Random(0)
    arguments = {"f": "", "e": None, "d": "None", "c": True, "b": "x", "a": "\n 12\n"}
    assert language.masks_allow(text := write(calls, "f", arguments))
    assert language.calls_in(text, rng) == [("f", arguments)]
    for wrong in ({"b": ""}, {"b": "x "}, {"c": "True"}, {"f": "abc"}, {"g": 1}):
        assert write(calls, "f", arguments | wrong) not in language, wrong


@pytest.mark.slow
def test_kimis_number_for_a_call_is_told_from_the_end_of_its_name(grammars):
    calls, names = TOOL_FORMATS["kimi_k2"], ["a", "a", "a:1", "functions.a"]
    language = grammars.of(calls, [Function(name) for name in names[1:]])
    text = calls.write(list(map(FunctionCall, names)))
    assert language.masks_allow(text)
    assert language.calls_in(text, random.Random(0)) == [(name, {}) for name in names]
    assert text.replace("a:0", "a") not in language


@pytest.mark.slow
def test_gemma_may_quote_keys_and_add_white_space(grammars):
    schema = {"properties": {"a": INTEGER, "b:c": STRING}, "required": ["a"]}
    language, rng = grammars.of(GEMMA, [Function("f", None, schema)]), random.Random(0)
    written = "{ 'a' : 1,\n'b:c':'{x: \\n}', None of it : [None, null, {}] }"
    text = with_json(GEMMA, "f", written.replace("'", '<|"|>'))
    assert language.masks_allow(text)
    parsed = {"a": 1, "b:c": "{x: \\n}", "None of it": [None, None, {}]}
    assert language.calls_in(text, rng) == [("f", parsed)]
    for wrong in ("{a:1,a :2}", "{a:1,'a':2}", "{a:1, a:'x'}", "{a:1,b:c:'x'}", "{a:None}"):
        assert with_json(GEMMA, "f", wrong.replace("'", '<|"|>')) not in language, wrong
    with pytest.raises(ApiError, match=r"function g, .*format"):
        grammars.of(GEMMA, [Function("g", None, one(STRING | {"format": "uri"}), True)])


def test_bounds_on_numbers_are_exact_in_either_notation(grammars):
    rng, functions = random.Random(0), {}
    points = [0, 1, -1, 0.5, -0.25, 9, 10, 99, 100, 1e-5, 1.25e-7, 19.09, 1e21, 2**63 - 1, -300]
    for number in range(40):
        low, high = sorted(rng.sample(points, 2))
        keywords = (
            rng.choice(["minimum", "exclusiveMinimum", "x"]),
            rng.choice(["maximum", "exclusiveMaximum", "y"]),
        )
        functions[f"f{number}"] = {"type": rng.choice(["number", "integer"])} | dict(
            zip(keywords, (low, high), strict=True)
        )
    language = grammars.of(HERMES, [Function(n, None, one(s), True) for n, s in functions.items()])
    for name, schema in functions.items():
        exact = {k: v if k == "type" else Decimal(repr(v)) for k, v in schema.items()}
        validator = jsonschema.Draft202012Validator(exact | {"type": "number"})
        for bound in list(exact.values())[1:]:
            for value in (
                bound,
                bound + 1,
                bound - 1,
                bound * 10,
                bound * Decimal("0.999"),
                -bound,
            ):
                integer = schema["type"] == "integer"
                fits = validator.is_valid(value) and (not integer or value == int(value))
                for text in [f"{value:f}", *[f"{value:e}"] * (bool(value) and not integer)]:
                    call = with_json(HERMES, name, f'{{"a": {text}}}')
                    assert (call in language) == fits, (schema, text)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        (STRING | {"pattern": ZOD_EMAIL}, "pattern"),
        ({"oneOf": [STRING, STRING | {"maxLength": 1}]}, "oneOf"),
    ],
)
def test_a_strict_schema_is_enforced_or_refused_by_name(grammars, schema, cause):
    with pytest.raises(ApiError, match=f"function g, .*{cause}"):
        grammars.of(HERMES, [Function("f"), Function("g", None, record(a=schema), True)])


def test_a_strict_schema_holds_where_the_order_cannot_be_free(grammars):
    wide = record(**dict.fromkeys(MANY, INTEGER))
    keyed = {"patternProperties": {"^x": INTEGER}, "additionalProperties": False}
    language = grammars.of(
        HERMES, [Function("f", None, wide, True), Function("g", None, keyed, True)]
    )
    assert write(HERMES, "f", dict.fromkeys(MANY, 1)) in language
    assert write(HERMES, "f", dict.fromkeys(MANY[:-1], 1)) not in language
    assert write(HERMES, "g", {"xa": 1}) in language
    assert write(HERMES, "g", {"a": 1}) not in language


def test_a_response_format_is_refused_only_if_it_is_strict(grammars):
    names = {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER}
    properties = {"p": STRING | {"format": "path"}, "n": names, "d": STRING | {"format": "date"}}
    schema = {"type": "object", "properties": properties, "required": ["n"]}
    with pytest.raises(ApiError, match=re.compile("response_format .*(path|propertyNames)")):
        grammars.of(constraint=Constraint("response_format", schema))
    language = grammars.of(constraint=Constraint("response_format", schema, strict=False))
    assert language.masks_allow('{"p": "/a b", "n": {"x": 1}, "d": "2024-01-31", "e": 1}')
    assert '{"n": {}}' in language
    for text in ('{"p": "a"}', '{"n": {"x": ""}}', '{"n": {}, "d": "a"}', '{"n": {}, "p": "a"}'):
        assert text not in language, text
