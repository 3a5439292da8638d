"""An answer's text, offsets and stops agree with its tokens."""

import random

import pytest

from baton.shared.protocol.sampling import Sampled, Sampling
from baton.shared.protocol.task import OutputFormat, Prompt, Task, TextOptions
from baton.shared.text.output import OutputProcessor
from baton.shared.text.stops import StopMatcher
from tests.support.vocabularies import BOS, EOS, TURN

BROKEN = "\N{REPLACEMENT CHARACTER}"


def answer(tokenizer, tokens, prompt=(300,), sampling=None, **options):
    """The events of an answer that a model would write as these tokens."""
    sampling = Sampling(len(tokens), **sampling or {})
    task = Task([Prompt(list(prompt))], sampling, text=TextOptions(**options))
    output, events = OutputProcessor(task, 0, tokenizer, None), []
    for token in tokens:
        events.append(output.push(Sampled(token)))
        if events[-1].finish_reason:
            break
    return events


def text_of(events):
    return "".join(event.text for event in events)


def part_of(events, wanted):
    return "".join(text for event in events for kind, text in event.parts if kind == wanted)


def spelled(tokenizer, text):
    """A token for each byte of the text."""
    single = {tokenizer.token_bytes(token): token for token in range(4, 260)}
    return [single[bytes([byte])] for byte in text.encode()]


def random_characters(rng, tokenizer, count):
    """Tokens whose bytes are whole characters, though most characters take several tokens."""
    words = [[t] for t in rng.sample(range(260, 900), 20) if tokenizer.token_bytes(t).isascii()]
    units = [*words, [BOS], [TURN], *(spelled(tokenizer, each) for each in f"🦜漢é a{BROKEN}")]
    return [token for unit in rng.choices(units, k=count) for token in unit]


@pytest.mark.parametrize("skip", [True, False], ids=["skipping", "with special tokens"])
def test_an_answer_is_what_it_adds_to_the_whole_text(any_tokenizer, skip):
    rng, decode = random.Random(0), any_tokenizer.pretrained.decode
    for _ in range(200):
        prompt = [BOS, *random_characters(rng, any_tokenizer, rng.randint(0, 3))]
        tokens = random_characters(rng, any_tokenizer, 12)
        events = answer(any_tokenizer, tokens, prompt, skip_special_tokens=skip)
        before, whole = (
            decode(each, skip_special_tokens=skip) for each in (prompt, prompt + tokens)
        )
        assert before + text_of(events) == whole


def test_any_bytes_decode_as_they_do_all_at_once(small_tokenizer):
    rng = random.Random(0)
    for _ in range(1000):
        pool = [*spelled(small_tokenizer, "🦜漢é"), *rng.sample(range(300), 6), 5000]
        tokens = rng.choices(pool, k=12)
        whole = small_tokenizer.pretrained.decode(tokens, skip_special_tokens=True)
        assert text_of(answer(small_tokenizer, tokens)) == whole


def test_a_character_that_is_cut_short_ends_the_text_as_it_ends_the_whole(any_tokenizer):
    tokens = [any_tokenizer.token_id("a"), *spelled(any_tokenizer, "🦜")[:3]]
    assert text_of(answer(any_tokenizer, tokens)) == any_tokenizer.decode(tokens)


def test_a_space_survives_a_prompt_that_ends_in_byte_tokens(any_tokenizer):
    prompt = any_tokenizer.encode("a 漢字")
    a = any_tokenizer.encode("a a", False)[-1]
    assert text_of(answer(any_tokenizer, [a, a], prompt)) == " a a"


def test_an_offset_is_that_of_the_character_in_which_the_token_begins(any_tokenizer):
    rng = random.Random(0)
    for _ in range(100):
        tokens = random_characters(rng, any_tokenizer, 12)
        events = answer(any_tokenizer, tokens, stop=("a never",))
        before, text = b"", text_of(events)
        for event in events:
            assert text[: event.offset] == before.decode(errors="ignore")
            before += b"" if event.token in (BOS, TURN) else any_tokenizer.token_bytes(event.token)


def test_a_broken_character_counts_before_the_token_after_it(small_tokenizer):
    events = answer(small_tokenizer, [spelled(small_tokenizer, each)[0] for each in "漢x"])
    assert (text_of(events), [each.offset for each in events]) == (f"{BROKEN}x", [0, 1])


@pytest.mark.parametrize("silent", ["special", "stray byte", "unknown id"])
def test_a_long_run_without_text_looks_at_each_token_once(any_tokenizer, silent, monkeypatch):
    token = {"special": EOS, "stray byte": spelled(any_tokenizer, "é")[1], "unknown id": 5000}
    seen, token_bytes = [], any_tokenizer.token_bytes
    monkeypatch.setattr(any_tokenizer, "token_bytes", lambda t: seen.append(t) or token_bytes(t))
    monkeypatch.setattr(any_tokenizer, "decode", seen.extend)
    events = answer(any_tokenizer, [token[silent]] * 5000)
    assert text_of(events) == (BROKEN * 5000 if silent == "stray byte" else "")
    assert len(seen) <= 5000


def test_a_stop_cuts_the_text_at_the_same_place_however_it_arrives():
    rng = random.Random(0)
    for _ in range(2000):
        text, stop = ("".join(rng.choices("ab", k=k)) for k in (12, rng.randint(1, 5)))
        matcher, sent, rest, found = StopMatcher({stop: stop}, include_stop=False), "", text, None
        while rest and not found:
            size = rng.randint(1, 4)
            piece, found = matcher.push(rest[:size])
            sent, rest = sent + piece, rest[size:]
        assert sent + matcher.flush() == text.partition(stop)[0]
        assert bool(found) == (stop in text)


def test_a_stop_that_min_tokens_passed_over_does_not_end_the_answer_later(small_tokenizer):
    tokens = spelled(small_tokenizer, "a.bc.d")
    events = answer(small_tokenizer, tokens, sampling={"min_tokens": 2}, stop=(".",))
    assert (text_of(events), len(events)) == ("a.bc", 5)


@pytest.mark.parametrize(
    ("stop", "options", "text"),
    [
        ("<|turn|>", {}, "a\n"),
        ("<|turn|>", {"skip_special_tokens": False}, "a\n"),
        ("<|turn|>", {"include_stop": True}, "a\n<|turn|>"),
        ("\n<|turn|>us", {}, "a"),
        ("\nus", {}, "a"),
        ("<|turn|>bot", {}, None),
        ("turn", {}, None),
    ],
)
def test_a_stop_may_spell_out_a_special_token(small_tokenizer, stop, options, text):
    events = answer(
        small_tokenizer, small_tokenizer.encode("a\n<|turn|>user"), stop=(stop,), **options
    )
    assert text_of(events) == part_of(events, "content") == (text or "a\nuser")
    assert (events[-1].finish_reason, events[-1].stop_reason) == (
        ("stop", stop) if text else ("length", None)
    )


def test_the_end_token_is_the_models_own_ending_even_if_a_stop_spells_it(small_tokenizer):
    ends = {"end_tokens": frozenset([EOS])}
    (event,) = answer(small_tokenizer, [EOS, 300], sampling=ends, stop=("</s>",), include_stop=True)
    assert (event.text, event.finish_reason, event.stop_reason) == ("", "stop", None)


def test_stops_cut_the_content_and_leave_the_reasoning(small_tokenizer):
    rng, words, stopped = random.Random(0), ["<think>", "</think>", "<", "th", "a", "\n", " "], 0
    for _ in range(1000):
        text, stop = "".join(rng.choices(words, k=8)), rng.choice(["a", "\n", "<", "th", "a\n"])
        tokens = rng.choice([small_tokenizer.encode(text), spelled(small_tokenizer, text)])
        form = OutputFormat(rng.choice(["none", "possible", "begun"]))
        free = answer(small_tokenizer, tokens, format=form)
        events = answer(small_tokenizer, tokens, format=form, stop=(stop,))
        content, found, _ = part_of(free, "content").partition(stop)
        assert part_of(events, "reasoning") == part_of(free, "reasoning")
        assert (part_of(events, "content"), events[-1].stop_reason) == (content, found or None)
        stopped += bool(found) and stop in part_of(free, "reasoning")
    assert stopped > 20


def test_a_stop_may_ask_for_the_end_of_the_reasoning(small_tokenizer):
    tokens = small_tokenizer.encode("Hm.</think>Yes.")
    events = answer(small_tokenizer, tokens, format=OutputFormat("begun"), stop=("</think>", "."))
    assert (text_of(events), events[-1].stop_reason) == ("Hm.", "</think>")


def test_a_long_false_start_is_not_compared_with_every_stop():
    compared = []

    class Counted(str):
        def startswith(self, text):
            compared.append(self)
            return super().startswith(text)

    stops = [Counted(f"{number:a>1024}") for number in range(64)]
    matcher = StopMatcher(dict(zip(stops, stops, strict=True)), include_stop=False)
    assert matcher.push("a" * 1000) == ("", None)
    assert matcher.push("ba") == ("a" * 1000 + "b", None)
    assert len(compared) <= 1003
