"""Builds the runner of the back end that `--backend` names."""

import importlib.util

from baton_kernels.backend import BackendError, Blueprint, Runner


def build(backend: str, blueprint: Blueprint) -> Runner:
    # Imported here because all but `cpu` need torch, which costs seconds and hundreds of megabytes.
    if backend == "reference":
        if blueprint.ranks:
            raise BackendError("--backend reference runs on one rank. Leave out --tensor-parallel-size.")
        from baton_kernels.reference.runner import ReferenceRunner

        return ReferenceRunner(blueprint)
    if backend == "triton":
        if importlib.util.find_spec("triton") is None:
            raise BackendError("--backend triton needs the triton package, which exists for Linux only.")
        from baton_kernels.triton.runner import TritonRunner

        return TritonRunner(blueprint)
    from baton_kernels.cpu.runner import CpuRunner

    return CpuRunner(blueprint)
