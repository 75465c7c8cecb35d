"""The building blocks of a mixture of experts (MoE)."""

from collections.abc import Iterable

from baton_config.settings import StartupError
from baton_engine.models.blocks import activation, mlp, projection
from baton_engine.models.module import Module
from baton_kernels import ops
from baton_kernels.ops import Expert, Node, Projection, Route
from baton_kernels.weights import Weight

_NAMES = ("gate_proj", "up_proj", "down_proj")


def router(x: Node, module: Module, count: int, *, bias: bool = False) -> Node:
    """Compute router logits, [tokens, experts]. They stay float32, as rounding could change the choice."""
    stored = projection(module, count, x.width, bias=bias)
    return ops.Linear(x, Projection(stored.weight.encoded("float32"), stored.bias))


def top_k(module: Module, count: int, key: str = "num_experts_per_tok") -> int:
    if (chosen := module.config.count(key)) > count:
        raise StartupError(f"The model's config chooses {chosen} of only {count} experts.")
    return chosen


def is_qwen_sparse(layer: Module) -> bool:
    """Whether this layer of a Qwen model has experts, and not a dense MLP."""
    is_due = (layer.index + 1) % layer.config.count("decoder_sparse_step") == 0
    return is_due and layer.index not in layer.config.get("mlp_only_layers", [])


def experts(
    x: Node,
    route: Route,
    module: Module,
    width: int,
    *,
    names: tuple[str, str, str] = _NAMES,
    onto: Node | None = None,
) -> Node:
    """Apply routed experts, and add `onto`. They are stored in two stacks, or separately under `names`."""
    count = route.x.width
    if "gate_up_proj" in module:
        gate_up = module.stack("gate_up_proj", count, 2 * width, x.width)
        stored = _fused_experts(gate_up, module.stack("down_proj", count, x.width, width))
    else:
        stored = separate_experts(module, count, width, x.width, names=names)
    return ops.Experts(x, route, stored, activation(module.config), onto)


def separate_experts(
    module: Module,
    count: int,
    width: int,
    hidden: int,
    *,
    names: tuple[str, ...] = _NAMES,
    bias: bool = False,
) -> tuple[Expert, ...]:
    shapes = dict(zip(names, [(width, hidden), (width, hidden), (hidden, width)], strict=True))
    stored = tuple(
        Expert(*(projection(module[index][name], *shape, bias=bias) for name, shape in shapes.items()))
        for index in range(count)
    )
    if any(expert.up and expert.gate.weight.encoding != expert.up.weight.encoding for expert in stored):
        raise StartupError(
            f"The gate and up matrices in {module.prefix}* are quantized in different ways, and Baton "
            "multiplies by them together. Use another quantization of the model."
        )
    return stored


def _fused_experts(gate_up: Iterable[Weight], down: Iterable[Weight]) -> tuple[Expert, ...]:
    """Build experts from fused matrices, in which the gate's rows come before the up projection's."""
    return tuple(
        Expert(Projection(both[: len(both) // 2]), Projection(both[len(both) // 2 :]), Projection(last))
        for both, last in zip(gate_up, down, strict=True)
    )


def deepseek_route(x: Node, moe: Module) -> Route:
    """Route as DeepSeek-V3 does: by sigmoid scores plus a learnt bias, within the best expert groups."""
    config, count = moe.config, moe.config.count("n_routed_experts")
    chosen, groups = top_k(moe, count), config.count("n_group", 1)
    top_groups = min(groups, config.count("topk_group", groups))
    group_size = count // groups
    if top_groups < groups and (count % groups or group_size < 2 or group_size * top_groups < chosen):
        raise StartupError(
            f"The model cannot choose {chosen} of {count} experts from {top_groups} of {groups} groups."
        )
    scores, bias = router(x, moe["gate"], count), moe["gate"].tensor("e_score_correction_bias", count)
    return Route(scores, chosen, "sigmoid", config.flag("norm_topk_prob"), bias, None, groups, top_groups)


def routed_and_shared(x: Node, moe: Module) -> Node:
    config, width = moe.config, moe.config.count("moe_intermediate_size")
    scale = config.number("routed_scaling_factor")
    routed = experts(x, deepseek_route(x, moe), moe["experts"], width) * scale
    return routed + mlp(x, moe["shared_experts"], width * config.count("n_shared_experts"))


def granite_experts(x: Node, moe: Module) -> Node:
    count, width = moe.config.count("num_local_experts"), moe.config.count("intermediate_size")
    scores = router(x, moe["router.layer" if "router.layer.weight" in moe else "router"], count)
    route = Route(scores, top_k(moe, count), "softmax")
    if "input_linear.weight" not in moe:
        return experts(x, route, moe["experts"], width)
    gate_up = moe["input_linear"].stack("weight", count, 2 * width, x.width)
    down = moe["output_linear"].stack("weight", count, x.width, width)
    return ops.Experts(x, route, _fused_experts(gate_up, down), activation(moe.config))
