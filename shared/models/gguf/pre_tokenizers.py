"""How each kind of byte-level vocabulary cuts text before merging.

A GGUF file has only a name for this, in tokenizer.ggml.pre. The patterns are those of the
publishers' tokenizers.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Each splits the pieces that the earlier ones have made.
    ignore_merges: bool = False  # whether a piece that is in the vocabulary is taken whole
    nfc: bool = False  # whether text is normalised, unless the file says
    adds_bos: bool = False  # unless the file says


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _words(number: str, letters: str = r"\p{L}") -> str:
    """GPT-4's pattern, with any pattern for numbers and any classes of letters."""
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_CONTRACTION}|{_BEFORE_WORD}[{letters}]+|{number}|{others}|{_SPACES}"


def _cased_words(number: str, ending: str = "", only: str = "", after_marks: str = "/") -> str:
    """GPT-4o's pattern, which also cuts before a capital. `only` narrows what a letter is."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]"
    words = f"{_BEFORE_WORD}{upper}*{lower}+{ending}|{_BEFORE_WORD}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*|{_SPACES}"


_KIMI = r"\p{Han}+|" + _cased_words(_THREE_DIGITS, f"{_CONTRACTION}?", r"&&[^\p{Han}]", "")
_IDEOGRAPHS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# DeepSeek's list of the letters that have a case.
_CASED = (
    "A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af"
    "\u0370-\u0373\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1"
    "\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd"
    "\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec"
    "\u1ff2-\u1ff4\u1ff6-\u1ffc\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128"
    "\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b"
    "\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787"
    "\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2"
    "\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_CASED}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _IDEOGRAPHS,
    _DIGIT,
)
_DEEPSEEK_CODER = r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPHS, _DIGIT
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)

_KINDS = {
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-v3 joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "dbrx smaug-bpe": PreTokenizer((_words(_THREE_DIGITS),)),
    "glm4": PreTokenizer((_words(_THREE_DIGITS),), ignore_merges=True),
    "gpt-2 gigachat granite-docling mellum": PreTokenizer((_GPT2,)),
    "gpt-4o kanana2 llama4": PreTokenizer(
        (_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),), ignore_merges=True
    ),
    "kimi-k2": PreTokenizer((_KIMI,), ignore_merges=True),
    "llama-bpe llama-v3 llama3": PreTokenizer(
        (_words(_THREE_DIGITS),), ignore_merges=True, adds_bos=True
    ),
    "minimax-m2": PreTokenizer((_cased_words(_THREE_DIGITS, f"{_CONTRACTION}?"),), nfc=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((_words(_DIGIT),), nfc=True),
    "qwen35": PreTokenizer((_words(_DIGIT, r"\p{L}\p{M}"),), nfc=True),
    "refact smollm starcoder": PreTokenizer((_DIGIT, _GPT2)),
    "tekken pixtral": PreTokenizer((_cased_words(_DIGIT),), ignore_merges=True, adds_bos=True),
}
PRE_TOKENIZERS = {name: kind for names, kind in _KINDS.items() for name in names.split()}


def pre_tokenizer(name: str, architecture: str) -> PreTokenizer | None:
    """The converter names a tokenizer by its tokens for one text, which does not tell Granite's
    from Refact's. Granite's does not cut digits out first, which shows after two spaces."""
    if name == "refact" and architecture.startswith("granite"):
        return PRE_TOKENIZERS["gpt-2"]
    return PRE_TOKENIZERS.get(name)
