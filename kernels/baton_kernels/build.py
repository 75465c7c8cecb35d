"""Builds the runner or the encoder of the back end that `--backend` names."""

import importlib.util

from baton_kernels.backend import BackendError, Blueprint, Runner
from baton_kernels.encoder import Encoder, EncoderBlueprint


def _require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise BackendError("--backend triton needs the triton package, which exists for Linux only.")


def build(backend: str, blueprint: Blueprint) -> Runner:
    # Imported here because all but `cpu` need torch, which costs seconds and hundreds of megabytes.
    if backend == "reference":
        if blueprint.ranks:
            raise BackendError("--backend reference runs on one rank. Leave out --tensor-parallel-size.")
        from baton_kernels.reference.runner import ReferenceRunner

        return ReferenceRunner(blueprint)
    if backend == "triton":
        _require_triton()
        from baton_kernels.triton.runner import TritonRunner

        return TritonRunner(blueprint)
    from baton_kernels.cpu.runner import CpuRunner

    return CpuRunner(blueprint)


def build_encoder(backend: str, blueprint: EncoderBlueprint) -> Encoder:
    if backend == "reference":
        from baton_kernels.reference.encoder import ReferenceEncoder

        return ReferenceEncoder(blueprint)
    if backend == "triton":
        _require_triton()
        from baton_kernels.triton.encoder import TritonEncoder

        return TritonEncoder(blueprint)
    from baton_kernels.cpu.encoder import CpuEncoder

    return CpuEncoder(blueprint)
