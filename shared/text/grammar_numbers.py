"""Spells the JSON numbers within two bounds as one terminal, exactly at any size.

A bounded number may be written in plain decimals, or with an exponent after a single leading digit
that is not zero, as programs write it.
"""

from decimal import Decimal

from baton.shared.text.grammar_schema import Bound

_WHOLE, _FRACTION = "(0|[1-9][0-9]*)", r"(\.[0-9]+)?"
_ANY = f"/-?{_WHOLE}{_FRACTION}([eE][+-]?[0-9]+)?/"
_REAL = f"/{_WHOLE}{_FRACTION}|[1-9]{_FRACTION}[eE][+-]?[0-9]+/"
_INTEGER = rf"/{_WHOLE}(\.0+)?|[1-9](\.0+)?[eE]\+?[0-9]+/"


def number_terminal(integer: bool, low: Bound | None, high: Bound | None) -> str:
    if not (integer or low or high):
        return _ANY
    form = _INTEGER if integer else _REAL
    signed = ("", _sizes(form, low, high)), ('"-" ', _sizes(form, _negated(high), _negated(low)))
    return " | ".join(f"{sign}({sizes})" for sign, sizes in signed if sizes)


def _negated(bound: Bound | None) -> Bound | None:
    return bound and Bound(bound.value.copy_negate(), bound.exclusive)


def _sizes(form: str, low: Bound | None, high: Bound | None) -> str | None:
    """The numbers without a sign that lie within the bounds, or None if the bounds are negative."""
    if high and (high.value < 0 or (high.value == 0 and high.exclusive)):
        return None
    if low and (low.value > 0 or (low.value == 0 and low.exclusive)):
        form += f" & /{_beyond(low.value.copy_abs(), not low.exclusive)}/"
    if high:
        form += f" & ~/{_beyond(high.value.copy_abs(), high.exclusive)}/"
    return form


def _beyond(bound: Decimal, or_equal: bool) -> str:
    """A regex for the numbers above `bound`, in either notation."""
    whole, _, fraction = f"{bound:f}".partition(".")
    plain = _decimals_beyond(whole, fraction, or_equal)
    if not bound:
        return f"{plain}|.*[eE].*"
    digits, power = (whole + fraction).lstrip("0"), bound.adjusted()
    if power >= 0:
        same = rf"\+?0*{power}" if power else "[+-]?0+"
        larger = rf"\+?0*({_whole_above(str(power))})"
    else:
        same = f"-0*{-power}"
        larger = rf"\+?[0-9]+|-0*({'|'.join(map(str, range(-power)))})"
    leading = _decimals_beyond(digits[0], digits[1:], or_equal)
    return f"{plain}|[0-9.]+[eE]({larger})|({leading})[eE]{same}"


def _decimals_beyond(whole: str, fraction: str, or_equal: bool) -> str:
    fraction = fraction.rstrip("0")
    later = [f"{start}[0-9]*" for start in _first_larger_digits(fraction)]
    later.append(f"{fraction}0*[1-9][0-9]*")
    options = [f"({_whole_above(whole)}){_FRACTION}", rf"{whole}\.({'|'.join(later)})"]
    if or_equal:
        options.append(rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?")
    return "|".join(options)


def _whole_above(digits: str) -> str:
    starts = _first_larger_digits(digits)
    as_long = (f"{start}[0-9]{{{len(digits) - start.index('[') - 1}}}" for start in starts)
    return "|".join([f"[1-9][0-9]{{{len(digits)},}}", *as_long])


def _first_larger_digits(digits: str) -> list[str]:
    """Regexes for the ways to agree with `digits` up to a digit that is larger."""
    return [f"{digits[:at]}[{int(d) + 1}-9]" for at, d in enumerate(digits) if d != "9"]
