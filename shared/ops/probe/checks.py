"""Judges a back end by the probe's cases."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
import torch
import xxhash
from torch import Tensor

from baton.shared.ops.encodings.base import Encoding
from baton.shared.ops.interface import Backend
from baton.shared.ops.probe import attention, matrices, rowwise
from baton.shared.ops.probe.trial import Case

CASES = [*matrices.CASES, *attention.CASES, *rowwise.CASES]
EXACT_CASES = [case for case in CASES if case.exact]
DIGESTS_FILE = Path(__file__).with_name("digests.json")  # scripts/record_digests.py writes it.


class Digests(msgspec.Struct):
    """The expected bits of each exact case, for one `VERSION` of shared/engine/numerics.py."""

    version: int
    cases: dict[str, str]


def stored_digests() -> Digests:
    return msgspec.json.decode(DIGESTS_FILE.read_bytes(), type=Digests)


def short_form(encodings: Iterable[Encoding]) -> list[Case]:
    """Returns the main operations' exact cases, and those for a model's matrices."""
    kinds = set(map(matrices.kind_of, encodings))
    return [
        case
        for case in EXACT_CASES
        if case.short or (case.encoding and matrices.kind_of(case.encoding) in kinds)
    ]


def digest(results: Sequence[Tensor]) -> str:
    """Hashes a case's results. The sign of a zero is left out, because it changes no answer."""
    state = xxhash.xxh3_64()
    for each in results:
        plain = torch.where(each == 0, 0, each).contiguous()
        state.update(f"{each.dtype} {list(each.shape)}".encode())
        state.update(plain.view(torch.uint8).numpy().tobytes())
    return state.hexdigest()


def wrong_bits(backend: Backend, cases: Iterable[Case] = EXACT_CASES) -> dict[str, str]:
    """Returns the names of the cases whose bits are not the expected ones, with their digests."""
    expected = stored_digests().cases
    found = {case.name: digest(case.results(backend)) for case in cases}
    return {name: own for name, own in found.items() if own != expected[name]}


def are_close(results: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Whether results differ by no more than other roundings can explain. Those can also change a
    few integers, such as a choice between two keys that are nearly tied."""

    def is_close(got: Tensor, wanted: Tensor) -> bool:
        if got.shape != wanted.shape:
            return False
        if not wanted.is_floating_point():
            return bool((got != wanted).float().mean() <= 0.1)
        return bool((got.double() - wanted.double()).norm() <= 0.05 * wanted.double().norm())

    return all(is_close(*pair) for pair in zip(results, expected, strict=True))
