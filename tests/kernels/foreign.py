"""Stands in for the native module, and runs its programs in driver.cpp as another compiler built it.

A struct is the tuple of its fields in kernels/csrc/ops.h. Arrays are copied to a file that both sides map.
"""

import enum
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from baton_kernels.cpu import _native, grouped_panels, lowering, runner
from tests.paths import ROOT

SOURCES = ROOT / "kernels" / "csrc"
OPS = [
    "Embed",
    "Angles",
    "Linear",
    "Elementwise",
    "NormRope",
    "CacheWrite",
    "Attention",
    "Concat",
    "Conv",
    "Scan",
    "Route",
    "Experts",
    "AllGather",
    "Outputs",
]
STRUCTS = ["Norm", "Activation", "Rotation", "Heads", "Bounds", "Matrix", "Grouping"]


class Toolchain(NamedTuple):
    compiler: str
    flags: tuple[str, ...] = ()
    processor: str | None = None
    emulator: tuple[str, ...] = ()

    @property
    def missing(self):
        return [name for name in ("cmake", self.compiler, *self.emulator[:1]) if not shutil.which(name)]

    def build(self, folder):
        """Returns the command that runs the driver."""
        settings = {"CXX_COMPILER": self.compiler, "BUILD_TYPE": "Release", "CXX_FLAGS": " ".join(self.flags)}
        if self.processor:
            settings |= {"SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": self.processor}
        driver = [Path(__file__).with_name("driver.cpp"), "libbaton_core.a", "-o", "driver"]
        for command in (
            ["cmake", SOURCES, *(f"-DCMAKE_{name}={value}" for name, value in settings.items())],
            ["cmake", "--build", ".", "--parallel", "2"],
            [self.compiler, "-std=c++20", "-pthread", *self.flags, "-I", SOURCES, *driver],
        ):
            subprocess.run(command, cwd=folder, check=True)
        return [*self.emulator, folder / "driver"]


ARM = Toolchain("aarch64-linux-gnu-g++", ("-static",), "aarch64", ("qemu-aarch64",))
CLANG = Toolchain("clang++", ("-DMODEL_AMX",) * (platform.machine() == "x86_64"))
CLANG_ARM = ARM._replace(compiler="clang++", flags=("-static", "--target=aarch64-linux-gnu"))


def _struct(name):
    return type(name, (tuple,), {"__new__": lambda kind, *fields: tuple.__new__(kind, fields)})


def _rows(array=None):
    return () if array is None else (array, array.shape[1], array.strides[0] // 4)


def _root(array):
    return _root(array.base) if isinstance(array.base, np.ndarray) else array


class Program:
    def __init__(self, command, isa, ops, ops_for_cache, logits, bounds, threads):
        self._places, self._size, self._logits = {}, 0, logits[0]
        words = list(self._words(isa.encode()))
        words += [
            len(ops),
            *(word for op in ops for word in (OPS.index(type(op).__name__), *self._words(op))),
        ]
        words += [word for value in (ops_for_cache, logits, bounds, threads) for word in self._words(value)]
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._memory = np.memmap(self._file.name, np.uint8, "w+", shape=self._size)
        for root, place in self._places.values():
            if root.view(np.uint8).any():
                self._memory[place : place + root.nbytes] = root.view(np.uint8).ravel()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._driver = subprocess.Popen([*command, self._file.name], text=True, **pipes)
        print(*words, file=self._driver.stdin, flush=True)

    def _offset(self, array):
        root = _root(array)
        if id(root) not in self._places:
            self._places[id(root)] = root, self._size
            self._size += -(-root.nbytes // 4096) * 4096
        return self._places[id(root)][1] + array.ctypes.data - root.ctypes.data

    def _words(self, value):
        if isinstance(value, np.ndarray):
            yield self._offset(value)
        elif value is None or isinstance(value, bool | enum.Enum):
            yield -1 if value is None else int(getattr(value, "value", value))
        elif isinstance(value, int | float):
            yield value
        else:
            yield len(value)
            for part in value:
                yield from self._words(part)

    def run(self, chunks, sampling):
        print(*self._words(chunks), *self._words(sampling), file=self._driver.stdin, flush=True)
        results = []
        for _ in sampling:
            token, logprob, rank, *top = self._driver.stdout.readline().split()
            pairs = tuple(zip(map(int, top[::2]), map(float, top[1::2]), strict=True))
            results.append((int(token), float(logprob), pairs, int(rank)))
        broken = [word == "1" for word in self._driver.stdout.readline().split()]
        assert len(broken) == len(chunks), "the driver has ended"
        logits, rows = self._logits, sum(chunk.outputs for chunk in chunks)
        logits[:rows] = np.ndarray(
            logits.shape, np.float32, self._memory, self._offset(logits), logits.strides
        )[:rows]
        return results, broken

    def share_cores(self, *claim):
        """It takes what it gets."""

    def cores_contended(self):
        return False

    def __del__(self):
        self._driver.communicate()


def use(command, isa, monkeypatch, *, dot_product=False):
    """From now on the cpu back end runs in the driver."""

    class Native:
        Type, Number, ActivationKind = _native.Type, _native.Number, _native.ActivationKind

    replaced = {name: _struct(name) for name in OPS + STRUCTS} | {
        "Rows": _rows,
        "Vector": lambda values=None: () if values is None else (values, len(values)),
        "Cache": lambda layer, *rest: (layer, layer.strides[0], *rest),
        "State": lambda pool, *rest: (pool, pool.strides[0], *rest),
        "Program": lambda *arguments: Program(command, *arguments),
        "instruction_sets": lambda: [isa],
        "search": lambda isa, *arguments: _native.search("portable", *arguments),
        "has_dot_product": lambda isa: dot_product,
    }
    for name, value in replaced.items():
        setattr(Native, name, value)
    for module in (grouped_panels, lowering, runner):
        monkeypatch.setattr(module, "_native", Native)
    for name in ("Rows", "Vector"):
        monkeypatch.setattr(lowering, name, replaced[name])
