"""A reply of any size is rendered in short steps, and says what its stream would say."""

import asyncio
import json
import weakref
from types import SimpleNamespace

import pytest

from baton.shared.dialects import chat, completions
from baton.shared.dialects.long_json import EncodedList, encode_in_steps
from baton.shared.http.admission import Admission
from baton.shared.http.server import HttpOptions
from baton.shared.protocol import cost
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.events import NewToken, Part, PromptComputed
from baton.shared.protocol.pacing import at_once
from baton.shared.protocol.sampling import Sampling, TokenLogprobs
from baton.shared.protocol.task import Prompt, Task
from baton.shared.worker.responder import Responder
from baton.shared.worker.roles import Roles

COMPUTED = PromptComputed(0, 0, [], None)


class Spelling:
    """Spells tokens, and counts how often it is asked to."""

    calls = 0

    def __call__(self, token):
        self.calls += 1
        return f"<{token}>".encode()

    def most_in_a_step(self, steps):
        most, before = 0, self.calls
        for _ in steps:
            most, before = max(most, self.calls - before), self.calls
        return max(most, self.calls - before)


def row(token, alternatives=20):
    return TokenLogprobs([(token + place, -0.1 * place) for place in range(1 + alternatives)], 1)


def answer(parts, choice=0, alternatives=20):
    for place, part in enumerate(parts):
        ending = "stop" if place == len(parts) - 1 else None
        yield NewToken(choice, place, row(place, alternatives), part.text, [part], ending)


def test_long_values_are_encoded_in_pieces():
    encoded = EncodedList()
    for start in range(0, 90_000, 30):
        encoded.extend(list(range(start, start + 30)))
    value = {"text": 'é"🦜\n' * 30_000, "rows": [{"ids": list(range(99_999))}, {}], "none": []}
    pieces = at_once(encode_in_steps(value | {"encoded": encoded, "empty": EncodedList()}))
    assert json.loads(b"".join(pieces)) == value | {"encoded": list(range(90_000)), "empty": []}
    assert max(map(len, pieces)) < 1 << 18


@pytest.mark.parametrize("alternatives", [0, 2, 20])
def test_a_whole_chat_has_its_parts_and_logprobs_in_order(alternatives):
    parts = [Part("reasoning", "r")] * 40 + [Part("content", "c")] * 40
    parts += [Part("name", "f"), Part("name", "g"), *[Part("arguments", "a")] * 70]
    task = Task([Prompt([1])], Sampling(500, logprobs=alternatives), id="x")
    events = [COMPUTED, *answer(parts, alternatives=alternatives)]
    (choice,) = chat.DIALECT.reply(task, Spelling()).whole(events)["choices"]
    message = choice["message"]
    assert (message["role"], message["content"]) == ("assistant", "c" * 40)
    assert (message["reasoning"], choice["finish_reason"]) == ("r" * 40, "tool_calls")
    called = [tuple(call["function"].values()) for call in message["tool_calls"]]
    assert called == [("f", ""), ("g", "a" * 70)]
    rows = choice["logprobs"]["content"]
    assert [each["token"] for each in rows] == [f"<{place}>" for place in range(len(parts))]
    assert {len(each["top_logprobs"]) for each in rows} == {alternatives}


@pytest.mark.parametrize(
    ("stop", "reason"), [(None, "tool_calls"), (2, "tool_calls"), (3, "stop"), ("}", "stop")]
)
def test_a_call_is_whole_only_if_the_model_ended_it(stop, reason):
    sampling = Sampling(9, end_tokens=frozenset({2}), stop_tokens=frozenset({2, 3}))
    last = NewToken(0, 2, None, "", [Part("name", "f"), Part("arguments", "{")], "stop", stop)
    reply = chat.DIALECT.reply(Task([Prompt([1])], sampling), Spelling())
    (choice,) = reply.whole([COMPUTED, last])["choices"]
    assert (choice["finish_reason"], choice["stop_reason"]) == (reason, stop)


@pytest.mark.parametrize("dialect", [chat.DIALECT, completions.DIALECT], ids=["chat", "text"])
def test_a_whole_reply_is_rendered_as_its_tokens_come(dialect):
    class Event(NewToken):
        """Unlike its base, it can be referred to weakly."""

    spelling, alive = Spelling(), weakref.WeakValueDictionary()
    reply = dialect.reply(Task([Prompt([1])], Sampling(450, logprobs=20), samples=2), spelling)
    for place in range(450):
        for choice in range(2):
            event = Event(choice, place, row(place), "a", [], "length" if place == 449 else None)
            alive[choice, place] = event
            assert spelling.most_in_a_step(reply.add(event)) <= 3 * 21
            assert len(alive) == 1
    assert spelling.calls >= 900 * 21
    assert spelling.most_in_a_step(reply.body()) == 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompts_logprobs_are_rendered_a_few_tokens_at_a_time(stream):
    tokens, spelling = list(range(1000)), Spelling()
    sampling, options = Sampling(1, logprobs=20, prompt_logprobs=20), {"prompt_logprobs": 20}
    prompt = Prompt(tokens, "a" * 1000, offsets=tokens)
    task = Task([prompt], sampling, stream=stream, reply_options=options)
    reply, (token,) = completions.DIALECT.reply(task, spelling), answer([Part("content", "a")])
    reply.chunk(PromptComputed(0, 0, list(map(row, tokens[1:])), None))
    assert reply.repeats_prompt(token)
    steps = reply.chunk_in_steps(token) if stream else reply.add(token)
    assert spelling.most_in_a_step(steps) <= 32 * 23
    assert spelling.calls >= 2 * 999 * 21


def responder_for(generate):
    core = SimpleNamespace(
        text=SimpleNamespace(tokenizer=SimpleNamespace(token_bytes=Spelling())),
        engine=SimpleNamespace(max_model_len=1000),
        generator=SimpleNamespace(generate=generate, expert_bytes=lambda task: 0),
    )
    return Responder(core, Roles(), HttpOptions())


async def test_a_replay_lets_the_loop_turn_and_stops_when_its_client_leaves():
    replayed = 0

    async def generate(task, start, sent, cached_tokens):
        nonlocal replayed
        for replayed in range(20_000):
            yield NewToken(0, replayed, None, "", [], replayed=True)

    task, sent = Task([Prompt([1])], Sampling(30_000), stream=True), [[2] * 20_000]
    with Admission(1).admit() as hold:
        answering = responder_for(generate).respond(None, hold, chat.DIALECT, task, [None], sent)
        working = asyncio.create_task(answering)
        while (before := replayed) < 1000:
            await asyncio.sleep(0)
            assert replayed - before <= 128 and not working.done(), working
        working.cancel()
        await asyncio.wait([working])
    assert replayed < 1200


async def test_a_reply_that_grows_past_its_limit_ends_the_work(monkeypatch):
    """Its request has set no max_tokens, so it could not be refused at the start."""
    monkeypatch.setattr(cost, "MAX_REPLY_BYTES", 300 * cost.token_bytes(20))
    made = []

    async def generate(task, start, sent, cached_tokens):
        try:
            for event in answer([Part("content", "a")] * 999):
                made.append(event)
                yield event
        finally:
            made.append("closed")

    task = Task([Prompt([1])], Sampling(999, logprobs=20, end_tokens=frozenset({2})))
    with Admission(1).admit() as hold, pytest.raises(ApiError, match="The reply would take"):
        await responder_for(generate).respond(None, hold, chat.DIALECT, task, [None])
    assert (300 < len(made) < 500, made[-1]) == (True, "closed")
