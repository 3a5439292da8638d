"""Grammars and the parser of answers, without a model."""

import asyncio
import json
import shutil

import pytest
import tokenizers

from baton.shared.models.hub import locate
from baton.shared.protocol.constraints import ToolUse
from baton.shared.protocol.task import OutputFormat
from baton.shared.text.grammar_compiler import GrammarCompiler
from baton.shared.text.parser import OutputParser
from baton.shared.text.tokenizer import Tokenizer
from baton.shared.text.tool_formats import TOOL_FORMATS, deepseek_tag
from tests.support.models import SMOL

END = 2
MARKERS = [
    "<think>",
    "</think>",
    *("[THINK]", "[/THINK]", "<|channel>", "<channel|>"),
    "<|tool_call|>",
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "\uff5cDSML\uff5c",
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *("<minimax:tool_call>", "</minimax:tool_call>"),
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>'),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"),
]
MARKERS += [
    deepseek_tag(f"tool {end}")
    for end in ("calls begin", "calls end", "call begin", "call end", "sep")
]

# Each grammar takes a process to compile, so the quick set has only examples of these formats.
_SLOW = {"mistral", "mistral_json", "glm45", "glm47", "minimax_m2", "kimi_k2", "gemma4"}
_SLOW |= {"deepseek_v4", "openai"}
# Harmony has no tags around its reasoning or its calls, so few of the others' tests fit it.
TAGGED_FORMATS = {name: calls for name, calls in TOOL_FORMATS.items() if name != "openai"}


def _each_of(formats):
    marked = [
        pytest.param(calls, id=name, marks=[pytest.mark.slow] * (name in _SLOW))
        for name, calls in formats.items()
    ]
    return pytest.mark.parametrize("calls", marked)


every_grammar, every_tagged_grammar = _each_of(TOOL_FORMATS), _each_of(TAGGED_FORMATS)


class Grammars:
    def __init__(self, folder, special=True):
        """A model's own markers are `special` tokens, but those that it is taught are not."""
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(locate(SMOL, weights=False) / name, folder / name)
        inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        inner.add_special_tokens(MARKERS if special else [])
        inner.save(str(folder / "tokenizer.json"))
        self.tokenizer = Tokenizer(folder)
        self.compiler = GrammarCompiler(self.tokenizer, self.tokenizer.size, [END])

    def of(
        self, calls=None, functions=(), constraint=None, reasoning="none", tags="think", **tool_use
    ):
        form = OutputFormat(reasoning, calls and calls.name, bool(constraint), tags)
        tools = ToolUse(tuple(functions), **tool_use) if functions else None

        async def start():
            field = constraint.field if constraint else "tools"
            built = await self.compiler.build(field, form, constraint, tools)
            return built.functions, await self.compiler.matcher(built)

        return Language(self.tokenizer, form, *asyncio.run(start()))


class Language:
    """The texts that one grammar allows."""

    def __init__(self, tokenizer, form, functions, start):
        self.functions = functions
        self.tokenizer, self.form, self.start = tokenizer, form, start

    def __contains__(self, text):
        matcher = self.start.copy()
        for token in [*self.tokenizer.encode(text, False), END]:
            matcher.push(token)
        return matcher.failure is None

    def masks_allow(self, text):
        """The same question, put as the sampler puts it, which is slower."""
        tokens = [*self.tokenizer.encode(text, False), END]
        masks = self.start.copy().masks(tokens[:-1])
        return len(masks) == len(tokens) and allowed(masks[-1], END)

    def calls_in(self, text, rng):
        found = read(self.form, text, rng, self.functions)["calls"]
        return [(name, json.loads(arguments)) for name, arguments in found]


def allowed(mask, token):
    return bool(mask[token // 8] >> token % 8 & 1)


def read(form, text, rng, functions):
    """Parses a text that arrives in random pieces."""
    reader = OutputParser(form, functions)
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([0, 9, 999])))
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
