"""LFM2's MoE models: a few dense layers, and then experts that sigmoid scores and a learnt bias choose."""

from baton_engine.models.lfm2 import decoder, swiglu
from baton_engine.models.module import Module
from baton_engine.models.moe import experts, router, top_k
from baton_kernels.ops import Node, Route


def forward(model: Module) -> Node:
    model.config.choice("hidden_act", ["silu"])
    return decoder(model, _feed_forward)


def _feed_forward(x: Node, module: Module) -> Node:
    config = module.config
    if module.index < config.get("num_dense_layers", 0):
        return swiglu(x, module, config.count("intermediate_size"))
    count, width = config.count("num_experts"), config.count("moe_intermediate_size")
    bias = module.tensor("expert_bias", count) if config.flag("use_expert_bias") else None
    scores = router(x, module["gate"], count)
    # transformers adds 1e-6 to the sum that normalizes the scores, to avoid dividing by zero.
    route = Route(scores, top_k(module, count), "sigmoid", config.flag("norm_topk_prob"), bias)
    mixed = experts(x, route, module["experts"], width, names=("w1", "w3", "w2"))
    return mixed * config.number("routed_scaling_factor")
