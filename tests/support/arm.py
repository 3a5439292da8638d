"""Cross-compiles the Arm kernels, and makes a back end that runs them under qemu."""

import ctypes
import os
import runpy
import struct
import subprocess
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from unittest import mock

import torch

from baton.shared.ops.native import library
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.ops.native.library import ArrayTable, KernelCalls, Step
from baton.shared.ops.native.tuning import OPPOSITE

ROOT = Path(__file__).parents[2]
COMPILER, OBJDUMP, QEMU = "aarch64-linux-gnu-g++", "aarch64-linux-gnu-objdump", "qemu-aarch64"


def output_of(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def arm_extensions():
    """Returns what setup.py would build on Arm, by instruction set."""
    with (
        chdir(ROOT),
        mock.patch("platform.machine", return_value="aarch64"),
        mock.patch("setuptools.setup") as setup,
    ):
        runpy.run_path("setup.py")
    extensions = setup.call_args.kwargs["ext_modules"]
    return {each.name.rpartition("._")[2]: each for each in extensions}


def build_drivers(folder, names, extra_flags):
    """Returns a program for each instruction set. A source that multiplies no bytes is the same in
    all of them, so it is compiled once, with the portable kernels' flags."""
    extensions = arm_extensions()
    sources = [*extensions["portable"].sources, "tests/support/arm_driver.cpp"]

    def compile_one(job):
        name, source = job
        flags, out = extensions[name].extra_compile_args, folder / f"{name}-{Path(source).stem}.o"
        output_of(COMPILER, *flags, *extra_flags, "-Icsrc", "-c", source, "-o", out)
        return out

    own = {
        each
        for each in sources
        if "dot_int8.h" in output_of(COMPILER, "-std=c++20", "-Icsrc", "-MM", each)
    }
    jobs = {name: [(name if s in own else "portable", s) for s in sources] for name in names}
    distinct = sorted({job for each in jobs.values() for job in each}, key=lambda j: j[1])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = dict(zip(distinct, pool.map(compile_one, distinct), strict=True))
    for name in names:
        parts = map(objects.get, jobs[name])
        output_of(COMPILER, "-static", "-pthread", *parts, "-o", folder / name)
    return {name: folder / name for name in names}


class _Image:
    """A copy of all the memory of one kernel call, as arm_driver.cpp takes it."""

    def __init__(self, step, values):
        arguments = (library._Argument * len(values))(*map(library._argument, values))
        self.data = bytearray(step) + bytearray(arguments)
        self.pointers, self._blocks = array("Q"), {}
        for name in library._ARRAYS:
            if getattr(step, name):
                self._move(getattr(Step, name).offset, getattr(step.batch, name))
        for number, value in enumerate(values):
            if isinstance(value, ArrayTable | torch.Tensor):
                place = ctypes.sizeof(step) + number * ctypes.sizeof(library._Argument)
                self._move(place, value.values if isinstance(value, ArrayTable) else value)

    def _move(self, place, owner):
        """Copies the memory of `owner`, and makes the pointer at `place` an offset into it."""
        if isinstance(owner, array):
            start, size = owner.buffer_info()[0], len(owner) * owner.itemsize
        else:
            start, size = owner.untyped_storage().data_ptr(), owner.untyped_storage().nbytes()
        if (start, size) not in self._blocks:
            self.data += bytes(-len(self.data) % 64)
            self._blocks[start, size] = len(self.data)
            self.data += ctypes.string_at(start, size)
        (address,) = struct.unpack_from("Q", self.data, place)
        struct.pack_into("Q", self.data, place, self._blocks[start, size] + address - start)
        self.pointers.append(place)

    def write_back(self, after):
        for (start, size), at in self._blocks.items():
            if (block := after[at : at + size]) != self.data[at : at + size]:
                ctypes.memmove(start, block, size)


class _Calls(KernelCalls):
    def __init__(self, run_one):
        self._run_one, self._calls = run_one, []

    def add(self, kernel, *values):
        self._calls.append((kernel, values))

    def run(self, step):
        for kernel, values in self._calls:
            self._run_one(kernel, step, values)


class _EmulatedLibrary:
    """Has the methods of `Library`."""

    def __init__(self, process):
        self._process, self._threads, self.tuning = process, 1, OPPOSITE

    def set_threads(self, threads):
        self._threads = threads

    def new_calls(self):
        return _Calls(self._run)

    def call(self, kernel, rows, *values):
        self._run(kernel, Step(rows), values)

    def _run(self, kernel, step, values):
        image = _Image(step, values)
        counts = self._threads, len(values), len(image.pointers), len(image.data)
        header = struct.pack("32s4Q", kernel.encode(), *counts)
        self._process.stdin.write(header + image.pointers.tobytes() + image.data)
        self._process.stdin.flush()
        after = self._process.stdout.read(len(image.data))
        assert len(after) == len(image.data), f"{kernel} ended with {self._process.wait()}"
        image.write_back(after)
        step.rows = Step.from_buffer_copy(after).rows


class EmulatedBackend(NativeBackend):
    """A context manager, within which the kernels of `driver` run on qemu's model `cpu`."""

    def __init__(self, driver, cpu):
        self.name, self._command = driver.name, [QEMU, "-cpu", cpu, driver]

    def __enter__(self):
        def with_batch(batch, step_of=Step.of):  # A step does not know its arrays' lengths.
            step = step_of(batch)
            step.batch = batch
            return step

        self._patch = mock.patch.object(Step, "of", with_batch)
        self._patch.start()
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe)
        self._library = _EmulatedLibrary(self._process)
        return self

    def __exit__(self, *_):
        self._patch.stop()
        self._process.kill()
        self._process.communicate()
