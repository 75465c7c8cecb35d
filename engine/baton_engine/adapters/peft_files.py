"""Reads a LoRA adapter from a folder that PEFT saved. Every tensor is applied, or refused by name."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_engine.adapters.adapter import MERGE_ADVICE, Adapter, AdapterError
from baton_engine.adapters.layout import HEAD, AdapterLayout
from baton_engine.adapters.modules import standard_name
from baton_engine.adapters.peft_config import PeftConfig
from baton_engine.checkpoint import tensor_files
from baton_engine.checkpoint.open_file import OpenFile
from baton_engine.checkpoint.quantized_tensors import FLOATS
from baton_engine.checkpoint.unapplied_files import ADAPTER_CONFIG
from baton_engine.checkpoint.weights import EMBEDDINGS, TracedTensors, text_model_name
from baton_kernels.backend import LowRank
from baton_kernels.weights import Floats, Stored, Weight

logger = logging.getLogger(__name__)

WEIGHTS = "adapter_model.safetensors"
FILES = (ADAPTER_CONFIG, WEIGHTS)

_PICKLED_WEIGHTS = "adapter_model.bin"
_MATRIX = re.compile(r"(?P<module>.+)\.(?P<half>lora_[AB])\.weight")
_TOWER = re.compile(r"\b(vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision)\.")
_LAYER_NUMBER = re.compile(r"(?<=\.layers\.)\d+")
_COMPARED_ROWS = 1024


def read_adapter(folder: Path, layout: AdapterLayout, cache_folder: Path) -> Adapter:
    """Copy an adapter into memory, fitted to a model. Raises `AdapterError` if it cannot be applied whole."""
    try:
        check_files(folder)
        config = PeftConfig(read_object(folder / ADAPTER_CONFIG))
        with ExitStack() as files:
            tensors = tensor_files.tensors_in(OpenFile(folder / WEIGHTS, cache_folder, files))
            adapter = layout.fit(_read_modules(tensors, config, layout))
            return replace(adapter, adapts_tower=any(map(_TOWER.search, tensors)))
    except (OSError, safetensors.SafetensorError) as error:
        reason = f"Cannot read {WEIGHTS}: {error}. Wait until it is written whole, or save it again."
    except StartupError as error:
        reason = str(error)
    raise AdapterError(f"The adapter in {folder} cannot be used. {reason}")


def check_files(folder: Path) -> None:
    """Refuse a folder that lacks one of an adapter's files."""
    if (folder / _PICKLED_WEIGHTS).exists() and not (folder / WEIGHTS).exists():
        raise AdapterError(
            f"Its weights are pickled ({_PICKLED_WEIGHTS}), and Baton reads only {WEIGHTS}. "
            "Save it again with safe_serialization=True."
        )
    for name in FILES:
        if not (folder / name).is_file():
            nested = min(folder.glob(f"*/{ADAPTER_CONFIG}"), default=None)
            example = f", such as {nested.parent}" if nested else ", once it is whole"
            raise AdapterError(
                f"It has no {name}. Give a folder that PEFT's save_pretrained() wrote{example}."
            )


def _read_modules(
    tensors: Mapping[str, Stored], config: PeftConfig, layout: AdapterLayout
) -> dict[str, LowRank]:
    pairs = _matrix_pairs(tensors, layout.tensors)
    if not pairs:
        raise AdapterError(f"Its {WEIGHTS} has no LoRA matrices for the language model. Save it again.")
    modules = {}
    for module, (a, b) in pairs.items():
        if (name := standard_name(module)) in modules:
            raise AdapterError(f"It has matrices for {name} under two names. Save it again.")
        layout.check(name, a.shape, b.shape)
        if config.targets(module) is False:
            raise _disagreement(f"does not target {module}, for which there are matrices")
        if config.rank(module) != a.shape[0]:
            raise _disagreement(
                f"gives {module} rank {config.rank(module)}, and its matrices have {a.shape[0]}"
            )
        modules[name] = LowRank(Weight(a).read(), Weight(b).read() * np.float32(config.scaling(module)))
    _check_all_layers(pairs.keys(), config, layout)
    return modules


def _disagreement(problem: str) -> AdapterError:
    return AdapterError(
        f"Its {ADAPTER_CONFIG} {problem}. Wait until both files are written, or save it again."
    )


def _matrix_pairs(tensors: Mapping[str, Stored], base: TracedTensors) -> dict[str, tuple[Stored, Stored]]:
    """Return each module's A and B, under the name that the adapter gives it. Refuse the other tensors."""
    halves: defaultdict[str, dict[str, Stored]] = defaultdict(dict)
    unused, others = [], {}
    for key, tensor in sorted(tensors.items()):
        name = key.removeprefix("base_model.model.")
        if base.is_ignored(text_model_name(name)):
            unused.append(name)
        elif tensor.dtype not in FLOATS:
            raise AdapterError(f"{name} is {tensor.dtype}, but Baton needs {' or '.join(FLOATS)} there.")
        elif matrix := _MATRIX.fullmatch(name):
            halves[matrix["module"]][matrix["half"]] = tensor
        elif ".lora_embedding_" in name:
            raise AdapterError(f"It has {name}, and Baton applies no adapters to embeddings. {MERGE_ADVICE}")
        else:
            others[name] = tensor
    for name, tensor in others.items():
        _check_unchanged(name, tensor, base)
    if unused:
        logger.info(
            "%d tensors of the adapter, such as %s, are for parts of the model that no answer depends on",
            len(unused),
            unused[0],
        )
    for module, own in halves.items():
        if missing := {"lora_A", "lora_B"} - own.keys():
            raise AdapterError(f"It lacks {module}.{missing.pop()}.weight. Save it again.")
    return {module: (own["lora_A"], own["lora_B"]) for module, own in halves.items()}


def _check_all_layers(modules: Collection[str], config: PeftConfig, layout: AdapterLayout) -> None:
    """Refuse an adapter that lacks a layer which its config targets, as one for a smaller model does."""
    spellings = {_LAYER_NUMBER.sub("", standard_name(module)): module for module in modules}
    for name in layout.shapes:
        if (layer := _LAYER_NUMBER.search(name)) and (like := spellings.get(_LAYER_NUMBER.sub("", name))):
            module = _LAYER_NUMBER.sub(layer[0], like)
            if module not in modules and config.targets(module):
                raise AdapterError(
                    f"It has no matrices for {module}, which its config targets. "
                    "Use the model that it was trained on, or save it again."
                )


def _check_unchanged(name: str, tensor: Stored, base: TracedTensors) -> None:
    """Accept a copy of one of the model's own tensors. PEFT saves that of `lm_head` beside its adapter."""
    own = text_model_name(name).replace(".base_layer.", ".")
    candidates = [own, *EMBEDDINGS] if own == f"{HEAD}.weight" else [own]  # the head may be tied
    if not (weight := next(filter(None, map(base.weights.get, candidates)), None)):
        raise AdapterError(f"It has {name}, which is no LoRA matrix that Baton applies. {MERGE_ADVICE}")
    if not (isinstance(weight.view, Stored) and _has_same_values(tensor, weight.view)):
        raise AdapterError(
            f"It has {name}, which differs from the model's own, and Baton replaces no weights. If that "
            f"tensor was not trained, save the adapter with save_embedding_layers=False. Or: {MERGE_ADVICE}"
        )


def _has_same_values(copy: Stored, original: Stored) -> bool:
    """Compare by digest, since the model's files are closed. The copy may have a wider type."""
    if copy.shape != original.shape:
        return False
    content = hashlib.sha256()
    for start in range(0, copy.shape[0], _COMPARED_ROWS):
        if (
            data := _stored_exactly(Weight(copy).read(start, start + _COMPARED_ROWS), original.dtype)
        ) is None:
            return False
        content.update(data)
    return content.hexdigest() == original.source.digest()


def _stored_exactly(values: Floats, dtype: str) -> bytes | None:
    """Return the bytes of the values in this type, or None if it would round them."""
    if dtype == "BF16":
        halves = values.astype("<f4").view("<u2").reshape(-1, 2)
        return None if halves[:, 0].any() else halves[:, 1].tobytes()
    with np.errstate(over="ignore"):
        stored = values.astype("<f2" if dtype == "F16" else "<f4")
    return stored.tobytes() if np.array_equal(stored, values) else None
