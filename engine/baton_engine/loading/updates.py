"""Checks that a checkpoint can take the place of a running worker's, without touching the device."""

import contextlib
import math
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from baton_config.model_files import read_config
from baton_config.settings import StartupError
from baton_engine.checkpoint.disk_memo import memoize_on_disk
from baton_engine.checkpoint.quantized_tensors import FLOATS
from baton_engine.loading import devices
from baton_engine.loading.model_spec import ModelSpec
from baton_engine.settings import EngineSettings
from baton_kernels.weights import Stored
from baton_wire.metadata import Fingerprint

_MAX_LOADED = 4
_SCANNED_VALUES = 1 << 20  # at a time
_BFLOAT16_INFINITY = 0x7F80
_SHARED_FOLDERS = ("configs", "cores")  # of the cache folder: nothing in them depends on the weights


class Architecture(NamedTuple):
    """All that two checkpoints must share, so that the limits, the adapters and the draft hold for both."""

    dtype: str
    weight_type: str
    structure: object
    config: dict[str, Any]  # only to say where two differ

    @classmethod
    def read(cls, folder: Path, settings: EngineSettings) -> "Architecture":
        spec = ModelSpec.read_unsized(folder, settings)
        graph = spec.traced_graph
        structure = graph.digest(), list(map(astuple, graph.rope_tables)), spec.rope.positions, spec.cache
        return cls(spec.dtype, spec.weight_type, structure, read_config(folder))

    def check_successor(self, folder: Path, settings: EngineSettings) -> None:
        other = Architecture.read(folder, settings)
        if other.dtype != self.dtype:
            raise StartupError(
                f"The checkpoint in {folder} would run in {other.dtype}, and the server does not. "
                f"Save it in {self.dtype}, or start the server with --dtype {self.dtype}."
            )
        if (other.weight_type, other.structure) != (self.weight_type, self.structure):
            differences = [
                f"{key} is {other.config[key]!r:.60} there and {value!r:.60} here"
                for key, value in self.config.items()
                if other.config.get(key, value) != value and key != "transformers_version"
            ]
            raise StartupError(
                f"The checkpoint in {folder} is of another architecture or format than the served one "
                f"({'; '.join(differences[:3]) or 'their configs have different keys'}). An update changes "
                "only the weights, so start new workers for it."
            )


def fingerprint_of(folder: Path, settings: EngineSettings, served: Fingerprint) -> Fingerprint:
    """Return the fingerprint that a checkpoint of the served architecture would give, or refuse its files."""
    with contextlib.ExitStack() as files:
        spec = ModelSpec.read_unsized(folder, settings, files)
        model = spec.digest()
        # Kept on disk, so that one worker of a host scans the weights for all.
        found = memoize_on_disk(settings.cache_folder / "digests", model, lambda: _find_non_finite(spec))
    if found:
        raise StartupError(
            f"In the checkpoint in {folder}, {found['name']} holds NaN or infinity. Use an earlier one."
        )
    return replace(served, model=model)


def _find_non_finite(spec: ModelSpec) -> dict[str, Any]:
    for name, weight in spec.tensors.weights.items():
        if isinstance(weight.view, Stored) and weight.view.dtype in FLOATS and not _is_finite(weight.view):
            return {"name": name}
    return {}


def _is_finite(tensor: Stored) -> bool:
    num_rows = tensor.shape[0] if tensor.shape else 0
    stride = max(1, _SCANNED_VALUES // max(1, math.prod(tensor.shape[1:])))
    for start in range(0, num_rows, stride):
        raw = tensor.raw(range(start, min(start + stride, num_rows)))
        is_finite = raw & 0x7FFF < _BFLOAT16_INFINITY if tensor.dtype == "BF16" else np.isfinite(raw)
        if not is_finite.all():
            return False
    return True


def cache_within(folder: Path, settings: EngineSettings) -> Path:
    """Make a cache folder inside a checkpoint's copy, so that its packed weights are removed with it."""
    (own := folder / ".cache").mkdir(exist_ok=True)
    for name in _SHARED_FOLDERS:
        (settings.cache_folder / name).mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (own / name).symlink_to(Path("../../..", name))  # relative, for containers that share a volume
    return own


def max_loaded(spec: ModelSpec, settings: EngineSettings) -> int:
    """Count the versions of the weights that a worker can run side by side. A GPU's pool leaves no room."""
    if settings.backend == "triton" or spec.ranks > 1:
        return 1
    spare = devices.host_bytes() - settings.host_workers * spec.blocks * spec.cache.block_bytes
    return max(1, min(_MAX_LOADED, spare // spec.encoded_graph.weight_bytes()))
