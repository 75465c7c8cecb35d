"""These tests run under Triton's interpreter with the others, and on a card through `make test-gpu`.

They need no network, no sockets and no compiled kernels.
"""

import os
from pathlib import Path

import pytest

pytest.importorskip("triton")

# Or kernels would be compiled again for each temporary cache folder.
os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("BATON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "gpu-cache"))


@pytest.fixture
def self_test(monkeypatch):
    """Run the start-up self-test under the interpreter too, since a false alarm would stop a GPU's start."""
    monkeypatch.setattr("baton_kernels.triton.device.Device.runs_self_test", True)


@pytest.fixture(autouse=True, scope="module")
def quicker_interpreter():
    """The interpreter patches Triton's language for every call inside a kernel. Once a launch is enough."""
    from triton.runtime import interpreter

    patched, launch = set(), interpreter.GridExecutor.__call__

    def call(self, *arguments, **named):
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*arguments, **named)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.InterpretedFunction, "__call__", call)
        patch.setattr(
            interpreter.GridExecutor,
            "__call__",
            lambda *each, **named: patched.clear() or launch(*each, **named),
        )
        yield
