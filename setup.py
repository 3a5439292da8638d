"""Builds csrc/ once for each instruction set. Everything else is in pyproject.toml.

Each instruction set is a library of its own, because a linker may merge inline functions that were
compiled for different processors, and so put AVX-512 into the portable path.
"""

import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

FLAGS = ["-std=c++20", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]
FLAGS += ["-fno-strict-aliasing", "-fno-wrapv", "-pthread"]
FLAGS += os.environ.get("BATON_CXXFLAGS", "").split()  # Unlike CXXFLAGS, these come last.
TARGETS: dict[str, list[str]] = {"portable": []}
VNNI = [f"-mavx512{part}" for part in ("f", "bw", "vl", "dq", "vnni")]
if platform.machine() == "x86_64":
    TARGETS["avx2"] = ["-mavx2", "-mfma", "-mf16c", "-mprfchw"]
    TARGETS["avxvnni"] = [*TARGETS["avx2"], "-mavxvnni"]
    TARGETS["avx512vnni"] = [*TARGETS["avx2"], *VNNI]
    TARGETS["avx512"] = [*TARGETS["avx512vnni"], "-mavx512bf16"]
elif platform.machine() == "aarch64":
    # GCC's first scheduling pass, which is off on x86, makes the register blocks spill.
    TARGETS["portable"] = ["-fno-schedule-insns"]
    TARGETS["dotprod"] = [*TARGETS["portable"], "-march=armv8.2-a+dotprod"]
    TARGETS["i8mm"] = [*TARGETS["portable"], "-march=armv8.2-a+dotprod+i8mm"]
if chosen := os.environ.get("BATON_BUILD_KERNELS", "").replace(",", " ").split():
    if unknown := set(chosen) - TARGETS.keys():
        sys.exit(f"BATON_BUILD_KERNELS has {min(unknown)}. Choose among {', '.join(TARGETS)}.")
    # The portable kernels tell which others a processor runs.
    TARGETS = {name: TARGETS[name] for name in ("portable", *chosen)}


class BuildKernels(build_ext):
    """Builds the libraries in parallel. A failure is only a warning, since torch can stand in."""

    def build_extensions(self) -> None:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(self.build_or_warn, self.extensions))

    def build_or_warn(self, extension: Extension) -> None:
        builder = copy(self)  # The libraries share sources, so each needs its own object folder.
        builder.build_temp = os.path.join(self.build_temp, extension.name)
        try:
            builder.build_extension(extension)
        except (CCompilerError, ExecError, PlatformError, OSError) as error:
            print(
                f"\nWARNING: {extension.name} was NOT BUILT: {error}\n"
                "Without its native kernels Baton falls back to the much slower torch back end.\n"
                "Install a C++20 compiler and install Baton again.\n",
                file=sys.stderr,
            )


setup(
    cmdclass={"build_ext": BuildKernels},
    ext_modules=[
        Extension(
            f"baton.shared.ops.native._{name}",
            sources=sorted(glob("csrc/*.cpp")),
            depends=sorted(glob("csrc/*.h")),
            extra_compile_args=FLAGS + flags,
            extra_link_args=["-pthread"],
            language="c++",
            optional=True,
        )
        for name, flags in TARGETS.items()
    ],
)
