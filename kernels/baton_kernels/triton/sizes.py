"""How much of a GPU's memory the weights take. Planning reads this without importing torch or Triton."""

import math

from baton_kernels import ops
from baton_kernels.graph import Graph, find_fields
from baton_kernels.groups import Grouping
from baton_kernels.weights import BlockScaled, Dtype, Joined, Sliced, View, Weight, bits

STRIP, CHUNK = 8, 128  # a quantized matrix is padded to whole strips of rows, and whole chunks of inputs
BYTE_GROUP = 32  # inputs that share a scale, in int8 and fp8
LARGEST_UNPACKED = 512 << 20  # bytes of a quantized matrix that a large step may unpack whole


def _is_fp8(view: View) -> bool:
    match view:
        case BlockScaled(block=(_, columns)):
            return columns % BYTE_GROUP == 0 or columns >= view.shape[1]
        case Sliced(whole):  # all of it counts, so that every rank holds its share in the same way
            return _is_fp8(whole)
        case Joined(parts):
            return all(map(_is_fp8, parts))
    return False


def keeps_fp8(weight: Weight) -> bool:
    """Whether a card holds the matrix in the fp8 codes that it came in."""
    return weight.encoding in ("bfloat16", "float16") and _is_fp8(weight.view)


def _quantized_bits(weight: Weight, dtype: Dtype) -> float | None:
    """For each weight: its code and, in `dtype`, its share of its group's scale and perhaps offset."""
    if isinstance(grouping := weight.encoding, Grouping):
        return grouping.code_bits + (1 + (grouping.offsets != "none")) * bits(dtype) / grouping.size
    return 8 + bits(dtype) / BYTE_GROUP if weight.encoding == "int8" or keeps_fp8(weight) else None


def weight_bytes(graph: Graph, dtype: Dtype) -> int:
    """The bytes that an encoded graph's weights take on a card. One that several nodes share is held once."""

    def total_bits(weight: Weight) -> float:
        if (each := _quantized_bits(weight, dtype)) is None:
            return math.prod(weight.shape) * bits(weight.encoding or "float32")
        outputs, inputs = weight.shape
        return (outputs + -outputs % STRIP) * (inputs + -inputs % CHUNK) * each

    weights = {weight for node in graph.nodes for weight in find_fields(Weight, node)}
    return round(sum(map(total_bits, weights)) / 8)


def scratch_bytes(graph: Graph, dtype: Dtype) -> int:
    """The most that a step takes for a matrix that it unpacks whole, with its up matrix if it is a gate."""
    linears = (node.projection.weight for node in graph.nodes if isinstance(node, ops.Linear))
    sizes = [math.prod(each.shape) * bits(dtype) / 8 for each in linears if _quantized_bits(each, dtype)]
    return int(min(2 * max(sizes, default=0), LARGEST_UNPACKED))
