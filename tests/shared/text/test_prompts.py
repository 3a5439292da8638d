"""Prompts of any size become tokens without holding up others, and offsets index their text."""

import asyncio
import contextlib
import json
import threading

import pytest

from baton.shared.dialects import chat, completions
from baton.shared.generation.defaults import Defaults
from baton.shared.generation.identity import Identity
from baton.shared.generation.model_text import ModelText
from baton.shared.generation.planner import Planner
from baton.shared.options import PromptOptions
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.events import PromptComputed
from baton.shared.protocol.pacing import at_once
from baton.shared.protocol.sampling import Sampled, TokenLogprobs
from baton.shared.text import pieces, render_threads
from baton.shared.text.output import OutputProcessor
from tests.support.models import LONG_TEXT
from tests.support.templates import template
from tests.support.vocabularies import BOS, KINDS, save_tokenizer

HUGE = (LONG_TEXT * 100)[:3_900_000]
# For each message it goes through all of them, which for 39,000 would take hours.
QUADRATIC = template(check="{% for other in messages %}{{ other.name }}{% endfor %}")


@pytest.fixture
def text_with(tmp_path):
    with contextlib.ExitStack() as stack:

        def make(kind="byte-level", **settings):
            text = ModelText(save_tokenizer(tmp_path, kind, **settings), 900, PromptOptions())
            return stack.enter_context(contextlib.closing(text))

        yield make


def planner_of(text):
    return Planner(text, Defaults(), PromptOptions(), Identity(("m",), "", {}), context=1000)


def prompt(given):
    return completions.read({"prompt": given}).inputs()


def talk(count):
    return chat.read({"messages": [{"role": "user", "content": "Hi"}] * count}).inputs()


def note_sizes(tokenizer, monkeypatch):
    """Returns a list that gets the length of each text that is tokenized."""
    sizes, encode = [], tokenizer.encode

    def noting(text, add_special_tokens=True):
        sizes.append(len(text))
        return encode(text, add_special_tokens)

    monkeypatch.setattr(tokenizer, "encode", noting)
    return sizes


async def complete(text, body, answer):
    """The choice of a completion whose model writes the tokens `answer`."""
    task = await planner_of(text).plan(completions.parse(body | {"max_tokens": len(answer)}))
    scored = [TokenLogprobs([(token, 0.0)], 1) for token in task.prompts[0].tokens[1:]]
    events, output = [], OutputProcessor(task, 0, text.tokenizer, None)
    while not (events and events[-1].finish_reason):
        token = answer[len(events)]
        events.append(output.push(Sampled(token, TokenLogprobs([(token, 0.0)], 1))))
    reply = completions.DIALECT.reply(task, text.tokenizer.token_bytes)
    for event in (PromptComputed(0, 0, scored, None), *events):
        at_once(reply.add(event))
    return json.loads(b"".join(at_once(reply.body())))["choices"][0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("as_ids", [False, True], ids=["text", "ids"])
async def test_echoed_offsets_index_the_text(text_with, kind, as_ids):
    text = text_with(kind, add_bos_token=True)
    given, answer = "the  object 漢 is", text.tokenizer.encode("a</s> class of", False)[1:]
    body = {"prompt": text.tokenizer.encode(given) if as_ids else given, "echo": True}
    choice = await complete(text, body | {"logprobs": 0, "ignore_eos": True}, answer)
    tokens, offsets = choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]
    assert choice["text"].endswith("class of")
    assert (tokens[0], offsets[:2]) == ("<s>", [0, 3 if as_ids else 0])
    ends = [*offsets[1:], len(choice["text"])]
    spans = [choice["text"][start:end] for start, end in zip(offsets, ends, strict=True)]
    assert "".join(spans) == choice["text"]
    assert [span for token, span in zip(tokens, spans, strict=True) if "bytes:" in token] == [
        "",
        "",
        "漢",
    ]
    for token, span in list(zip(tokens, spans, strict=True))[2:]:
        assert span == ("" if token == "</s>" else token) or "bytes:" in token


async def test_holding_text_back_for_a_stop_moves_no_offset(text_with):
    text = text_with()
    answer = list(map(text.tokenizer.token_id, "abcde"))
    choice = await complete(text, {"prompt": [BOS], "logprobs": 0, "stop": "bcx"}, answer)
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("abcde", [0, 1, 2, 3, 4])


async def test_tools_are_refused_if_baton_lacks_the_models_format(text_with):
    planner = planner_of(text_with(chat_template=template(call="~{{ call.function.arguments }}")))
    body = {"messages": [{"role": "user"}], "tools": [{"function": {"name": "f"}}]}
    with pytest.raises(ApiError, match="--tool-call-parser") as refusal:
        await planner.plan(chat.parse(body))
    assert (refusal.value.status, refusal.value.param) == (400, "tools")
    assert (await planner.plan(chat.parse(body | {"tool_choice": "none"}))).grammar is None


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
async def test_a_long_text_has_its_tokens_although_it_is_never_tokenized_whole(
    text_with, kind, monkeypatch
):
    text, given = text_with(kind), HUGE[:150_000]
    expected = text.tokenizer.encode(given)
    sizes = note_sizes(text.tokenizer, monkeypatch)
    assert (await text.encode(prompt(given)))[0].tokens == expected
    assert max(sizes) < 2 * pieces.PIECE_CHARACTERS
    assert await text.decode(expected) == text.tokenizer.decode(expected)


async def test_a_huge_text_lets_others_pass_and_stops_with_its_request(text_with, monkeypatch):
    text = text_with()
    sizes = note_sizes(text.tokenizer, monkeypatch)
    huge = asyncio.create_task(text.encode(prompt(HUGE)))
    await asyncio.sleep(0)
    await text.encode(prompt(HUGE[:50_000]))
    assert huge.cancel()
    await text.encode(prompt(HUGE[:50_000]))
    assert 100_000 < sum(sizes) < len(HUGE) / 10


async def test_a_text_far_beyond_the_context_is_refused_after_one_piece(text_with, monkeypatch):
    text = text_with()
    sizes = note_sizes(text.tokenizer, monkeypatch)
    with pytest.raises(ApiError, match="maximum context length is 1000"):
        await text.encode(prompt(HUGE), context=1000)
    assert sum(sizes) < 2 * pieces.PIECE_CHARACTERS


@pytest.mark.parametrize("character", "a1 🦜")
async def test_a_huge_word_is_refused_untokenized(text_with, character, monkeypatch):
    text = text_with()
    sizes = note_sizes(text.tokenizer, monkeypatch)
    with pytest.raises(ApiError, match="524,288 bytes without a break"):
        await text.encode(prompt(character * 1_000_000))
    assert not sizes


async def test_a_slow_template_lets_others_pass_and_stops_with_its_request(text_with, monkeypatch):
    monkeypatch.setattr(render_threads, "CPU_SECONDS", 10_000)
    text = text_with(chat_template=QUADRATIC)
    began, ended, render = threading.Event(), threading.Event(), text.template.render

    def noting(conversation):
        if len(conversation.messages) < 39_000:
            return render(conversation)
        began.set()
        try:
            return render(conversation)
        finally:
            ended.set()

    monkeypatch.setattr(text.template, "render", noting)
    slow = asyncio.create_task(text.encode(talk(39_000)))
    assert await asyncio.to_thread(began.wait, 60)
    (other,) = await text.encode(talk(100), with_text=True)
    assert other.text == "<s>" + "[user]Hi</s>" * 100 + "[assistant]"
    assert not ended.is_set()
    slow.cancel()
    assert await asyncio.to_thread(ended.wait, 60)


async def test_a_template_has_a_limit_on_its_time(text_with, monkeypatch):
    monkeypatch.setattr(render_threads, "CPU_SECONDS", 0.2)
    with pytest.raises(ApiError, match=r"more than 0\.2 s over these 3,000 messages"):
        await text_with(chat_template=QUADRATIC).encode(talk(3000))


def test_the_definition_follows_the_content_and_not_the_folder(tmp_path):
    def definition(name, **settings):
        folder = save_tokenizer(tmp_path / name, **settings)
        with contextlib.closing(ModelText(folder, 900, PromptOptions())) as text:
            return text.definition()

    plain = definition("a")
    assert definition("b") == plain
    for change in ({"add_bos_token": True}, {"eos_token": "<s>"}, {"chat_template": template()}):
        assert definition("c", **change) != plain
