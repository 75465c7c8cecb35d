"""How much of a GPU's memory the weights take. Planning reads this without importing torch or Triton."""

import math

from baton_kernels.graph import Graph, held
from baton_kernels.groups import Grouping
from baton_kernels.weights import Dtype, Weight, bits

PADDED_INPUTS = 128  # each row of a quantized matrix is padded to a multiple of this many inputs
INT8_INPUTS_PER_SCALE = 32


def weight_bytes(graph: Graph, dtype: Dtype) -> int:
    """The bytes that an encoded graph's weights take on a card that computes in `dtype`.

    A quantized matrix holds its codes and, in `dtype`, a scale for each group and perhaps an offset. The
    scales of a block of groups are folded into those. A weight that several nodes share is held once.
    """

    def total_bits(weight: Weight) -> float:
        match weight.encoding:
            case Grouping(size=size, offsets=offsets, code_bits=code_bits):
                each = code_bits + (1 + (offsets != "none")) * bits(dtype) / size
            case "int8":
                each = 8 + bits(dtype) / INT8_INPUTS_PER_SCALE
            case unquantized:
                return math.prod(weight.shape) * bits(unquantized or "float32")
        outputs, inputs = weight.shape
        return outputs * math.ceil(inputs / PADDED_INPUTS) * PADDED_INPUTS * each

    weights = {weight for node in graph.nodes for weight in held(Weight, node)}
    return round(sum(map(total_bits, weights)) / 8)
