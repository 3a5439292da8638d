"""Each format of tool calls: what is written is allowed by the grammar, and is read back."""

import asyncio
import json
import random
import shutil

import pytest
import tokenizers

from baton.shared.models.hub import locate
from baton.shared.protocol.constraints import Constraint, ToolUse
from baton.shared.protocol.messages import (
    Conversation,
    Function,
    FunctionCall,
    Message,
    Tool,
    ToolCall,
)
from baton.shared.protocol.task import OutputFormat
from baton.shared.text.chat import ChatTemplate
from baton.shared.text.grammar_compiler import GrammarCompiler
from baton.shared.text.parser import OutputParser
from baton.shared.text.tokenizer import Tokenizer
from baton.shared.text.tool_formats import TOOL_FORMATS, deepseek_tag
from tests.support.models import SMOL

END = 2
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
MARKERS = [
    "<think>",
    "</think>",
    "<|tool_call|>",
    "<tool_call>",
    "</tool_call>",
    "\uff5cDSML\uff5c",
]
MARKERS += [
    deepseek_tag(f"tool {end}")
    for end in ("calls begin", "calls end", "call begin", "call end", "sep")
]

every_format = pytest.mark.parametrize("calls", TOOL_FORMATS.values(), ids=list(TOOL_FORMATS))


@pytest.fixture(scope="module", params=["spelled out", "special tokens"])
def grammar(request, tmp_path_factory):
    """A model's own markers are special tokens, but those that it is taught are not."""
    folder = tmp_path_factory.mktemp("tokenizer")
    path = shutil.copyfile(
        locate(SMOL, weights=False) / "tokenizer.json", folder / "tokenizer.json"
    )
    inner = tokenizers.Tokenizer.from_file(str(path))
    inner.add_special_tokens(MARKERS if request.param == "special tokens" else [])
    inner.save(str(path))
    tokenizer = Tokenizer(folder)
    compiler = GrammarCompiler(folder, tokenizer, tokenizer.size, [END])

    def grammar(reasoning, calls, constraint=None, **tool_use):
        """Returns a function that says whether such a grammar allows a text."""
        form = OutputFormat(reasoning, calls.name, bool(constraint))
        built = asyncio.run(
            compiler.build("tools", form, constraint, ToolUse(FUNCTIONS, **tool_use))
        )
        start = asyncio.run(compiler.matcher(built))

        def allows(text):
            matcher = start.copy()
            for token in [*tokenizer.encode(text), END]:
                matcher.push(token)
            return matcher.failure is None

        return allows

    yield grammar
    compiler.close()


def read(form, text, rng):
    reader, cuts = (
        OutputParser(form),
        sorted(rng.choices(range(len(text) + 1), k=rng.choice([0, 9, 999]))),
    )
    spans = list(zip([0, *cuts], [*cuts, None], strict=True))
    parts = [part for start, end in spans for part in reader.push(text[start:end], end is None)]
    found = {"reasoning": "", "content": "", "calls": []}
    for kind, piece in parts:
        if kind == "name":
            found["calls"].append([piece, ""])
        elif kind == "arguments":
            found["calls"][-1][1] += piece
        else:
            found[kind] += piece
    return found


@every_format
@pytest.mark.parametrize(("reasoning", "opening"), [("begun", ""), ("possible", "<think>")])
def test_an_answer_is_read_alike_however_it_is_cut(calls, reasoning, opening):
    form, rng = OutputFormat(reasoning, calls.name), random.Random(0)
    text = f"{opening}Is 1 < 2?</think>\n\nLet me <b>see</b>.{calls.gap}{calls.write(CALLS)}"
    written = [[call.name, json.dumps(call.arguments, ensure_ascii=False)] for call in CALLS]
    for _ in range(20):
        expected = {"reasoning": "Is 1 < 2?", "content": "Let me <b>see</b>.", "calls": written}
        assert read(form, text, rng) == expected


@every_format
def test_an_answer_that_ends_early_loses_no_prose_and_shows_no_whole_call(calls):
    form, rng = OutputFormat("possible", calls.name), random.Random(0)
    for text in ("<thi", "a \n", f"a {calls.triggers[0][:-1]}"):
        assert read(form, text, rng)["content"] == text
    text = calls.write(CALLS[:1])
    for end in range(text.index('"x"')):
        for _, arguments in read(form, text[:end], rng)["calls"]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


@every_format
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


TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}CALLS{% endfor %}"
EACH_CALL = "{% for c in m.tool_calls or [] %}{{ '!' + c.function.arguments FILTER }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        (EACH_CALL.replace("FILTER", "| tojson"), '!{"a": 1}'),
        (EACH_CALL.replace("FILTER", ""), '!{"a":1}'),
        ("", '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'),
    ],
    ids=["wants an object", "wants text", "shows no calls"],
)
def test_any_template_shows_the_tools_and_the_earlier_calls(template, ending, tmp_path):
    talk = [
        Message("user", "?"),
        Message("assistant", tool_calls=[ToolCall(FunctionCall("f", '{"a":1}'))]),
    ]
    tools = [Tool(Function("f", "Does it."))]
    chat = ChatTemplate(tmp_path, TURNS.replace("CALLS", template))
    text = chat.render(Conversation(messages=talk, tools=tools, add_generation_prompt=False))
    assert text.startswith("[system]## Tools")
    assert '{"name": "f", "description": "Does it."}' in text
    assert text.endswith(f"[user]?[assistant]{ending}")
