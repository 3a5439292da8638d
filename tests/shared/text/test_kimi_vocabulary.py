"""Kimi's tiktoken.model is read without the checkpoint's code."""

import base64
import json
import random

import pytest

from baton.shared.errors import SetupError
from baton.shared.text.tokenizer import Tokenizer

# Each of the last five could only be used if text were not cut where Kimi cuts it.
MERGED = ["ab", "bc", "abc", " a", "Ab", "12", "123", "'s", "ab's", "\n\n", "xyz"]
MERGED = [each.encode() for each in MERGED] + [b"\xe6\xbc", "漢".encode(), "漢漢".encode()]
MERGED += [each.encode() for each in ("bA", "1234", "a漢", "漢a", "c ")]
RANKS = {token: rank for rank, token in enumerate([*(bytes([b]) for b in range(256)), *MERGED])}
FIRST = len(RANKS)
NAMED = {FIRST: "[BOS]", FIRST + 1: "[EOS]", FIRST + 11: "<|tool_call_begin|>"}


def save(folder, ranks=RANKS, named=NAMED, **settings):
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    added = {token: {"content": text, "special": text[0] == "["} for token, text in named.items()}
    own = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": added,
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(own | settings))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('The code was run.')")
    config = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "tokenization_kimi.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def kimi(tmp_path_factory):
    return Tokenizer(save(tmp_path_factory.mktemp("kimi")))


@pytest.mark.parametrize(
    "pieces",
    ["ab|Ab", "123|4", "a|漢漢|漢|a", "ab's", "abc| a", "b|abc|bc", "xyz|\n\n", "x|y|z|x"],
)
def test_text_is_cut_and_merged_as_kimi_does_it(kimi, pieces):
    expected = [RANKS[piece.encode()] for piece in pieces.split("|")]
    assert kimi.encode(pieces.replace("|", "")) == expected


def test_the_reserved_ids_follow_the_ranks(kimi):
    text = f"[BOS]a<|tool_call_begin|><|reserved_token_{FIRST + 255}|>"
    assert kimi.encode(text) == [FIRST, ord("a"), FIRST + 11, FIRST + 255]
    assert (kimi.size, kimi.end_token) == (FIRST + 256, FIRST + 1)
    assert kimi.special == set(range(FIRST, FIRST + 256)) - {FIRST + 11}


def test_any_text_comes_back_from_its_tokens(kimi):
    rng = random.Random(0)
    for _ in range(50):
        text = "".join(rng.choices([*"abcA1 \n漢é🦜\x00", "e\u0301", "[EOS]"], k=20))
        assert b"".join(map(kimi.token_bytes, kimi.encode(text))).decode() == text


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"ranks": RANKS | {b"": FIRST}}, "base64"),
        ({"ranks": RANKS | {b"zz": FIRST + 1}}, "count up"),
        ({"ranks": {b"a": 0}}, "each byte"),
        ({"named": {5: "[BOS]"}}, r"id 5 of \[BOS]"),
        ({"tokenizer_class": "OtherTokenizer"}, "Cannot read the tokenizer"),
    ],
)
def test_a_vocabulary_that_is_damaged_or_not_kimis_is_refused(tmp_path, changes, reason):
    with pytest.raises(SetupError, match=reason):
        Tokenizer(save(tmp_path, **changes))
