"""Reads a LoRA adapter from a folder that PEFT saved. Every tensor is applied, or refused by name."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import safetensors

from baton_config.model_files import read_object
from baton_config.settings import StartupError
from baton_engine.adapters import stacked_experts
from baton_engine.adapters.adapter import MERGE_ADVICE, Adapter, AdapterError
from baton_engine.adapters.layout import HEAD, AdapterLayout
from baton_engine.adapters.modules import standard_name
from baton_engine.adapters.peft_config import PeftConfig
from baton_engine.adapters.replacements import read_replacements
from baton_engine.checkpoint import tensor_files
from baton_engine.checkpoint.open_file import OpenFile
from baton_engine.checkpoint.quantized_tensors import FLOATS
from baton_engine.checkpoint.unapplied_files import ADAPTER_CONFIG
from baton_engine.checkpoint.weights import EMBEDDINGS, TracedTensors, text_model_name
from baton_kernels.backend import LowRank
from baton_kernels.weights import Floats, Stored, Weight
from baton_wire import metadata

logger = logging.getLogger(__name__)

WEIGHTS = "adapter_model.safetensors"
FILES = (ADAPTER_CONFIG, WEIGHTS)

_PICKLED_WEIGHTS = "adapter_model.bin"
_MATRIX = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<half>[AB])(\.weight)?")
_TOWER = re.compile(r"\b(vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision)\.")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|original_module)\b")
_LAYER_NUMBER = re.compile(r"(?<=\.layers\.)\d+")
_COMPARED_ROWS = 1024


def read_adapter(folder: Path, layout: AdapterLayout, cache_folder: Path) -> Adapter:
    """Copy an adapter into memory, fitted to a model. Raises `AdapterError` if it cannot be applied whole."""
    try:
        check_files(folder)
        config = PeftConfig(read_object(folder / ADAPTER_CONFIG))
        with ExitStack() as files:
            tensors = tensor_files.tensors_in(OpenFile(folder / WEIGHTS, cache_folder, files))
            adapter = _fitted(tensors, config, layout)
        if not any(map(_TOWER.search, tensors)):
            return adapter
        # It refuses images, so a worker must not take it for the same adapter without the tower's tensors.
        return Adapter(metadata.digest([adapter.digest, "tower"]), adapter.matrices, adapts_tower=True)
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


def _fitted(tensors: Mapping[str, Stored], config: PeftConfig, layout: AdapterLayout) -> Adapter:
    pairs, others = _matrix_pairs(tensors, layout.tensors)
    replaced, others = read_replacements(others, config, layout)
    for name, tensor in others.items():
        _check_unchanged(name, tensor, layout.tensors)
    if not pairs:
        raise AdapterError(f"Its {WEIGHTS} has no LoRA matrices for the language model. Save it again.")
    modules, targets = dict[str, LowRank](), []
    for module, (a, b) in pairs.items():
        targets.append(target := _target_of(module, config, layout))
        for name, matrices in _read_pair(target, a, b, config, layout):
            if name in modules or name in replaced:
                raise AdapterError(f"It has weights for {name} under two names. Save it again.")
            modules[name] = matrices
    _check_all_layers(set(targets), config, layout)
    return layout.fit(modules, replaced)


def _target_of(module: str, config: PeftConfig, layout: AdapterLayout) -> str:
    """Return the name by which the config knows what a module's matrices adapt, which may be a parameter."""
    if config.targets_parameter(f"{module}.weight"):
        return f"{module}.weight"
    return stacked_experts.find_parameter(module, config, layout) or module


def _read_pair(
    target: str, a: Stored, b: Stored, config: PeftConfig, layout: AdapterLayout
) -> list[tuple[str, LowRank]]:
    """Read a target's matrices, as those of one module, or of each of its experts' modules."""
    name = standard_name(target.removesuffix(".weight"))
    experts = layout.experts.get(name.rpartition(".")[0])
    if not experts:
        layout.check(name, a.shape, b.shape)
    elif len(a.shape) != 2 or b.shape[1:] != a.shape[:1] or not b.shape[0] * a.shape[1]:
        raise AdapterError(
            f"Its matrices for {target} have the shapes {a.shape} and {b.shape}. Save it again."
        )
    is_tied_head = name == HEAD and config.ties_weights  # which PEFT takes out of the config's targets
    if config.targets(target) is False and not is_tied_head:
        raise _disagreement(f"does not target {target}, for which there are matrices")
    if config.rank(target) != (rank := a.shape[0] / (experts.num_experts if experts else 1)) or rank % 1:
        raise _disagreement(f"gives {target} rank {config.rank(target)}, and its matrices have {rank:g}")
    matrices = LowRank(Weight(a).read(), Weight(b).read() * np.float32(config.scaling(target)))
    return list(stacked_experts.split(target, matrices, layout)) if experts else [(name, matrices)]


def _disagreement(problem: str) -> AdapterError:
    return AdapterError(
        f"Its {ADAPTER_CONFIG} {problem}. Wait until both files are written, or save it again."
    )


def _matrix_pairs(
    tensors: Mapping[str, Stored], base: TracedTensors
) -> tuple[dict[str, tuple[Stored, Stored]], dict[str, Stored]]:
    """Return each module's A and B, under the name that the adapter gives it, and the other tensors."""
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
        else:
            others[name] = tensor
    if unused:
        logger.info(
            "%d tensors of the adapter, such as %s, are for parts of the model that no answer depends on",
            len(unused),
            unused[0],
        )
    for module, own in halves.items():
        if missing := {"A", "B"} - own.keys():
            raise AdapterError(f"It lacks {module}.lora_{missing.pop()}. Save it again.")
    return {module: (own["A"], own["B"]) for module, own in halves.items()}, others


def _check_all_layers(modules: Collection[str], config: PeftConfig, layout: AdapterLayout) -> None:
    """Refuse an adapter that lacks a layer which its config targets, as one for a smaller model does."""
    spellings = {_LAYER_NUMBER.sub("", standard_name(module)): module for module in modules}
    stacks = (name for owner in layout.experts for name in stacked_experts.parameters_of(owner, layout))
    for name in (*layout.shapes, *(f"{name}.weight" for name in layout.shapes), *stacks):
        if (layer := _LAYER_NUMBER.search(name)) and (like := spellings.get(_LAYER_NUMBER.sub("", name))):
            module = _LAYER_NUMBER.sub(layer[0], like)
            if module not in modules and config.targets(module):
                raise AdapterError(
                    f"It has no matrices for {module}, which its config targets. "
                    "Use the model that it was trained on, or save it again."
                )


def _check_unchanged(name: str, tensor: Stored, base: TracedTensors) -> None:
    """Accept a copy of one of the model's own tensors. PEFT saves that of `lm_head` beside its adapter."""
    own = _WRAPPERS.sub("", text_model_name(name))
    candidates = [own, *EMBEDDINGS] if own == f"{HEAD}.weight" else [own]  # the head may be tied
    if not (weight := next(filter(None, map(base.weights.get, candidates)), None)):
        raise AdapterError(f"It has {name}, which is no LoRA matrix that Baton applies. {MERGE_ADVICE}")
    if not (isinstance(weight.view, Stored) and _has_same_values(tensor, weight.view)):
        raise AdapterError(
            f"It has {name}, which differs from the model's own. Baton replaces only embeddings, the head "
            "and norms, if modules_to_save names them. If that tensor was not trained, save the adapter with "
            f"save_embedding_layers=False. Or: {MERGE_ADVICE}"
        )


def _has_same_values(copy: Stored, original: Stored) -> bool:
    """Compare by digest, since the model's files are closed. The copy may have a wider type."""
    if copy.shape != original.shape:
        return False
    content = hashlib.sha256()
    for start in range(0, copy.shape[0], _COMPARED_ROWS):
        rows = Weight(copy).read(start, start + _COMPARED_ROWS)
        if (data := _stored_exactly(rows, original.dtype)) is None:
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
