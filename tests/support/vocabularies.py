"""Small tokenizers of the kinds that models have, which load in milliseconds."""

import functools
import json

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.models import LONG_TEXT

SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>"]
UNK, BOS, EOS, TURN = range(4)
KINDS = ["byte-level", "split byte-level", "sentencepiece", "metaspace"]

_CORPUS = [*LONG_TEXT[:20_000].splitlines(), *["a a 1234567 aaaaaaaa\n\n\n"] * 30]
_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _byte_level(kind):
    inner = tokenizers.Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.post_processor = processors.ByteLevel(trim_offsets=True)
    if kind == "split byte-level":  # like Qwen's and DeepSeek's
        inner.normalizer = normalizers.NFC()
        inner.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(_WORDS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    _train(inner, special_tokens=SPECIAL, initial_alphabet=alphabet)
    return inner


def _sentencepiece(kind):
    """Llama 2's, in the older and the newer form of its tokenizer.json."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    _train(learner, special_tokens=[*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))])
    learnt = json.loads(learner.to_str())["model"]
    merges = list(map(tuple, learnt["merges"]))
    inner = tokenizers.Tokenizer(models.BPE(learnt["vocab"], merges, byte_fallback=True))
    inner.add_special_tokens(SPECIAL)
    if kind == "metaspace":
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        inner.normalizer = normalizers.Sequence(steps)
    inner.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return inner


def _train(inner, **options):
    trainer = trainers.BpeTrainer(vocab_size=900, show_progress=False, **options)
    inner.train_from_iterator(_CORPUS, trainer)


@functools.cache
def _as_json(kind):
    return (_byte_level if "byte-level" in kind else _sentencepiece)(kind).to_str()


def save_tokenizer(folder, kind="byte-level", **settings):
    """`settings` go into tokenizer_config.json."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(_as_json(kind), encoding="utf-8")
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder
