"""A tokenizer is read as transformers reads it, however it was saved."""

import json
import random
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from baton.shared.errors import SetupError
from baton.shared.models.hub import locate
from baton.shared.text import pieces
from baton.shared.text.tokenizer import Tokenizer
from tests.support.models import GRANITE, LONG_TEXT, SMOL
from tests.support.vocabularies import BOS, EOS, KINDS, save_tokenizer

FRAGMENTS = [
    *["a", "aaaa", " the", "object", " ", "   ", "\n", "\n\n", "\r\n", "1", "2345", "'s", "!", "."],
    *["é", "e\u0301", "漢", "字。", "🦜", "<s>", "</s>", "<|turn|>", "<|", "<|new|>", "_"],
]


def random_text(rng, count):
    runs = (1, 1, 1, 1, 1, 1, 2, 5)
    return "".join(rng.choice(FRAGMENTS) * rng.choice(runs) for _ in range(count))


def assert_like_transformers(folder):
    ours, theirs, rng = Tokenizer(folder), AutoTokenizer.from_pretrained(folder), random.Random(0)
    for text in ("", *(random_text(rng, 12) for _ in range(40))):
        for framed in (True, False):
            assert ours.encode(text, framed) == theirs.encode(text, add_special_tokens=framed)
        before, after = ours.frame
        assert [*before, *ours.encode(text, False), *after] == theirs.encode(text)
    assert ours.special >= set(theirs.all_special_ids)
    assert ours.end_token == theirs.eos_token_id
    return ours


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "settings",
    [
        {"added_tokens_decoder": {"900": {"content": "<|new|>", "special": True}}},
        {"added_tokens_decoder": {"900": {"content": "<|new|>", "lstrip": True}}},
        {"additional_special_tokens": ["<|new|>"]},
        {"extra_special_tokens": {"tool_token": "<|new|>"}},
        {"eos_token": "<|new|>"},
        {"pad_token": {"__type": "AddedToken", "content": "<|new|>"}},
    ],
    ids=["special", "ordinary", "additional", "extra", "eos", "pad"],
)
def test_a_token_that_only_the_settings_declare_is_one_token(tmp_path, kind, settings):
    tokenizer = assert_like_transformers(save_tokenizer(tmp_path, kind, **settings))
    assert tokenizer.encode("<|new|>", False) == [900]
    assert tokenizers.Tokenizer.from_str(tokenizer.to_json()).token_to_id("<|new|>") == 900


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("added_tokens.json", {"<|new|>": 900}),
        ("special_tokens_map.json", {"eos_token": "<|new|>"}),
    ],
)
def test_a_token_may_be_declared_in_the_older_files(tmp_path, file, content):
    (save_tokenizer(tmp_path) / file).write_text(json.dumps(content))
    assert assert_like_transformers(tmp_path).encode("<|new|>") == [900]


def test_a_vocabulary_and_merges_do_without_tokenizer_json(tmp_path):
    whole = Tokenizer(save_tokenizer(tmp_path, tokenizer_class="GPT2Tokenizer", unk_token="<unk>"))
    tokenizers.Tokenizer.from_str(whole.to_json()).model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert assert_like_transformers(tmp_path).encode(LONG_TEXT) == whole.encode(LONG_TEXT)


def test_a_sentencepiece_model_does_without_tokenizer_json(tmp_path):
    save_tokenizer(tmp_path, tokenizer_class="LlamaTokenizer", add_bos_token=True)
    (tmp_path / "tokenizer.json").unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LONG_TEXT[:10_000].splitlines()),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    text = "the object 漢"
    assert assert_like_transformers(tmp_path).encode(text) == original.encode(text, add_bos=True)


@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "GPT2Tokenizer", "LlamaTokenizer"])
def test_a_folder_without_a_vocabulary_is_refused(tmp_path, name):
    (save_tokenizer(tmp_path, tokenizer_class=name) / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match=r"tokenizer\.json"):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
def test_a_file_that_was_cut_short_is_named(tmp_path, file):
    (save_tokenizer(tmp_path) / file).write_text('{"added_tokens": [')
    with pytest.raises(SetupError, match=file):
        Tokenizer(tmp_path)


@pytest.mark.parametrize("kind", KINDS)
def test_add_bos_token_gives_exactly_one(tmp_path, kind):
    settings = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}  # as in DeepSeek-V3
    tokenizer = Tokenizer(save_tokenizer(tmp_path, kind, **settings))
    assert tokenizer.encode("Hi") == [BOS, *tokenizer.encode("Hi", False)]
    assert tokenizer.frame == ([BOS], [])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_on_windows_read_the_same(tmp_path, encoding):
    file = save_tokenizer(tmp_path) / "tokenizer_config.json"
    file.write_text(file.read_text(), encoding=encoding)
    assert Tokenizer(tmp_path).end_token == EOS


@pytest.mark.parametrize("whole", [True, False], ids=["with tokenizer.json", "without"])
def test_a_checkpoints_code_is_never_run(tmp_path, whole):
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    save_tokenizer(tmp_path, **own)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    if whole:
        assert Tokenizer(tmp_path).encode("</s>") == [EOS]
    else:
        (tmp_path / "tokenizer.json").unlink()
        with pytest.raises(SetupError):
            Tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_the_folder_is_not_needed_after_loading(tmp_path):
    tokenizer = Tokenizer(save_tokenizer(tmp_path / "model"))
    shutil.rmtree(tmp_path / "model")
    assert tokenizers.Tokenizer.from_str(tokenizer.to_json()).encode("</s>").ids == [EOS]


@pytest.mark.parametrize("model", [GRANITE, SMOL])
def test_a_real_model_keeps_every_step_of_its_tokenizer_json(model):
    folder, text = locate(model, weights=False), random_text(random.Random(0), 2000)
    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode(text) == saved.encode(text).ids
    assert in_pieces(tokenizer, text)[0] == tokenizer.encode(text, False)


@pytest.mark.slow
def test_loading_a_tokenizer_loads_no_torch(tmp_path):
    code = (
        "import sys, pathlib; from baton.shared.text.tokenizer import Tokenizer; "
        "Tokenizer(pathlib.Path(sys.argv[1])); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, save_tokenizer(tmp_path)], check=True)


def in_pieces(tokenizer, text):
    found = list(pieces.encode_in_pieces(tokenizer, text, with_offsets=True, size=10))
    assert len(found) > 3
    return [t for each in found for t in each.tokens], [o for each in found for o in each.offsets]


def test_pieces_give_the_tokens_and_offsets_of_the_whole_text(any_tokenizer):
    rng = random.Random(0)
    for _ in range(15):
        runs = (rng.choice(FRAGMENTS) * rng.choice((0, 0, 301)) for _ in range(8))
        text = "".join(random_text(rng, 120) + run for run in runs)
        assert in_pieces(any_tokenizer, text) == any_tokenizer.encode_with_offsets(text)


def test_a_text_that_repeats_itself_can_be_cut_whatever_its_period(any_tokenizer):
    for padding in range(4):
        for unit in ("<|turn|>", "<|turn|>user</s>\n", "!\n"):
            text = (unit + "x" * padding) * (3000 // (len(unit) + padding))
            assert in_pieces(any_tokenizer, text) == any_tokenizer.encode_with_offsets(text)
