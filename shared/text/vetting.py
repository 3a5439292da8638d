"""Writes a client's grammar and compiles it on trial, in a process of its own.

A long chain of references overflows llguidance's stack, and some regexes take it minutes. In a
worker's process either would end or stall every other request, and neither could be stopped.

Usage: python -m baton.shared.text.vetting <job >verdict
"""

import asyncio
import contextlib
import resource
import sys
import threading
from collections.abc import Iterable

import msgspec
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from baton.shared.protocol.constraints import Constraint, ToolUse
from baton.shared.protocol.task import Grammar, OutputFormat
from baton.shared.text.grammar_builder import sources
from baton.shared.text.grammar_rules import LIMITS

MAX_SOURCE_BYTES = 4 << 20
_WAIT_SECONDS = 60  # on a busy machine
_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 2 << 20  # less than a worker's threads have


class Wanted(msgspec.Struct, frozen=True):
    """What decides a grammar, besides the model."""

    form: OutputFormat
    constraint: Constraint | None
    tools: ToolUse | None


class _Job(msgspec.Struct, frozen=True):
    vocabulary: int
    special: dict[str, int]
    subject: msgspec.Raw


def cpu_seconds(subject_bytes: int) -> int:
    """Returns the time that compiling may take. It grows with the request, because hundreds of
    ordinary tools take seconds."""
    return min(2 + (subject_bytes >> 16), 8)


async def vetted(subject: bytes, vocabulary: int, special: dict[str, int]) -> Grammar:
    """A grammar that compiles within the limits, or else a `ValueError`. `subject`
    is the JSON of a `Wanted`, or of a source. Cancelling this ends the process."""
    job = msgspec.json.encode(_Job(vocabulary, special, msgspec.Raw(subject)))
    pipe, nowhere = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe, stderr=nowhere
    )
    try:
        reply, _ = await asyncio.wait_for(process.communicate(job), _WAIT_SECONDS)
    except TimeoutError:
        reply = b""
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()
    if process.returncode or not reply:
        limits = f"{cpu_seconds(len(subject))} s and {_MEMORY_BYTES >> 30} GiB"
        raise ValueError(f"it is too large or too deep to compile within {limits}")
    verdict = msgspec.json.decode(reply, type=Grammar | str)
    if not isinstance(verdict, Grammar):
        raise ValueError(verdict)
    return verdict


def compiled(source: str, tokenizer: LLTokenizer) -> LLMatcher:
    """A matcher at the grammar's start, or else a `ValueError`."""
    matcher = LLMatcher(tokenizer, LLMatcher.grammar_from_lark(source), log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # Only this reveals a grammar that nothing matches.
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


class _Bytes:
    """A stand-in with as many ids as the model's tokenizer, which is far quicker to load."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self, vocabulary: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b""] * max(1, vocabulary - 256)

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _first_that_compiles(
    candidates: Iterable[Grammar | ValueError], tokenizer: LLTokenizer
) -> Grammar:
    """Returns the first candidate that compiles, or else raises the last one's `ValueError`."""
    fault, tried = ValueError(), set()
    for grammar in candidates:
        if isinstance(grammar, ValueError):
            fault = grammar
        elif len(grammar.source) > MAX_SOURCE_BYTES:
            fault = ValueError(f"its grammar is larger than {MAX_SOURCE_BYTES >> 20} MiB")
        elif grammar.source not in tried:
            tried.add(grammar.source)
            try:
                compiled(grammar.source, tokenizer)
            except ValueError as error:
                fault = error
            else:
                return grammar
    raise fault


def _judge(job: _Job) -> None:
    subject = msgspec.json.decode(job.subject, type=Wanted | str)
    candidates: Iterable[Grammar | ValueError] = (
        [Grammar(subject, "")]
        if isinstance(subject, str)
        else sources(subject.form, subject.constraint, subject.tools, job.special)
    )
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(job.vocabulary)), slices=[])
    try:
        verdict: Grammar | str = _first_that_compiles(candidates, tokenizer)
    except ValueError as error:
        verdict = str(error)[:2000]
    sys.stdout.buffer.write(msgspec.json.encode(verdict))


def _main() -> None:
    job = msgspec.json.decode(sys.stdin.buffer.read(), type=_Job)
    for kind, limit in (
        (resource.RLIMIT_CPU, cpu_seconds(len(job.subject))),
        (resource.RLIMIT_AS, _MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_judge, args=[job]).start()


if __name__ == "__main__":
    _main()
