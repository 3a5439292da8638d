"""Spells an answer in Harmony. Its reasoning is free, and a constraint holds for the final channel.
It has one call at most, because the token after a call's arguments ends the answer."""

import json

from baton.shared.protocol.task import OutputFormat
from baton.shared.text.grammar_calls import CallWriter
from baton.shared.text.grammar_rules import Rules
from baton.shared.text.harmony import (
    ANALYSIS,
    ASSISTANT,
    COMMENTARY,
    CONSTRAIN,
    END,
    FINAL,
    MESSAGE,
    TO_FUNCTION,
)

_CONTENT_TYPES = " json", " code", f" {CONSTRAIN}json", f"{CONSTRAIN}json"


def harmony_answer(
    rules: Rules, form: OutputFormat, content: str, writer: CallWriter | None
) -> str:
    def one_of(*texts: str) -> str:
        return rules.either(map(rules.literal, texts))

    required = writer is not None and writer.tools.required
    is_free = not (required or form.constrained)
    assistant = rules.literal(ASSISTANT)
    opening = f"{one_of(*_CONTENT_TYPES)}? {rules.literal(MESSAGE)}"
    ending = f"{rules.through(END)} {assistant}"

    last = []  # the messages that may end the answer
    if not required:
        last.append(f"{one_of(FINAL, *[COMMENTARY] * is_free)} {opening} {content}")
    if writer:
        channel = one_of(COMMENTARY, ANALYSIS)  # before the recipient, or after it
        named = rules.either(
            f"{json.dumps(name)} {channel}? {opening} SPACE? {arguments}"
            for name, arguments in writer.arguments_of.items()
        )
        last.append(f"{channel}? {json.dumps(TO_FUNCTION)} {named} SPACE?")
    if is_free:
        earlier = f"({one_of(ANALYSIS, COMMENTARY, FINAL)} {opening} {ending})*"
    else:  # A model that is kept from its answer must not reason again and again.
        earlier = f"({rules.literal(ANALYSIS)} {opening} {ending})?"
    messages = rules.define(f"{earlier} {rules.either(last)}")

    if form.reasoning == "possible":
        return f"({assistant})? {messages}"
    if form.reasoning == "begun":
        return f"{ending} {messages}"
    further = f"{ending if is_free else rules.literal(END + ASSISTANT)} {messages}"
    return further if required else f"{content} | {further}"
