"""Elementary functions for a model's tables. The last bits of the platform's own differ between
machines, and those of decimal arithmetic do not."""

from decimal import Context, Decimal

_DIGITS = Context(prec=25)


def exp(x: float) -> float:
    return float(_DIGITS.exp(Decimal(x)))


def log(x: float) -> float:
    return float(_DIGITS.ln(Decimal(x)))


def power(base: float, exponent: float) -> float:
    return float(_DIGITS.power(Decimal(base), Decimal(exponent)))
