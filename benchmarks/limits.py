"""This machine's roofline: its memory bandwidth and peak arithmetic, measured by roofline.cpp."""

import atexit
import functools
import os
import re
import shutil
import subprocess
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path

from baton.shared.machine import usable_cores
from baton.shared.ops.encodings.codes import Codes
from baton.shared.ops.encodings.floats import Floats
from baton.shared.ops.interface import Matrices

# These flags take from the processor what the narrower kernels do not use.
_NARROWER = {
    "avx512vnni": ["-mno-avx512bf16"],
    "avxvnni": ["-mno-avx512f"],
    "avx2": ["-march=haswell"],
}


@functools.cache
def _roofline_program(kernels: str) -> Path:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    source, program = Path(__file__).with_name("roofline.cpp"), Path(folder, "roofline")
    flags = "-O2", "-march=native", *_NARROWER.get(kernels, ()), "-pthread"
    subprocess.check_call([os.environ.get("CXX", "c++"), *flags, source, "-o", program])
    return program


@dataclass(frozen=True)
class Limits:
    """Bytes read and operations done in a second, on all cores."""

    read: float
    bf16: float
    int8: float
    narrow: float  # with codes of fewer than 8 bits

    @classmethod
    def measure(cls, kernels: str = "auto") -> "Limits":
        """Uses the instructions of those kernels. The portable ones count as having all."""
        program = _roofline_program(kernels)
        output = subprocess.check_output([program, str(usable_cores())], text=True)
        figures = re.findall(r"(?:read|bf16|int8|narrow) ([\d.]+)", output)
        return cls(*(1e9 * float(each) for each in figures))

    def best(self, other: "Limits") -> "Limits":
        """Returns the higher of each limit. A busy machine lowers a measurement, which would
        flatter whatever is compared with it."""
        return Limits(*map(max, astuple(self), astuple(other)))

    def __str__(self) -> str:
        arithmetic = f"{self.bf16 / 1e9:.0f} Gop/s in bf16, {self.int8 / 1e9:.0f} in int8"
        return f"Roofline: {self.read / 1e9:.1f} GB/s, {arithmetic}"

    def product(self, matrices: Matrices, rows: float, used: float = 1) -> tuple[float, float]:
        """Returns the seconds to compute `rows` products, and those to read `used` of the
        matrices."""
        form = matrices.format
        rate = self.bf16 if isinstance(form.encoding, Floats) else self.int8
        if isinstance(form.encoding, Codes) and form.encoding.bits < 8:
            rate = self.narrow
        return 2 * rows * form.rows * form.inputs / rate, used * form.size / self.read


def binding(*parts: tuple[float, float]) -> float:
    """Returns the least seconds for all parts, if arithmetic and reading overlapped perfectly."""
    return max(map(sum, zip(*parts, strict=True)))
