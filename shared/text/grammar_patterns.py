"""Turns a schema's `pattern`, which searches a string's value, into a regex for its whole text."""

import re

from llguidance import regex_to_lark

_HEX = "[0-9a-fA-F]"
_PAIR = rf"\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}"
JSON_CHARACTER = (
    r'[^"\\\x00-\x1F]|\\["\\\/bfnrt]'
    rf"|\\u([0-9a-ce-fA-CE-F]{_HEX}{{3}}|[dD][0-7]{_HEX}{{2}})|{_PAIR}"
)
_ESCAPE_BEYOND_ASCII = (
    rf"\\u(00[89a-fA-F]{_HEX}|0[1-9a-fA-F]{_HEX}{{2}}|[1-9a-ce-fA-CE-F]{_HEX}{{3}}"
    rf"|[dD][0-7]{_HEX}{{2}})|{_PAIR}"
)
_SHORT_ESCAPES = dict(zip('"\\/\b\f\n\r\t', ('"', r"\\", r"\/", *"bfnrt"), strict=True))

_CLASS = r"\[(?:\\.|[^]\\])*]"
_ESCAPE = rf"\\[pPux]\{{[^}}]*}}|\\[pP].|\\u{_HEX}{{4}}|\\x{_HEX}{{2}}|\\."
_CLASS_OR_ESCAPE = re.compile(f"{_CLASS}|{_ESCAPE}", re.DOTALL)
# The group `one` is a piece that matches one character. The others only structure the pattern.
_PIECE = re.compile(rf"\(\?:|\{{[0-9,]+}}|[()|*+?]|(?P<one>{_CLASS}|{_ESCAPE}|.)", re.DOTALL)
_MAY_LEAVE_ASCII = re.compile(r"\A\[\^|\\[sSDWpPux]|[^\x00-\x7F]")


def with_any_letters(pattern: str) -> str:
    r"""Lets `\w` match beyond ASCII. It does so in pydantic and Python, but not in JavaScript."""
    return _CLASS_OR_ESCAPE.sub(
        lambda found: rf"(?:{found[0]}|[^\x00-\x7F])" if r"\w" in found[0] else found[0], pattern
    )


def bare_search(pattern: str) -> str | None:
    """A regex for the texts that contain a match. None if anchors hold for a part of it only."""
    if not (anchored := _without_anchors(pattern)):
        return None
    starts, inner, ends = anchored
    anything = "(?s:.*)"
    return f"/{anything * (not starts)}({regex_to_lark(inner, 'dw')}){anything * (not ends)}/"


def quoted_search(pattern: str) -> str | None:
    """A regex for the JSON strings that contain a match, written with any escapes. llguidance's own
    rule allows only those that JSON demands. Where a character beyond ASCII may stand, so may the
    escape of any such one. None for inner anchors, flags, look-arounds and nested classes."""
    anchored = _without_anchors(pattern)
    is_nested = any("[" in re.sub(r"\\.", "", each)[1:] for each in re.findall(_CLASS, pattern))
    if not anchored or is_nested or re.search(r"\(\?[^:]", pattern):
        return None
    starts, inner, ends = anchored
    inner = _PIECE.sub(lambda found: _quoted(found[0]) if found["one"] else found[0], inner)
    anything = f"({JSON_CHARACTER})*"
    return f'/"{anything * (not starts)}({inner}){anything * (not ends)}"/'


def _without_anchors(pattern: str) -> tuple[bool, str, bool] | None:
    """Whether it holds from the start, what it matches, and whether it holds to the end."""
    outline = _CLASS_OR_ESCAPE.sub("x", pattern)
    starts, ends = outline.startswith("^"), outline.endswith("$")
    depth = 0
    for character in outline[starts : len(outline) - ends]:
        depth += (character == "(") - (character == ")")
        if character in "^$" or (character == "|" and depth == 0 and (starts or ends)):
            return None
    return starts, pattern[starts : len(pattern) - ends], ends


def _quoted(piece: str) -> str:
    """A regex for the ways in which a JSON string holds a character that `piece` matches."""
    if piece.isascii() and piece.isalnum():
        return piece
    if len(piece) == 1:
        piece = r"[^\n]" if piece == "." else re.escape(piece)
    options = [rf'[{regex_to_lark(piece, "dw")}&&[^"\\\x00-\x1F]]']
    matched = _punctuation_in(piece)
    options += [rf"\\{letter}" for each, letter in _SHORT_ESCAPES.items() if each in matched]
    if matched:
        options.append(rf"\\u00(?i:{'|'.join(f'{ord(each):02x}' for each in matched)})")
    if _MAY_LEAVE_ASCII.search(piece):
        options.append(_ESCAPE_BEYOND_ASCII)
    return f"({'|'.join(options)})"


def _punctuation_in(piece: str) -> list[str]:
    r"""The ASCII characters that it matches, besides letters and digits. If Python cannot read it,
    as with `\p{L}`, they all count."""
    candidates = [each for each in map(chr, range(128)) if not each.isalnum()]
    try:
        return list(filter(re.compile(piece).fullmatch, candidates))
    except re.error:
        return candidates
