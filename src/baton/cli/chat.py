"""`baton chat`: a streaming terminal client, with the flags of `vllm chat`."""

import argparse
import asyncio
import contextlib
import io
import os
import re
import select
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from baton import client
from baton.flags import parsing
from baton.shared.errors import SetupError
from baton.shared.http.server import API_KEY_VARIABLE

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # An answer must not steer the terminal.
_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"
_HELP = "/reset forgets the conversation, Ctrl-C stops an answer, and Ctrl-D or /exit leaves."
_PASTE_SECONDS = 0.03  # Nobody types a line this soon after the last.


def define(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000/v1", help="(default: %(default)s)")
    add("--model-name", "--model", help="(default: the first that the server lists)")
    add("--api-key", help=f"(default: $OPENAI_API_KEY or ${API_KEY_VARIABLE})")
    add("--system-prompt")
    add("--quick", "-q", metavar="MESSAGE", help="send one message, print the answer and exit")
    add("--temperature", type=parsing.bounded(float, 0), help="(default: the server's)")
    add("--max-tokens", type=parsing.count, help="in each answer")
    parser.set_defaults(run=run)


@dataclass
class _Conversation:
    base: str
    key: str | None
    settings: dict[str, Any]
    turns: list[dict[str, str]] = field(default_factory=list)

    async def connect(self) -> str:
        async with client.new_session(self.key) as session:
            listed = (await client.first_model(session, self.base))["id"]
        return str(self.settings.setdefault("model", listed))

    async def ask(self, question: str) -> None:
        """Asks a question. It joins the conversation only if at least part of an answer arrives."""
        asked, answer = [*self.turns, {"role": "user", "content": question}], ""
        url, body = f"{self.base}/v1/chat/completions", self.settings | {"messages": asked}
        try:
            async with client.new_session(self.key) as session:
                async for chunk in client.stream(session, url, body):
                    for choice in chunk["choices"]:
                        answer += _show(choice["delta"])
        finally:
            if answer:
                self.turns = [*asked, {"role": "assistant", "content": answer}]
                print()


def _show(delta: dict[str, str | None]) -> str:
    """Prints a piece of an answer, and returns its content. Reasoning goes to standard error, so
    that a pipe gets the answer alone."""
    reasoning = _CONTROLS.sub("", delta.get("reasoning") or delta.get("reasoning_content") or "")
    if reasoning:
        shown = _DIM + reasoning + _PLAIN if sys.stderr.isatty() else reasoning
        print(shown, end="", file=sys.stderr, flush=True)
    content = delta.get("content") or ""
    print(_CONTROLS.sub("", content), end="", flush=True)
    return content


def _questions(model: str) -> Iterator[str]:
    if interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (It gives `input` editing and a history.)
        print(f"Chatting with {_CONTROLS.sub('', model)}. {_HELP}")
    with contextlib.suppress(EOFError):
        while True:
            lines = [input("> " if interactive else "")]
            with contextlib.suppress(EOFError):
                while interactive and select.select([sys.stdin], [], [], _PASTE_SECONDS)[0]:
                    lines.append(input())
            if (question := "\n".join(lines).strip()) in ("/exit", "/quit"):
                return
            if question == "/help":
                print(_HELP, file=sys.stderr)
            elif question:
                yield question


def run(given: argparse.Namespace) -> None:
    for stream in (sys.stdin, sys.stdout):  # Not every terminal has every character.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    base = given.url.rstrip("/").removesuffix("/v1")
    key = given.api_key or os.environ.get("OPENAI_API_KEY") or os.environ.get(API_KEY_VARIABLE)
    wanted = {
        "model": given.model_name,
        "temperature": given.temperature,
        "max_tokens": given.max_tokens,
    }
    opening = [{"role": "system", "content": given.system_prompt}] if given.system_prompt else []
    talk = _Conversation(base, key, {k: v for k, v in wanted.items() if v is not None}, opening)
    model = asyncio.run(talk.connect())
    interactive = given.quick is None and sys.stdin.isatty()
    for question in _questions(model) if given.quick is None else [given.quick]:
        if question == "/reset":
            talk.turns = opening
            continue
        try:
            asyncio.run(talk.ask(question))
        except KeyboardInterrupt:
            if not interactive:
                raise
        except client.FAILURES as error:
            reason = _CONTROLS.sub("", str(error) or type(error).__name__)
            if not interactive:
                raise SetupError(reason) from None
            print(f"error: {reason}", file=sys.stderr)
