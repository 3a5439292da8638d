"""The parsers of what comes from a socket: no crash, no hang, no large allocation."""

import contextlib
import json
import time
import tracemalloc

import msgpack
import msgspec
import pytest
import xxhash
from hypothesis import example, given
from hypothesis import strategies as st

from baton.router.affinity import Prefixes, prompt_text
from baton.shared.dialects.chat import ChatBody
from baton.shared.dialects.registry import DIALECTS
from baton.shared.kv import wire
from baton.shared.protocol import handoff, routed
from baton.shared.protocol.body import parse_body
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.long_calls import decode_in_steps
from baton.shared.protocol.pacing import at_once
from baton.shared.protocol.sampling import Sampling
from baton.shared.protocol.task import Grammar, Prompt, Task, TextOptions
from tests.support.dialects import CONVERSATION
from tests.support.fuzzing import fuzzing

fuzz = fuzzing(300)

MESSAGES = [
    wire.Hello("a" * 32, wire.Fingerprint("w", "float32", "f"), b"\xff\x00"),
    wire.Welcome(1.0, "avx2"),
    wire.Await("a", 0, 1.0),
    wire.Progress(1, 0),
    wire.PullState("a", 0, 1),
    wire.Pull("a", 0, 1),
    wire.Refusal("no"),
]
HEADERS = [msgpack.unpackb(wire.encode(message)[1]) for message in MESSAGES]
TASK = Task(
    [Prompt([1, 2], "Hi")],
    Sampling(4, logit_bias={1: 1.0}, end_tokens=frozenset({2})),
    text=TextOptions(stop=("a",)),
    grammar=Grammar("start: /a/", "tools"),
    reply_options={"include_usage": True},
)
ASSIGNMENT = routed.Assignment(TASK, [handoff.Ticket("h", 1, "0" * 32)], [[2]])
TICKET = {"do_remote_prefill": True, "remote_host": "h", "remote_port": 1, "lease": "0" * 32}
BODY = {
    "prompt": [[1, 2]],
    "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
    "stop": ["a"],
    "logit_bias": {"1": 1},
    "stream_options": {"include_usage": True},
    "kv_transfer_params": TICKET,
}
FIELDS = sorted({*ChatBody.__struct_fields__, "tools", "response_format"})


def values(*more_leaves):
    leaves = st.one_of(st.none(), st.booleans(), st.floats(), st.text(max_size=8), *more_leaves)
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=4), inner),
        max_leaves=6,
    )


@st.composite
def altered(draw, value, anything):
    """`value` with one part, at any depth, replaced."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 5)) == 0:
        return draw(anything)
    key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = draw(altered(value[key], anything))
    return copy


@st.composite
def spliced(draw, documents):
    data = draw(documents)
    at = draw(st.integers(0, len(data)))
    return data[:at] + draw(st.binary(max_size=6)) + data[at + draw(st.integers(0, 6)) :]


@contextlib.contextmanager
def harmless(allowed, size):
    tracemalloc.start()
    began = time.thread_time()
    try:
        with contextlib.suppress(allowed):
            yield
        assert tracemalloc.get_traced_memory()[1] < (1 << 20) + 100 * size
        assert time.thread_time() - began < 5
    finally:
        tracemalloc.stop()


packable = values(st.integers(-(2**63), 2**64 - 1), st.binary(max_size=8))
headers = st.sampled_from(HEADERS).flatmap(lambda h: altered(h, packable)).map(msgpack.packb)


@fuzz
@given(headers | spliced(headers))
@example(b"\xdd\x7f\xff\xff\xff")  # an array of two billion
@example(b"\xdc\x0f\x00" * 1300)  # nested arrays, each nearly as long as a header may be
@example(b"\x91" * 4000)
@example(b"\x81\x90\x00")  # a list as a key
@example(b"\xd7\xff" + b"\xff" * 8)  # a timestamp out of range
def test_the_kv_wire(header):
    with harmless(wire.WireError, len(header)):
        message, _ = wire.decode([xxhash.xxh3_128_digest(header), header, b""])
        wire.encode(message)


writable = values(st.integers(), st.just(10**400), st.just("\ud800"))
bodies = altered(BODY, writable) | st.builds(
    lambda k, v: BODY | {k: v}, st.sampled_from(FIELDS), writable
)
bodies |= st.one_of(*(altered(body, writable) for body in CONVERSATION.values()))
documents = bodies.map(lambda body: json.dumps(body).encode())


@fuzz
@given(documents | spliced(documents))
@example(b'{"a":' * 100_000)
@example(b'{"n": 1' + b"0" * 100_000 + b"}")
@example(json.dumps(BODY).encode("utf-16"))
def test_a_request(data):
    with harmless(ApiError, len(data)):
        Prefixes(prompt_text(data, "prompt"))  # as the router does, before a worker has checked it
        body = parse_body(data)
        msgspec.json.encode(body)
        for parse in (handoff.parse_handoff, *(dialect.parse for dialect in DIALECTS.values())):
            with contextlib.suppress(ApiError):
                parse(body)


assignments = altered(msgspec.to_builtins(ASSIGNMENT), packable).map(msgpack.packb)


@fuzz
@given(assignments | spliced(assignments))
@example(b"\x81\xa4sent\xdd\x7f\xff\xff\xff")  # an array of two billion
@example(b"\x81\xa4sent\xdd\x00\x10\x00\x00")
@example(b"\x81\xa4task\x81\xadreply_options\x81\xa1a" + b"\xdc\x0f\x00" * 1300)
@example(b"\x81\xa4task\x81\xadreply_options\x81\xa1a" + b"\x91" * 100_000)
def test_a_call_from_the_router(data):
    with harmless(ApiError, len(data)):
        msgspec.msgpack.encode(routed.decode(data, routed.Assignment))


LONG = msgspec.structs.replace(TASK, prompts=[Prompt([300] * 1000, "Hi")] * 40)


@pytest.mark.parametrize(
    "message",
    [LONG, routed.Prepared(LONG, [1] * 40), routed.Assignment(LONG, ASSIGNMENT.tickets, [[2], []])],
    ids=lambda message: type(message).__name__,
)
def test_a_long_call_is_decoded_a_prompt_at_a_time(message):
    data, kind = msgspec.msgpack.encode(message), type(message)
    assert at_once(decode_in_steps(data, kind)) == message
    assert len(list(decode_in_steps(data, kind))) > 40
    with pytest.raises(ApiError, match="not what a Baton router sends"):
        at_once(decode_in_steps(data.replace(b"\xcd\x01\x2c", b"\xd1\xff\x2c", 1), kind))
