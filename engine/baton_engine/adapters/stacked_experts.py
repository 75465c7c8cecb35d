"""Splits the LoRA matrices that PEFT's `target_parameters` puts on stacked expert tensors, by expert.

PEFT wraps the experts' module once for each such parameter, and names the matrices by their depth in those
wrappers: `experts.lora_A` is for the last parameter, and `experts.base_layer.lora_A` for the one before it.
"""

from collections.abc import Iterator

from baton_engine.adapters.adapter import AdapterError
from baton_engine.adapters.layout import AdapterLayout
from baton_engine.adapters.modules import standard_name
from baton_engine.adapters.peft_config import PeftConfig
from baton_kernels.backend import LowRank

_WRAPPED = ".base_layer"


def parameters_of(owner: str, layout: AdapterLayout) -> list[str]:
    """List the stacked parameters of a module of experts, in transformers' order."""
    first = "gate_up_proj" if layout.experts[standard_name(owner)].is_gated else "up_proj"
    return [f"{owner}.{first}", f"{owner}.down_proj"]


def find_parameter(module: str, config: PeftConfig, layout: AdapterLayout) -> str | None:
    """Return the stacked parameter that a wrapper's matrices are for, or None if it wraps no experts."""
    owner, depth = module.replace(_WRAPPED, ""), module.count(_WRAPPED)
    if standard_name(owner) not in layout.experts:
        return None
    targeted = list(filter(config.targets_parameter, parameters_of(owner, layout)))
    if depth >= len(targeted):
        raise AdapterError(
            f"It has matrices for {module}, but its target_parameters name no such matrix. Save it again."
        )
    return targeted[-1 - depth]


def split(parameter: str, stacked: LowRank, layout: AdapterLayout) -> Iterator[tuple[str, LowRank]]:
    """Yield each expert's modules. A's rows are grouped by expert, and B's columns take them in turn."""
    owner, _, kind = standard_name(parameter).rpartition(".")
    count, half = layout.experts[owner].num_experts, len(stacked.b) // 2
    if kind != "gate_up_proj":
        outputs = {kind: slice(None)}
    elif layout.config.get("model_type") == "gpt_oss":
        outputs = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
    else:
        outputs = {"gate_proj": slice(half), "up_proj": slice(half, None)}
    for expert, a in enumerate(stacked.a.reshape(count, -1, stacked.a.shape[1])):
        for module, rows in outputs.items():
            yield f"{owner}.{expert}.{module}", LowRank(a, stacked.b[rows, expert::count])
