"""Each format of tool calls: what is written is allowed by the grammar, and is read back."""

import json
import random
import re

import pytest

from baton.shared.protocol.constraints import Constraint
from baton.shared.protocol.messages import Function, FunctionCall
from baton.shared.protocol.task import OutputFormat
from baton.shared.text.parser import OutputParser
from baton.shared.text.tool_formats import TOOL_FORMATS, format_in, format_named
from tests.support.grammars import TAGGED_FORMATS, Grammars, every_tagged_grammar
from tests.support.grammars import read as read_with

PROPERTIES = {
    "text": {"type": "string"},
    "unit": {"enum": ["C", "F"]},
    "points": {"type": "array", "items": {"$ref": "#/$defs/Point"}},
}
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
SCHEMA = {"properties": PROPERTIES, "required": ["unit"], "$defs": {"Point": POINT}}
FUNCTIONS = Function("plot", parameters=SCHEMA), Function("plot.all")
CALLS = [
    FunctionCall("plot", {"text": 'a "} \\ <b>\n🦜', "unit": "C", "points": [{"x": 1}]}),
    FunctionCall("plot.all", {}),
    FunctionCall("plot", {"unit": "F"}),
]

every_format = pytest.mark.parametrize("calls", TAGGED_FORMATS.values(), ids=list(TAGGED_FORMATS))


@pytest.fixture(scope="module", params=["spelled out", "special tokens"])
def grammar(request, tmp_path_factory):
    grammars = Grammars(tmp_path_factory.mktemp("tokenizer"), request.param == "special tokens")

    def grammar(reasoning, calls, constraint=None, **tool_use):
        """Returns a function that says whether such a grammar allows a text."""
        return grammars.of(calls, FUNCTIONS, constraint, reasoning, **tool_use).__contains__

    yield grammar
    grammars.compiler.close()


def read(form, text, rng):
    types = {"text": ["string"], "unit": ["string"], "points": ["array"]}
    return read_with(form, text, rng, {"plot": types, "plot.all": {}})


@every_format
@pytest.mark.parametrize(("reasoning", "opening"), [("begun", ""), ("possible", "<think>")])
def test_an_answer_is_read_alike_however_it_is_cut(calls, reasoning, opening):
    form, rng = OutputFormat(reasoning, calls.name), random.Random(0)
    text = f"{opening}Is 1 < 2?</think>\n\nLet me <b>see</b>.{calls.gap}{calls.write(CALLS)}"
    written = [[call.name, json.dumps(call.arguments, ensure_ascii=False)] for call in CALLS]
    for _ in range(20):
        expected = {"reasoning": "Is 1 < 2?", "content": "Let me <b>see</b>.", "calls": written}
        assert read(form, text, rng) == expected


@every_tagged_grammar
def test_a_call_within_the_reasoning_ends_it(grammar, calls):
    text, rng = f"I will plot.{calls.write(CALLS[2:])}", random.Random(0)
    assert grammar("begun", calls, required=True, parallel=False)(text)
    assert grammar("possible", calls)(f"<think>{text}")
    assert not grammar("possible", calls)(f"<think>{text}".replace("plot", "other"))
    for _ in range(10):
        found = read(OutputFormat("begun", calls.name), text, rng)
        assert found == {
            "reasoning": "I will plot.",
            "content": "",
            "calls": [["plot", '{"unit": "F"}']],
        }
    assert read(OutputFormat("begun"), text, rng)["reasoning"] == text


@every_format
def test_an_answer_that_ends_early_loses_no_prose_and_shows_no_whole_call(calls):
    form, rng = OutputFormat("possible", calls.name), random.Random(0)
    for text in ("<thi", "a \n", f"a {calls.triggers[0][:-1]}"):
        assert read(form, text, rng)["content"] == text
    text = calls.write(CALLS[:1])
    for end in range(re.search(r'x"?:', text).start()):
        for _, arguments in read(form, text[:end], rng)["calls"]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


@every_format
@pytest.mark.parametrize("before", ["", "<think>", "<think>Hm.</think>", "See."])
def test_a_run_of_blank_lines_is_not_searched_again_for_each_token(calls, before):
    parser = OutputParser(OutputFormat("possible", calls.name), {})
    parser.push(before, last=False)
    for _ in range(3000):
        parser.push("\n", last=False)
    assert len(parser._scan.text) <= 1
    parts = parser.push("a", last=True)
    blank_lines = 0 if "<think>" in before else 3000  # Only prose holds them back.
    assert "".join(text for _, text in parts) == "\n" * blank_lines + "a"


@every_tagged_grammar
def test_the_grammar_allows_good_calls_only(grammar, calls):
    auto = grammar("possible", calls)
    good = calls.write(CALLS)
    for text in ("", "No 1 < 2.", good, f"See.{calls.gap}{good}", f"<think>Hm.</think>\n\n{good}"):
        assert auto(text), text
    bad = [FunctionCall("other", {}), FunctionCall("plot", {}), FunctionCall("plot", {"unit": "K"})]
    for text in (*(calls.write([call]) for call in bad), good[:-1], good + "a"):
        assert not auto(text), text
    assert grammar("none", calls)(f"<think>Hm.</think>See.{calls.gap}{good}")
    once = grammar("begun", calls, required=True, parallel=False)
    assert once(f"Hm.</think>{calls.write(CALLS[:1])}")
    assert not any(once(text) for text in ("Hm.", "Hm.</think>No.", f"</think>{good}"))


def test_a_constraint_begins_after_the_reasoning_and_leaves_room_for_calls(grammar):
    calls = TOOL_FORMATS["hermes"]
    allows = grammar("possible", calls, Constraint("f", choices=("yes", "no")))
    assert all(allows(text) for text in ("no", "<think>a</think>\nyes", calls.write(CALLS)))
    assert not any(allows(text) for text in ("maybe", "<think>yes", "no" + calls.write(CALLS)))


@pytest.mark.parametrize(
    ("tags", "name", "thought"),
    [
        ("glm45", "glm45", "\n<think>Hm.</think>\n"),
        pytest.param("mistral", "mistral", "[THINK]Hm.[/THINK]", marks=pytest.mark.slow),
        pytest.param(
            "gemma4", "gemma4", "<|channel>thought\nHm.<channel|>", marks=pytest.mark.slow
        ),
    ],
    ids=["glm45", "mistral", "gemma4"],
)
def test_a_familys_own_tags_may_come_before_a_call(grammar, tags, name, thought):
    calls = TOOL_FORMATS[name]
    required = grammar("possible", calls, tags=tags, required=True)
    assert required(thought + calls.write(CALLS))
    assert not required(thought + "No.")
    assert grammar("none", calls)(thought + calls.write(CALLS))  # Without a parser they are prose.


def test_llama_may_begin_with_a_call_that_has_no_tag(grammar):
    calls, rng = TOOL_FORMATS["llama3_json"], random.Random(0)
    form, auto = OutputFormat("none", calls.name), grammar("none", calls)
    call = '{"name": "plot", "parameters": {"unit": "F"}}'
    typed = call.replace("{", '{\n  "type": "function",\n  ', 1)
    for text in (f"{call}; {typed}", f" {typed};{call}\n"):
        assert auto(text)
        assert grammar("none", calls, required=True)(text)
        assert not auto(text.replace("F", "K", 1))
        for _ in range(5):
            assert read(form, text, rng)["calls"] == [["plot", '{"unit": "F"}']] * 2
    for text in ('{"name": "plotter", "age": 3}', f"Write {call}", '{"na'):
        assert auto(text)
        assert read(form, text, rng) == {"reasoning": "", "content": text, "calls": []}


# Two calls in each family's own words.
EXAMPLES = {
    "mistral": '[TOOL_CALLS]plot[CALL_ID]a1B2c3D4e[ARGS]{"unit": "F"}[TOOL_CALLS]plot.all[ARGS]{}',
    "mistral_json": (
        '[TOOL_CALLS] [{"name": "plot", "arguments": {"unit": "F"}, "id": "a1B2c3D4e"}, '
        '{"arguments": {}, "name": "plot.all", "id": "000000000"}]'
    ),
    "glm45": (
        "<tool_call>plot\n<arg_key>unit</arg_key>\n<arg_value>F</arg_value>\n</tool_call>\n"
        "<tool_call>plot.all\n</tool_call>"
    ),
    "glm47": (
        "<tool_call>plot<arg_key>unit</arg_key><arg_value>F</arg_value></tool_call>"
        "<tool_call>plot.all</tool_call>"
    ),
    "minimax_m2": (
        '<minimax:tool_call>\n<invoke name="plot">\n<parameter name="unit">F</parameter>\n'
        '</invoke>\n<invoke name="plot.all">\n</invoke>\n</minimax:tool_call>'
    ),
    "kimi_k2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.plot:9"
        '<|tool_call_argument_begin|>{"unit": "F"}<|tool_call_end|>'
        "<|tool_call_begin|>functions.plot.all:10<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>"
    ),
    "deepseek_v4": (
        '\n\n<@tool_calls>\n<@invoke name="plot">\n<@parameter name="unit" string="true">F'
        '</@parameter>\n</@invoke>\n<@invoke name="plot.all">\n</@invoke>\n</@tool_calls>'
    ).replace("@", "\uff5cDSML\uff5c"),
    "gemma4": (
        '<|tool_call>call:plot{unit:<|"|>F<|"|>}<tool_call|><|tool_call>call:plot.all{}<tool_call|>'
    ),
}


@pytest.mark.parametrize("grammar", ["special tokens"], indirect=True)
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_familys_own_calls_are_allowed_and_read(grammar, name):
    text, rng = f"See.{EXAMPLES[name]}", random.Random(0)
    allows = grammar("none", TOOL_FORMATS[name])
    assert allows(text)
    assert not any(allows(text.replace("F", unit)) for unit in ("K", ""))
    calls = [["plot", '{"unit": "F"}'], ["plot.all", "{}"]]
    for _ in range(10):
        found = read(OutputFormat("none", name), text, rng)
        assert found == {"reasoning": "", "content": "See.", "calls": calls}


def test_a_templates_format_is_recognised():
    xml = "<tool_call>\n<function={{ name }}>\n<parameter={{ key }}>"
    llama = '<|start_header_id|>Respond as {"name": function name, "parameters": dictionary}'
    found = [format_in(template).name for template in (xml, llama, "<tool_call>")]
    assert found == ["qwen3_coder", "llama3_json", "hermes"]
    assert [format_in(example).name for example in EXAMPLES.values()] == list(EXAMPLES)


@pytest.mark.parametrize(
    ("parser", "template", "tokens", "name"),
    [
        ("mistral", EXAMPLES["mistral"], [], "mistral"),
        ("mistral", EXAMPLES["mistral_json"], ["[ARGS]"], "mistral_json"),
        ("mistral", "", ["[TOOL_CALLS]", "[ARGS]"], "mistral"),
        ("mistral", "", ["[TOOL_CALLS]"], "mistral_json"),
        ("qwen3_xml", "", [], "qwen3_coder"),
        ("glm45", EXAMPLES["mistral"], [], "glm45"),
    ],
    ids=["new template", "old template", "new vocabulary", "old vocabulary", "alias", "imposed"],
)
def test_a_parsers_name_leads_to_its_format(parser, template, tokens, name):
    assert format_named(parser, template, tokens).name == name
