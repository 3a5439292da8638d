"""The tokenizer, chat template and defaults that come from a GGUF file's metadata."""

import io
import json
import random

import pytest
import sentencepiece
import tokenizers

from baton.shared.generation.defaults import Defaults
from baton.shared.models.config import end_tokens
from baton.shared.models.gguf.container import Container
from baton.shared.models.gguf.description import write_description
from baton.shared.models.gguf.pre_tokenizers import PRE_TOKENIZERS
from baton.shared.models.hub import locate
from baton.shared.options import PromptOptions
from baton.shared.text.tokenizer import Tokenizer
from tests.support.gguf_files import TinyModel, small_tokenizer, tokenizer_metadata, write_file
from tests.support.models import GRANITE, LONG_TEXT, SMOL
from tests.support.vocabularies import BOS, SPECIAL, save_tokenizer

PIECES = [*" \n\t\r12aB.,é中😀²", "  ", "'s", "'LL", "the", "e\u0301"]


def texts(*others):
    rng = random.Random(0)
    return [LONG_TEXT, *("".join(rng.choices([*PIECES, *others], k=20)) for _ in range(300))]


def tokenizer_of(folder, metadata):
    return Tokenizer(write_file(folder / "a.gguf", {"general.architecture": "llama"} | metadata))


def small(pre="smollm", extra=(), **settings):
    """The small vocabulary's keys, with `extra` pairs of a token and its type."""
    metadata = tokenizer_metadata(small_tokenizer(), pre)
    for text, kind in extra:
        metadata["tokenizer.ggml.tokens"].append(text)
        metadata["tokenizer.ggml.token_type"].append(kind)
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in settings.items()}


@pytest.mark.parametrize(
    ("model", "architecture", "pre"), [(GRANITE, "granitemoe", "refact"), (SMOL, "llama", "smollm")]
)
def test_tokens_equal_those_of_the_source(tmp_path, model, architecture, pre):
    source = Tokenizer(locate(model, weights=False))
    metadata = tokenizer_metadata(json.loads(source.to_json()), pre)
    ours = tokenizer_of(tmp_path, metadata | {"general.architecture": architecture})
    for text in texts(*list(source.added_tokens())[-3:]):
        assert ours.encode(text) == source.encode(text)
    assert ours.special == source.special


def test_sentencepiece_tokens_equal_those_of_its_library(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LONG_TEXT.splitlines()),
        model_writer=(trained := io.BytesIO()),
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
        num_threads=1,
    )
    source = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    ids = range(source.vocab_size())
    settings = {
        "model": "llama",
        "tokens": [source.id_to_piece(token) for token in ids],
        "scores": [source.get_score(token) for token in ids],
        "token_type": [2, 3, 3, *(6 if source.is_byte(token) else 1 for token in ids[3:])],
    }
    ours = tokenizer_of(tmp_path, {f"tokenizer.ggml.{k}": v for k, v in settings.items()})
    assert ours.end_token == source.eos_id()  # The file names neither it nor the BOS.
    for text in texts():
        assert ours.encode(text) == [1, *source.encode(text)]
        assert ours.decode(ours.encode(text, add_special_tokens=False)) == text


def test_gemmas_tokens_follow_its_merges_with_a_bos_and_no_space_before_them(tmp_path):
    saved = save_tokenizer(tmp_path / "source", "sentencepiece") / "tokenizer.json"
    source = tokenizers.Tokenizer.from_file(str(saved))
    source.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    source.add_tokens(["<|channel>"])
    metadata = tokenizer_metadata(json.loads(source.to_str()), None)
    settings = {"model": "gemma4", "bos_token_id": BOS, "add_bos_token": False}
    ours = tokenizer_of(
        tmp_path, metadata | {f"tokenizer.ggml.{k}": v for k, v in settings.items()}
    )
    for text in texts("<|channel>"):
        assert ours.encode(text) == source.encode(text).ids
    assert ours.decode(ours.encode(" a é", add_special_tokens=False)) == " a é"
    assert ours.special == {source.token_to_id(text) for text in (*SPECIAL, "<|channel>")}


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", "It|'|S| 12345| camelCase中文|!|\n\n"),
        ("smollm", "It|'|S| |1|2|3|4|5| camelCase中文|!|\n\n"),
        ("llama-bpe", "It|'S| |123|45| camelCase中文|!\n\n"),
        ("qwen2", "It|'S| |1|2|3|4|5| camelCase中文|!\n\n"),
        ("tekken", "It|'S| |1|2|3|4|5| camel|Case中文|!\n\n"),
        ("gpt-4o", "It'S| |123|45| camel|Case中文|!\n\n"),
        ("kimi-k2", "It'S| |123|45| camel|Case|中文|!\n\n"),
        ("deepseek-v3", "It|'S| |123|45| camelCase|中文|!\n\n"),
        ("deepseek-llm", "It|'|S| |1|2|3|4|5| camelCase|中文|!|\n|\n"),
    ],
)
def test_each_kind_cuts_words_in_its_own_way(pre, expected):
    patterns = map(tokenizers.Regex, PRE_TOKENIZERS[pre].patterns)
    steps = [tokenizers.pre_tokenizers.Split(pattern, "isolated") for pattern in patterns]
    pieces = tokenizers.pre_tokenizers.Sequence(steps).pre_tokenize_str(expected.replace("|", ""))
    assert "|".join(piece for piece, _ in pieces) == expected


def test_a_kind_brings_its_normalisation_its_bos_and_its_whole_words(tmp_path):
    qwen, llama = (
        tokenizer_of(tmp_path, small(pre, [("zzzq", 1)], bos_token_id=1))
        for pre in ("qwen2", "llama-bpe")
    )
    assert qwen.encode("e\u0301") == qwen.encode("é")
    assert llama.encode("e\u0301") != llama.encode("é")
    assert llama.encode("zzzq") == [1, 2051]
    assert not {1, 2051} & set(qwen.encode("zzzq"))


def test_added_tokens_stay_whole_and_padding_has_no_text(tmp_path):
    extra = [("<think>", 4), ("<\uff5cUser\uff5c>", 3), ("[PAD2053]", 5)]
    settings = {"bos_token_id": 1, "eos_token_id": 2, "add_bos_token": True, "add_eos_token": True}
    ours = tokenizer_of(tmp_path, small(extra=extra, **settings))
    assert ours.encode("<think><\uff5cUser\uff5c>") == [1, 2051, 2052, 2]
    assert {2051, 2052} & ours.special == {2052}
    assert ours.token_bytes(2052).decode() == "<\uff5cUser\uff5c>"
    assert (ours.size, ours.token_bytes(2053)) == (2053, b"")


def test_end_tokens_templates_and_sampling_defaults_come_from_the_file(tmp_path):
    metadata = TinyModel.of("llama", num_hidden_layers=1).metadata
    metadata |= small(
        extra=[("<|eom_id|>", 3), ("</s>", 1), ("<|eot_id|>", 1), ("<|end|>", 4)], eot_token_id=5
    )
    metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    metadata |= {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "t"}
    write_description(Container.open(write_file(tmp_path / "a.gguf", metadata)), tmp_path)
    assert end_tokens(tmp_path) == {0, 2, 5, 2051, 2053, 2054}  # The first is <|endoftext|>.
    assert Defaults.read(tmp_path, PromptOptions()) == Defaults(temperature=0.6, top_k=20)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("<|eot_id|>") == [2053]
    templates = tokenizer.pretrained.chat_template
    assert templates == {"default": metadata["tokenizer.chat_template"], "tool_use": "t"}
