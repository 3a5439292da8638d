"""Compiles a client's grammar on trial, in a process of its own.

A long chain of references overflows llguidance's stack, and some regexes take it minutes. In a
worker's process either would end or stall every other request.

Usage: python -m baton.shared.text.vetting VOCABULARY_SIZE <grammar
"""

import contextlib
import resource
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

CPU_SECONDS = 2
_WAIT_SECONDS = 30  # on a busy machine
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # less than a worker's threads have


def is_safe(grammar: str, vocabulary: int) -> bool:
    """Whether compiling the grammar ends within the limits, be it with an error."""
    try:
        command = [sys.executable, "-P", "-m", __name__, str(vocabulary)]
        done = subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=_WAIT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


class _Bytes:
    """A stand-in with as many ids as the model's tokenizer, which is far quicker to load."""

    eos_token_id, bos_token_id = 256, None

    def __init__(self, vocabulary: int) -> None:
        self.tokens = [bytes([byte]) for byte in range(256)] + [b""] * max(1, vocabulary - 256)

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _compile(grammar: str, vocabulary: int) -> None:
    for kind, limit in (
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_AS, _MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(kind, (limit, limit))
    tokenizer = LLTokenizer(TokenizerWrapper(_Bytes(vocabulary)), slices=[])
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: LLMatcher(tokenizer, grammar).compute_bitmask()).start()


if __name__ == "__main__":
    _compile(sys.stdin.buffer.read().decode(), int(sys.argv[1]))
