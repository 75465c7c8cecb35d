"""Chooses a matmul's tile from its shape and the GPU.

The tile changes no bit. The lists were tuned on an H100, and other GPUs use what fits their shared memory.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
import triton

from baton_kernels.triton.device import Device
from baton_kernels.triton.matrices import Stack
from baton_kernels.triton.sizes import CHUNK, LARGEST_UNPACKED


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int  # a gate and its up matrix have half of them each
    depth: int
    warps: int
    stages: int  # Triton's `num_stages`
    weights_first: bool = False  # as the left operand, dequantized weights can stay in registers
    persistent: bool = False  # use the persistent kernel, which loads through TMA
    prefetched: int = 0  # bytes of each column's weights to prefetch while earlier kernels still run
    # With PDL, programs crowd onto the few SMs that are free, but dequantizing needs all of them.
    pdl: bool = True


_FEW_ROWS = 16
_MANY_ROWS = 512  # above this, a quantized matrix is dequantized whole and then multiplied as floats
_NARROW = 48  # up to this many columns per SM, only the narrowest tiles keep every SM busy

# With few rows a matmul is memory-bound. Each pair has a tile for a narrow matrix and one for a wide matrix.
_FOR_FEW_ROWS = Tile(16, 16, 512, 2, 4, prefetched=2048), Tile(16, 64, 256, 4, 3, prefetched=512)
_QUANTIZED_FOR_FEW_ROWS = (
    Tile(16, 32, 256, 4, 6, pdl=False),
    Tile(16, 128, 128, 4, 7, weights_first=True, prefetched=256),
)
_PLAIN = (
    Tile(128, 256, 64, 8, 4),
    Tile(128, 128, 64, 8, 6),
    Tile(128, 64, 64, 4, 8),
    Tile(64, 128, 64, 4, 4),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 32, 128, 4, 8),
)
_QUANTIZED = (
    Tile(256, 128, 128, 8, 3, weights_first=True, pdl=False),
    Tile(128, 128, 128, 8, 3, weights_first=True, pdl=False),
    Tile(128, 64, 128, 4, 3, weights_first=True, pdl=False),
    Tile(64, 128, 128, 8, 4, weights_first=True, pdl=False),
    Tile(64, 64, 128, 4, 5, weights_first=True, pdl=False),
    Tile(32, 64, 256, 4, 4, weights_first=True, pdl=False),
)
_FLOAT32 = Tile(16, 32, 128, 4, 3)  # its depth decides the bits, and larger tiles would spill


def _fitting(device: Device, stack: Stack, tiles: Iterable[Tile]) -> Iterator[Tile]:
    """Yield each tile with as many stages as fit in shared memory, and skip it if too few do."""
    size = stack.dtype.itemsize
    weight_bytes = 4 * stack.packing.row_words / (stack.packing.chunks * CHUNK) if stack.packing else size
    for tile in tiles:
        stage = tile.depth * (tile.rows * size + tile.columns * weight_bytes)
        stages = min(tile.stages, int(device.shared_bytes // stage))
        if stages >= (3 if tile.rows > _FEW_ROWS and device.vendor != "hip" else 2):
            yield replace(tile, stages=stages)


def candidates(device: Device, stack: Stack, rows: int, is_routed: bool = False) -> list[Tile]:
    """List the tiles that suit this many rows per matrix. Routed rows, as of experts, are not adjacent."""
    if stack.dtype == torch.float32:
        return [*_fitting(device, stack, [_FLOAT32])]
    if rows <= _FEW_ROWS:
        narrow, wide = _QUANTIZED_FOR_FEW_ROWS if stack.packing else _FOR_FEW_ROWS
        is_narrow = len(stack.data) * stack.rows <= _NARROW * device.multiprocessors
        return [*_fitting(device, stack, [narrow, wide] if is_narrow else [wide, narrow])][:1]
    # A descriptor covers adjacent rows of one matrix, which start at multiples of 16 bytes.
    persistent = device.has_descriptors and not is_routed and len(stack.data) == 1 and stack.inputs % 8 == 0
    unpacked_bytes = stack.rows * stack.inputs * stack.dtype.itemsize
    if stack.packing and not (persistent and rows > _MANY_ROWS and unpacked_bytes <= LARGEST_UNPACKED):
        tiles = _fitting(device, stack, _QUANTIZED[0 if device.is_hopper else 1 :])  # the first may spill
    else:
        tiles = (
            replace(tile, persistent=persistent)
            for tile in _fitting(device, stack._replace(packing=None), _PLAIN)
        )
    return [tile for tile in tiles if tile.rows <= max(rows, 64)]


def choose_tile(device: Device, stack: Stack, rows: int, is_routed: bool = False) -> Tile:
    """Choose the tile with which the busiest SM loads the fewest operands."""

    def loads(tile: Tile) -> int:
        programs = len(stack.data) * triton.cdiv(rows, tile.rows) * triton.cdiv(stack.rows, tile.columns)
        return int(triton.cdiv(programs, device.multiprocessors) * (tile.rows + tile.columns))

    return min(candidates(device, stack, rows, is_routed), key=loads)
