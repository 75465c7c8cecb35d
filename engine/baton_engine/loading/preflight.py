"""Refuses a model that cannot run, by its config and so before the weights are downloaded."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

from baton_config.settings import StartupError
from baton_engine.checkpoint import tensor_files
from baton_engine.checkpoint.gguf.tensors import LISTING
from baton_engine.loading import devices, placement
from baton_engine.loading.model_spec import Draft, ModelSpec
from baton_engine.settings import EngineSettings
from baton_wire.identity import Identity

logger = logging.getLogger(__name__)


def check(
    folder: Path,
    settings: EngineSettings,
    cards: Sequence[devices.Card],
    draft: Draft | None = None,
) -> str:
    """Refuse a model that cannot run on these GPUs or on the host. Return the back end that it will use."""
    with contextlib.ExitStack() as files:

        def opened(folder: Path) -> contextlib.ExitStack | None:
            """A GGUF header lists its tensors. On a GPU, the true sizes of safetensors on disk count too."""
            return files if (folder / LISTING).exists() or (cards and _has_weights(folder)) else None

        spec, draft_spec = ModelSpec.read_unsized(folder, settings, opened(folder)), None
        if draft:
            check_draft(folder, draft.folder, settings)
            draft_spec = draft.read(settings, opened(draft.folder))
    resolved = placement.resolve_settings(spec, settings, cards, draft_spec)
    spec.with_pool(resolved)  # raises if the pool cannot hold --max-model-len
    if not cards or resolved.backend != "triton":
        _check_host(spec, draft_spec, resolved)
    return resolved.backend


def _has_weights(folder: Path) -> bool:
    return all((folder / name).is_file() for name in tensor_files.names(folder))


def _check_host(spec: ModelSpec, draft: ModelSpec | None, settings: EngineSettings) -> None:
    memory, workers = devices.host_bytes(), settings.host_workers
    draft_bytes = draft.encoded_graph.weight_bytes() if draft else 0
    needed = spec.encoded_graph.weight_bytes() // settings.nnodes + draft_bytes
    if needed > memory:
        smaller = placement.SMALLER_WEIGHTS.get(spec.weight_type)
        advice = f"Try {smaller}, a" if smaller else "Use a"
        raise StartupError(
            f"This model's weights{', with its draft,' if draft else ''} take {needed / 1e9:,.1f} GB in "
            f"{spec.weight_type}, but there are {memory / 1e9:,.1f} GB of memory. "
            f"{advice} smaller model or a larger machine."
        )
    if (total := needed + workers * settings.pool_bytes) > memory:
        logger.warning(
            "The weights and %s take %s GB when full, but there are %s GB of memory. "
            "Lower --kv-cache-memory, or a worker may be killed.",
            "the KV pool" if workers == 1 else f"{workers} KV pools",
            f"{total / 1e9:,.1f}",
            f"{memory / 1e9:,.1f}",
        )


def check_draft(target: Path, draft: Path, settings: EngineSettings) -> None:
    if not settings.speculation:
        raise StartupError("A draft model is for speculation. Leave out --no-speculation.")
    models = [Identity.read(folder) for folder in (target, draft)]
    field = "tokenizer" if all(model.tokenizer for model in models) else "vocab_size"
    wanted, found = (model.shape.get(field) if field == "vocab_size" else model.tokenizer for model in models)
    if wanted != found:
        raise StartupError(
            f"The draft model in {draft} has another vocabulary than the model: its {field} is {found}, and "
            f"the model's is {wanted}. Give --speculative-model a smaller model of the same family."
        )
