"""What the Triton kernels cannot run. This needs no Triton, so a model is refused before its download."""

from baton_kernels import ops
from baton_kernels.backend import BackendError
from baton_kernels.graph import Graph, held
from baton_kernels.groups import Grouping
from baton_kernels.weights import Weight

QUERY_ROWS = 64  # in a tile of attention: its tokens times the query heads that share a KV head
_LARGEST_HEAD = 256


def _lacking(node: ops.Node) -> str | None:
    if any(weight.encoding == "int8" for weight in held(Weight, node)):
        return "--quantization int8"
    if any(isinstance(weight.encoding, Grouping) for weight in held(Weight, node)):
        return "weights that are quantized in groups"
    if kinds := {activation.kind for activation in held(ops.Activation, node)} - {"silu"}:
        return f"{kinds.pop()} activation"
    match node:
        case ops.Conv() | ops.Scan():
            return "recurrent layers"
        case ops.HeadLinear() | ops.Concat():
            return "latent attention"
        case ops.Softcap():
            return "softcap"
        case ops.MulByPosition():
            return "scaling of queries by position"
        case ops.Attention() if node.sinks is not None:
            return "attention sinks"
        case ops.Attention() if node.gqa > QUERY_ROWS:
            return f"attention with more than {QUERY_ROWS} query heads for a KV head"
        case ops.CacheWrite() if node.head_size > _LARGEST_HEAD:
            return f"heads wider than {_LARGEST_HEAD}"
        case ops.Route() if node.scales is not None:
            return "scale for each expert"
        case ops.Experts() if any(each.bias is not None for each in held(ops.Projection, node.experts[0])):
            return "bias in experts"
        case ops.Linear(projection=gate, up=ops.Projection() as up) if gate.bias or up.bias:
            return "bias in a gated MLP"
        case ops.Glu():
            return "GLU apart from its projections"
    return None


def check(fused: Graph) -> None:
    for node in fused.nodes:
        if lacking := _lacking(node):
            raise BackendError(f"The triton back end has no {lacking}. Use --backend cpu.")
