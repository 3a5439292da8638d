"""Bodies of any size are parsed in short steps, and refused as soon as they pass a limit."""

import asyncio
import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from baton.shared.protocol import large_json
from baton.shared.protocol.body import MAX_VALUES, parse_body, parse_body_in_steps
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.limits import MAX_LIST_LENGTH
from baton.shared.protocol.pacing import at_once, paced, pause
from tests.test_fuzz import spliced, values

PADDING = b" " * 200_000  # With it, any body is parsed as a large one.

documents = st.builds(
    lambda value, indent: json.dumps(value, indent=indent).encode(),
    values(st.integers(), st.lists(st.integers(-50, 50_000))),
    st.sampled_from([None, 0, 2]),
)


def outcome(parse, text):
    try:
        return repr(parse(text))
    except ValueError:
        return "refused"


@settings(max_examples=200, derandomize=True, database=None, deadline=None)
@given(documents | spliced(documents))
@example(b"[1,2,]")
@example(b"[1,,2]")
@example(b"[1, 02, 3]")
@example(b"[1 2, 3]")
@example(b"[1, -, 3]")
@example(b"[1, 2e3, -4.5, -Infinity, 6]")
@example(b'{"a": 1,}')
@example(b'{"a": 1, "a": []} x')
@example(json.dumps(list(range(20_000))).encode())
def test_a_parse_in_steps_agrees_with_the_standard_library(data):
    def in_steps(text):
        return at_once(large_json.parse(text, lambda *counts: None))

    text = data.decode(errors="replace")
    assert outcome(in_steps, text) == outcome(json.loads, text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_large_batch_of_ids_takes_many_steps(encoding):
    body = {"prompt": [list(range(start, start + 30_000)) for start in range(4)], "stop": "é"}
    data = json.dumps(body, ensure_ascii=False).encode(encoding)
    assert parse_body(data) == body
    assert sum(1 for _ in parse_body_in_steps(data)) > len(json.dumps(body)) / 33_000


def test_a_body_of_too_many_values_is_refused_before_the_rest_is_read():
    steps, taken = parse_body_in_steps(b'{"user": [' + b'"",' * 2_000_000), 0
    with pytest.raises(ApiError, match="user brings the body to more than 200,000 values"):
        for _ in steps:
            taken += 1
    assert taken <= MAX_VALUES + 1


@pytest.mark.parametrize("padding", [b"", PADDING], ids=["small", "large"])
@pytest.mark.parametrize(
    ("data", "words"),
    [
        (json.dumps(dict.fromkeys(range(1025), 1)).encode(), "1,025 fields"),
        (b'{"user": ' + b"[" * 65 + b"]" * 65 + b"}", "user is nested more than 64"),
        (b'{"user": ["\\ud800"]}', "user holds a lone surrogate"),
        (b'{"user": [1, 2, NaN, 3]}', "user must hold finite"),
        (b'{"user": "\xed\xa0\x80"}', "not valid JSON"),
    ],
    ids=["fields", "depth", "surrogate", "nan", "bytes"],
)
def test_small_and_large_bodies_are_refused_alike(data, words, padding):
    with pytest.raises(ApiError, match=words):
        parse_body(data + padding)


@pytest.mark.parametrize("padding", [b"", PADDING], ids=["small", "large"])
def test_a_body_at_the_limits_is_accepted(padding):
    deep = json.loads("[" * 64 + '"a"' + "]" * 64)
    body = dict.fromkeys(map(str, range(1023)), 1) | {"user": deep}
    assert parse_body(json.dumps(body).encode() + padding) == body


def test_token_ids_are_limited_in_one_list_and_in_all():
    with pytest.raises(ApiError, match="prompt holds a list of more than 1,048,576"):
        parse_body(b'{"prompt": [' + b"1," * MAX_LIST_LENGTH + b"1]}")
    with pytest.raises(ApiError, match="prompt holds more than 2,500,000 token ids"):
        parse_body(b'{"prompt": [' + (b"[" + b"1," * 1_000_000 + b"1],") * 4)


async def test_paced_work_stops_when_it_is_cancelled():
    ended = []

    def endless():
        try:
            while True:
                yield
        finally:
            ended.append(True)

    working = asyncio.create_task(paced(endless()))
    await asyncio.sleep(0)  # This returns only if the work pauses.
    working.cancel()
    await asyncio.wait([working])
    assert ended == [True]


async def test_those_who_pause_go_on_in_different_turns_of_the_loop():
    turn, resumed = 0, []

    async def work():
        for _ in range(3):
            await pause()
            resumed.append(turn)

    all_work = asyncio.gather(*(work() for _ in range(10)))
    while not all_work.done():
        turn += 1
        await asyncio.sleep(0)
    assert len(set(resumed)) == len(resumed) == 30
