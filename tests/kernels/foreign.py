"""Stands in for the native module, and runs its programs in driver.cpp as another compiler built it.

A struct is the tuple of its fields in kernels/csrc/ops.h. Arrays lie in a file that both sides map.
"""

import enum
import mmap
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from baton_kernels.cpu import (
    _native,
    decoder_lowering,
    encoder_lowering,
    grouped_panels,
    lowering,
    memory,
    self_test,
)
from tests.paths import ROOT

SOURCES = ROOT / "kernels" / "csrc"
OPS = [
    "Embed",
    "Angles",
    "Linear",
    "AddLora",
    "LayerNorm",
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
    "UseRows",
    "Outputs",
    "Pool",
    "Splice",
    "Replaced",
]
STRUCTS = ["Norm", "Activation", "Rotation", "Heads", "Bounds", "EncoderBounds", "Matrix", "Grouping", "Lora"]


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


def _chunk(chunk):
    images = [(at, len(rows), rows.ravel().tolist()) for at, rows in chunk.images]
    positions = [] if chunk.rope_positions is None else chunk.rope_positions.ravel().tolist()
    return chunk._replace(images=images, rope_positions=positions)


def _root(array):
    return _root(array.base) if isinstance(array.base, np.ndarray) else array


class SharedMemory:
    """The file that a driver maps. What Python or the driver may write later is allocated in it."""

    def __init__(self):
        self.file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._places, self._size = {}, 0

    def zeros(self, size):
        place, pages = self._size, size // mmap.ALLOCATIONGRANULARITY + 1
        self._size += pages * mmap.ALLOCATIONGRANULARITY
        self.file.truncate(self._size)
        root = np.frombuffer(mmap.mmap(self.file.fileno(), self._size - place, offset=place), np.uint8)
        self._places[id(root)] = root, place
        return root[:size]

    def offset(self, array):
        """An array that lies elsewhere is a constant, and is copied."""
        root = _root(array)
        if id(root) not in self._places:
            self._places[id(root)] = root, self._size
            self.zeros(root.nbytes)[:] = root.view(np.uint8).ravel()
        return self._places[id(root)][1] + array.ctypes.data - root.ctypes.data


class Program:
    def __init__(self, command, shared, isa, ops, *rest):
        self._shared = shared
        words = list(self._words(isa.encode()))
        words += [
            len(ops),
            *(word for op in ops for word in (OPS.index(type(op).__name__), *self._words(op))),
        ]
        words += [word for value in rest for word in self._words(value)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._driver = subprocess.Popen([*command, shared.file.name], text=True, **pipes)
        self._send(*words)

    def _send(self, *words):
        print(*words, file=self._driver.stdin, flush=True)

    def _words(self, value):
        if isinstance(value, np.ndarray):
            yield self._shared.offset(value)
        elif value is None or isinstance(value, bool | enum.Enum):
            yield -1 if value is None else int(getattr(value, "value", value))
        elif isinstance(value, int | float):
            yield value
        else:
            yield len(value)
            for part in value:
                yield from self._words(part)

    def run(self, chunks, sampling):
        self._send(0, *self._words(list(map(_chunk, chunks))), *self._words(sampling))
        results = []
        for _ in sampling:
            token, logprob, rank, *top = self._driver.stdout.readline().split()
            pairs = tuple(zip(map(int, top[::2]), map(float, top[1::2]), strict=True))
            results.append((int(token), float(logprob), pairs, int(rank)))
        broken = [word == "1" for word in self._driver.stdout.readline().split()]
        assert len(broken) == len(chunks), "the driver has ended"
        return results, broken

    def encode(self, lengths, ids):
        self._send(1, *self._words(lengths.tolist()), *self._words(ids.tolist()))
        assert self._driver.stdout.readline() == "encoded\n", "the driver has ended"

    def release_cores(self):
        """It claims none."""

    def share_cores(self, *claim):
        """It takes what it gets."""

    def cores_contended(self):
        return False

    def __del__(self):
        self._driver.communicate()


def use(command, isa, monkeypatch, *, dot_product=False):
    """From now on the cpu back end runs in the driver."""

    class Native:
        Type, Number = _native.Type, _native.Number
        ActivationKind, PoolKind = _native.ActivationKind, _native.PoolKind
        ReplacedKind = _native.ReplacedKind

    shared = SharedMemory()

    def program(*arguments):
        nonlocal shared
        own, shared = shared, SharedMemory()
        return Program(command, own, *arguments)

    replaced = {name: _struct(name) for name in OPS + STRUCTS} | {
        "Rows": _rows,
        "Vector": lambda values=None: () if values is None else (values, len(values)),
        "Cache": lambda layer, *rest: (layer, layer.strides[0], *rest),
        "State": lambda pool, *rest: (pool, pool.strides[0], *rest),
        "Program": program,
        "AdapterParts": lambda slots=None: () if slots is None else (slots, slots.strides[0]),
        "instruction_sets": lambda: [isa],
        "search": lambda isa, *arguments: _native.search("portable", *arguments),
        "has_dot_product": lambda isa: dot_product,
    }
    for name, value in replaced.items():
        setattr(Native, name, value)
    monkeypatch.setattr(memory, "zeros", lambda size: shared.zeros(size))
    for module in (decoder_lowering, encoder_lowering, grouped_panels, lowering, self_test):
        monkeypatch.setattr(module, "_native", Native)
    for name in ("Rows", "Vector"):
        monkeypatch.setattr(lowering, name, replaced[name])
