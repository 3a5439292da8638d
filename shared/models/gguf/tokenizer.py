"""Rebuilds tokenizer.json and tokenizer_config.json from a GGUF file's metadata.

transformers can do this too, but its result gives other tokens than the source's tokenizer for
SmolLM2 and DeepSeek, skips Qwen's normalisation, and guesses at an unknown pre-tokenizer.
"""

import re
from typing import Any

from baton.shared.models.gguf.metadata import Metadata
from baton.shared.models.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, pre_tokenizer

Json = dict[str, Any]

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED = 1, 2, 3, 4, 5  # the types of tokens
_PADDING = re.compile(r"\[PAD\d+\]")  # The converter fills the vocabulary up with these.
_SPACE = "\u2581"  # as SentencePiece spells it
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says
# The converter keeps only one of a model's end tokens, so the others are known by their text. Older
# converters did not always mark them as control tokens.
_SURE_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<end_of_turn>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}
_END_TEXTS = {*_SURE_ENDS, "</s>", "<EOT>", "[EOT]", "[EOS]"}  # These four may be ordinary text.
# Gemma 4 has these as special tokens, and the converter makes them ordinary for llama.cpp's parser.
_GEMMA4_MARKS = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
}
_UNSUPPORTED = "normalizer.lowercase", "normalizer.strip_accents", "remove_extra_whitespaces"


class Vocabulary:
    """A file's tokenizer. Making it checks that Baton can rebuild that kind."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._settings = settings = metadata.section("tokenizer.ggml")
        self._pre_tokenizer = _byte_level_kind(settings, metadata.get("general.architecture", str))
        for key in _UNSUPPORTED:
            settings.require(key, False)
        settings.require("precompiled_charsmap", [])
        self._is_gemma4 = settings.get("model", str) == "gemma4"
        tokens = settings.array("tokens", str)
        self._types = list(settings.array("token_type", int, [_NORMAL] * len(tokens)))
        if len(self._types) != len(tokens):
            raise settings.error("token_type", "does not have a value for each token")
        size = len(tokens)
        while size and self._types[size - 1] == _UNUSED and _PADDING.fullmatch(tokens[size - 1]):
            size -= 1
        self._tokens = tokens[:size]
        # Of two tokens with one text, the first is the one that text is encoded as.
        self._ids = {token: number for number, token in reversed(list(enumerate(self._tokens)))}
        special = _SURE_ENDS | _GEMMA4_MARKS if self._is_gemma4 else _SURE_ENDS
        for text in special & self._ids.keys():
            self._types[self._ids[text]] = _CONTROL

    def tokenizer_json(self) -> Json:
        kind = self._pre_tokenizer
        steps = self._byte_level(kind) if kind else self._sentencepiece()
        steps["model"] |= {"type": "BPE", "vocab": self._ids}
        return steps | {"added_tokens": self._added_tokens(), "post_processor": self._frame()}

    def tokenizer_config(self) -> Json:
        named = {name: self._token_id(key) for name, key in _NAMED_TOKENS.items()}
        config: Json = {
            f"{name}_token": self._tokens[token]
            for name, token in named.items()
            if token is not None
        }
        return config | {"chat_template": self._chat_templates()}

    def end_tokens(self) -> list[int]:
        stated = (self._token_id(name) for name in ("eos", "eot", "eom"))
        by_text = (self._ids[text] for text in _END_TEXTS if text in self._ids)
        found = {token for token in by_text if self._types[token] == _CONTROL}
        return sorted(found | {token for token in stated if token is not None})

    def suppressed_tokens(self) -> list[int]:
        """Returns the tokens that are not to be generated."""
        stated = self._settings.array("suppress_tokens", int, [])
        return [token for token in stated if 0 <= token < len(self._tokens)]

    def _token_id(self, name: str) -> int | None:
        """Like llama.cpp, this takes an id beyond the vocabulary as no token."""
        usual = -1 if self._pre_tokenizer or self._is_gemma4 else _SENTENCEPIECE_IDS.get(name, -1)
        token = self._settings.get(f"{name}_token_id", int, usual)
        return token if 0 <= token < len(self._tokens) else None

    def _chat_templates(self) -> str | list[Json] | None:
        default = self._metadata.optional("tokenizer.chat_template", str)
        names = self._metadata.array("tokenizer.chat_templates", str, [])
        if not names:
            return default
        named = {name: self._metadata.get(f"tokenizer.chat_template.{name}", str) for name in names}
        named |= {"default": default} if default else {}
        return [{"name": name, "template": template} for name, template in sorted(named.items())]

    def _added_tokens(self) -> list[Json]:
        """Returns the tokens that are cut out of a text before anything else."""
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return [
            {"id": token, "content": text, "special": kind != _USER_DEFINED, **flags}
            for token, (text, kind) in enumerate(zip(self._tokens, self._types, strict=False))
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and text and self._ids[text] == token
        ]

    def _frame(self) -> Json:
        """Returns the step that puts BOS and EOS around a text."""
        special = {}

        def added(name: str, default: bool) -> list[Json]:
            token = self._token_id(name)
            is_forced = self._is_gemma4 and name == "bos"  # as in llama.cpp, for early files
            is_added = is_forced or self._settings.get(f"add_{name}_token", bool, default)
            if not is_added or token is None:
                return []
            text = self._tokens[token]
            special[text] = {"id": text, "ids": [token], "tokens": [text]}
            return [{"SpecialToken": {"id": text, "type_id": 0}}]

        kind = self._pre_tokenizer
        before, after = added("bos", kind.adds_bos if kind else True), added("eos", False)
        first, second = ([*before, {"Sequence": {"id": id_, "type_id": 0}}, *after] for id_ in "AB")
        return {
            "type": "TemplateProcessing",
            "single": first,
            "pair": first + second,
            "special_tokens": special,
        }

    def _byte_level(self, kind: PreTokenizer) -> Json:
        nfc = self._settings.get("normalizer.nfc", bool, kind.nfc)
        splits = [
            {"type": "Split", "pattern": {"Regex": each}, "behavior": "Isolated", "invert": False}
            for each in kind.patterns
        ]
        flags = dict.fromkeys(("add_prefix_space", "trim_offsets", "use_regex"), False)
        spelling = {"type": "ByteLevel", **flags}
        return {
            "normalizer": {"type": "NFC"} if nfc else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, spelling]},
            "model": {"merges": self._stated_merges(), "ignore_merges": kind.ignore_merges},
            "decoder": spelling,
        }

    def _sentencepiece(self) -> Json:
        """Unless the file has a scheme, a space goes before a text and after each special token."""
        has_prefix = self._settings.get("add_space_prefix", bool, not self._is_gemma4)
        scheme = self._settings.optional("metaspace.prepend_scheme", str)
        normalizers: list[Json] = []
        metaspace = None
        if self._settings.get("normalizer.nfc", bool, False):
            normalizers.append({"type": "NFC"})
        if scheme:
            has_prefix = scheme != "never"
            metaspace = {"type": "Metaspace", "replacement": _SPACE, "split": False}
            metaspace |= {"prepend_scheme": scheme}
        else:
            normalizers += [{"type": "Prepend", "prepend": _SPACE}] * has_prefix
            normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": _SPACE})
        decoders = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix,
        ]
        unknown = self._tokens[self._types.index(_UNKNOWN)] if _UNKNOWN in self._types else None
        model = {"unk_token": unknown, "byte_fallback": True, "fuse_unk": True}
        merges = self._stated_merges() if self._is_gemma4 else self._implied_merges()
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": metaspace,
            "model": model | {"merges": merges},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _stated_merges(self) -> list[list[str]]:
        return [merge.split(" ") for merge in self._settings.array("merges", str)]

    def _implied_merges(self) -> list[tuple[str, str]]:
        """SentencePiece joins any two pieces that make a third, the best-scoring first."""
        scores = self._settings.array("scores", float)
        if len(scores) < len(self._tokens):
            raise self._settings.error("scores", "does not have a value for each token")
        pieces = {text: token for text, token in self._ids.items() if self._types[token] == _NORMAL}
        merges = sorted(
            (-scores[token], token, -cut, text[:cut], text[cut:])
            for text, token in pieces.items()
            for cut in range(1, len(text))
            if text[:cut] in pieces and text[cut:] in pieces
        )
        return [(left, right) for *_, left, right in merges]


def _byte_level_kind(settings: Metadata, architecture: str) -> PreTokenizer | None:
    """Returns the pre-tokenizer of a byte-level vocabulary, or None for SentencePiece's kind."""
    model = settings.get("model", str)
    if model in ("llama", "gemma4"):
        return None
    if model != "gpt2":
        raise settings.error(
            "model", f"= {model!r} is not supported. These are: gemma4, gpt2, llama"
        )
    if (name := settings.get("pre", str, "default")) == "default":
        raise settings.error(
            "pre", "does not say how text is cut into words. Convert the model again"
        )
    if not (kind := pre_tokenizer(name, architecture)):
        known = ", ".join(sorted(PRE_TOKENIZERS))
        raise settings.error("pre", f"= {name!r} is not supported. These are: {known}")
    return kind
