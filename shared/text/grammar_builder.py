"""Writes the grammar of an answer: its reasoning, then its content or its tool calls."""

import json
from collections.abc import Iterator, Mapping

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from baton.shared.protocol.constraints import Constraint, ToolUse
from baton.shared.protocol.task import Grammar, OutputFormat
from baton.shared.text.grammar_calls import CallWriter
from baton.shared.text.grammar_harmony import harmony_answer
from baton.shared.text.grammar_json import JsonWriter, Style, builtin_json
from baton.shared.text.grammar_rules import Rules, spelled
from baton.shared.text.grammar_schema import MAX_DEPTH, SchemaReader, UnenforceableError
from baton.shared.text.harmony import is_harmony
from baton.shared.text.reasoning import ALL_TAGS, REASONING_FORMATS
from baton.shared.text.tool_formats import TOOL_FORMATS

_AFTER_REASONING = r"/[ \n]{1,4}/?"


def sources(
    form: OutputFormat,
    constraint: Constraint | None,
    tools: ToolUse | None,
    special: Mapping[str, int],
) -> Iterator[Grammar | UnenforceableError]:
    """Grammars for such an answer, of which the first that compiles is the one to use. Each checks
    less of the schemas that are not strict than the one before. They name no request's field."""
    attempts = [(True, MAX_DEPTH)]
    if constraint and not constraint.strict:
        attempts.append((False, MAX_DEPTH))
    if len(attempts) > 1 or (tools and not all(each.strict for each in tools.functions)):
        attempts += [(False, depth) for depth in (2, 1, 0)]
    for exact, depth in attempts:
        rules = Rules(special)
        try:
            content = _constrained(rules, constraint, exact, depth) if constraint else "TEXT?"
            calls = None
            if tools and form.tool_format:
                calls = CallWriter(rules, TOOL_FORMATS[form.tool_format], tools, depth)
            answer = harmony_answer if is_harmony(form) else _answer
            source = rules.source(answer(rules, form, content, calls))
            yield Grammar(source, "", calls.signatures if calls else {})
        except UnenforceableError as error:
            yield error


def _constrained(rules: Rules, constraint: Constraint, exact: bool, depth: int) -> str:
    if (schema := constraint.schema) is not None:
        if exact or constraint.strict:
            return rules.define(builtin_json(schema))
        node = SchemaReader(schema, strict=False, depth=depth).node(schema)
        return JsonWriter(rules, Style(strict=False, leading=True)).value(node)
    if constraint.regex is not None:
        return f"/{regex_to_lark(constraint.regex)}/" if constraint.regex else '""'
    if constraint.grammar is not None:
        return rules.define(f"%lark {{\n{_as_lark(constraint.grammar)}\n}}")
    return rules.terminal(" | ".join(map(json.dumps, constraint.choices)))


def _as_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # llguidance raises nothing narrower.
        raise UnenforceableError(f"it is no grammar in EBNF or Lark: {error}") from None


def _answer(rules: Rules, form: OutputFormat, content: str, writer: CallWriter | None) -> str:
    answer, cut_short = content, []
    if writer:
        triggers, calls = writer.form.triggers, writer.calls()
        at_once = f"{rules.either(map(rules.literal, triggers))} {calls}"
        after_text = f"{rules.either(map(rules.through, triggers))} {calls}"
        cut_short = [after_text]  # A call may begin within the reasoning, and so end it.
        if writer.tools.required:
            answer = at_once
        elif form.constrained:
            answer = rules.either([content, at_once])
        else:
            answer = f"{_tags_in_prose(rules)} {rules.either([content, after_text])}"
        if writer.form.untagged:
            if form.constrained and not writer.tools.required:
                raise UnenforceableError("this model's tool calls cannot be told from such content")
            answer = rules.either([answer, writer.untagged_calls()])
    if form.reasoning == "none":
        return answer
    tags = REASONING_FORMATS[form.reasoning_format]
    closed = f"{rules.through(tags.closing)} {_AFTER_REASONING} {answer}"
    thought = rules.either([closed, *cut_short])
    if form.reasoning == "begun":
        return thought
    return f"{rules.either(map(rules.literal, tags.openings))} {thought} | {answer}"


def _tags_in_prose(rules: Rules) -> str:
    """Without a reasoning parser, the reasoning's tags are ordinary parts of the prose."""
    tags = dict.fromkeys(piece for piece in rules.pieces(ALL_TAGS) if isinstance(piece, int))
    return f"(TEXT? {rules.either(spelled([tag]) for tag in tags)})*" if tags else ""
