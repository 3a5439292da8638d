"""Data files as people save them."""

import json
import random

import pytest

from baton.bench.files import CustomDataset, RecordOrder, ShareGptDataset
from baton.shared.errors import SetupError
from baton.shared.models.hub import locate
from baton.shared.text.tokenizer import Tokenizer
from tests.support.models import SMOL

PROMPTS = ["Grüße aus Köln", "two\nlines", "one\N{LINE SEPARATOR}line"]
RECORDS = [{"prompt": prompt, "output_tokens": 5} for prompt in PROMPTS]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
SAVED = {
    "plain": "\n".join(LINES).encode(),
    "bom and crlf": ("\r\n".join(LINES) + "\r\n").encode("utf-8-sig"),
    "cr": "\r".join(LINES).encode(),
    "blank lines": ("\n" + "\n \t\n".join(LINES) + "\n\n").encode(),
    "utf-16": "\r\n".join(LINES).encode("utf-16"),
    "joined files": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "array": json.dumps(RECORDS, indent=2).encode(),
    "quoted numbers": "\n".join(LINES).replace("5", '"5"').encode(),
}
GOOD = b'{"prompt": "a"}\r\n\r\n'
BROKEN = {
    "cut": (GOOD + b'{"prompt": "b"\r\n' + GOOD, "line 3: the record is not valid JSON"),
    "no prompt": (GOOD + b'{"text": "b"}', "line 3: .*`prompt`"),
    "no output": (GOOD + b'{"prompt": "b", "output_tokens": 0}', "line 3: .*output_tokens"),
    "latin-1": (GOOD + '{"prompt": "ü"}'.encode("latin-1"), "line 3: this is not UTF-8"),
    "surrogate": (GOOD + b'{"prompt": "\\ud800"}', "line 3: .*surrogate"),
    "cut array": (b'[\n{"prompt": "a"},', "line 2: the file does not end"),
    "empty": (b"\n", "holds no records"),
}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(locate(SMOL, weights=False))


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_prompts(name, tokenizer, tmp_path):
    (path := tmp_path / "data").write_bytes(SAVED[name])
    drawn = CustomDataset(path).draw(tokenizer, 3, random.Random(0))
    assert {(each.prompt, each.output_tokens) for (each,) in drawn} == {(p, 5) for p in PROMPTS}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_line(name, tokenizer, tmp_path):
    data, message = BROKEN[name]
    (path := tmp_path / "data").write_bytes(data)
    with pytest.raises(SetupError, match=message):
        CustomDataset(path).draw(tokenizer, 1, random.Random(0))


def test_sharegpt_gives_the_questions_with_their_answers_lengths(tokenizer, tmp_path):
    def talk(*turns):
        return {"id": "x", "conversations": [{"from": who, "value": text} for who, text in turns]}

    five, six = "a b c d e", "a b c d e f"
    turns = ("system", five), ("human", five), ("gpt", six), ("human", six), ("gpt", five)
    talks = [talk(), talk(("human", "Hi"), ("gpt", five)), talk(*turns)]
    (path := tmp_path / "data").write_text(json.dumps(talks))
    first, again = ShareGptDataset(path, turns=3).draw(tokenizer, 2, random.Random(0))
    assert [(turn.prompt, turn.output_tokens) for turn in first] == [(five, 6), (six, 5)]
    assert again == first


def test_a_null_turn_is_passed_over_and_the_order_can_be_kept(tokenizer, tmp_path):
    questions = ["What is the first thing?", None, "What is the second thing?"]
    records = [
        {"conversations": [{"from": "human", "value": each}, {"from": "gpt", "value": None}]}
        for each in questions
    ]
    (path := tmp_path / "talks.json").write_text(json.dumps(records))
    dataset = ShareGptDataset(path, 5, order=RecordOrder(shuffled=False, repeating=False))
    assert [turn.prompt for (turn,) in dataset.draw(tokenizer, 9, random.Random(1))] == questions[
        ::2
    ]
