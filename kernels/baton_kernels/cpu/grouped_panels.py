"""Packs group-quantized weights into the layout that `Grouping` describes in kernels/csrc/ops.h."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from baton_kernels.cache import Bytes
from baton_kernels.cpu import _native
from baton_kernels.groups import BLOCK, Grouping, Groups
from baton_kernels.weights import Floats

PANEL, STRIP = 16, 32

_T = TypeVar("_T", bound=np.generic)


def native(grouping: Grouping) -> _native.Grouping:
    lowest, highest = min(grouping.levels), max(grouping.levels)
    consecutive = grouping.levels == tuple(range(lowest, highest + 1))
    table = [0, 0] if consecutive else np.resize(np.array(grouping.levels, np.int8), 16).view("<u8").tolist()
    numbers = (_native.Number[name] for name in (grouping.scales, grouping.offsets, grouping.blocks))
    return _native.Grouping(grouping.code_bits, grouping.size, lowest, highest, *table, *numbers)


def panel_bytes(grouping: Grouping, inputs: int) -> int:
    terms, blocks = -(-inputs // STRIP) * STRIP, -(-inputs // BLOCK)
    scale_bits = terms // grouping.size * grouping.group_bits + blocks * grouping.block_bits
    return PANEL * (terms * grouping.code_bits + scale_bits) // 8


def panels(groups: Groups, grouping: Grouping, rows: int) -> Bytes:
    """Pack `groups` as [panel, byte], zero-padded to `rows` outputs and to whole strips of inputs."""
    terms = -(-groups.codes.shape[1] // STRIP) * STRIP
    count, blocks = terms // grouping.size, groups.block_scales.shape[1]
    # A part is an array of [panel, piece, byte], with the number of its pieces that go into each block.
    parts = [(_pack_codes(_padded(groups.codes, rows, terms), grouping.code_bits), BLOCK // STRIP)]
    for numbers, kind, width, share in (
        (groups.scales, grouping.scales, count, BLOCK // grouping.size),
        (groups.offsets, grouping.offsets, count, BLOCK // grouping.size),
        (groups.block_scales, grouping.blocks, blocks, 1),
        (groups.block_offsets, grouping.blocks, blocks, 1),
    ):
        if numbers is not None:
            stored = _pack_numbers(_padded(numbers, rows, width), kind)
            parts.append((stored, share // 2 if kind == "uint4" else share))
    pieces = [
        part[:, block * share : (block + 1) * share] for block in range(blocks) for part, share in parts
    ]
    return np.concatenate([piece.reshape(rows // PANEL, -1) for piece in pieces], axis=1)


def _padded(values: NDArray[_T], rows: int, width: int) -> NDArray[_T]:
    if values.shape == (rows, width):
        return np.ascontiguousarray(values)
    return np.pad(values, ((0, rows - len(values)), (0, width - values.shape[1])))


def _pack_codes(codes: Bytes, bits: int) -> Bytes:
    steps = codes.view(np.uint32).reshape(len(codes) // PANEL, PANEL, -1, 8).transpose(3, 0, 2, 1)
    words = list(steps)  # each is [panel, strip, output], with four codes in a word
    if bits == 2:
        words = [steps[at] | steps[at + 1] << 2 | steps[at + 2] << 4 | steps[at + 3] << 6 for at in (0, 4)]
    elif bits == 3:
        low, top = np.uint32(0x03030303), np.uint32(0x04040404)
        rest = (steps[6] & low) << 6, (steps[7] & low) << 6, (steps[6] & top) << 4 | (steps[7] & top) << 5
        words = [steps[2 * row] | steps[2 * row + 1] << 3 | rest[row] for row in range(3)]
    elif bits < 8:
        high_bits, nibbles = bits - 4, np.uint32(0x0F0F0F0F)
        words = [steps[at] & nibbles | (steps[at + 1] & nibbles) << 4 for at in range(0, 8, 2)]
        for row in np.split(steps, high_bits) if high_bits else ():
            shifted = [(step >> 4 & nibbles) << at * high_bits for at, step in enumerate(row)]
            words.append(np.bitwise_or.reduce(shifted))
    stacked: Bytes = np.ascontiguousarray(np.stack(words, axis=2)).view(np.uint8)
    return stacked.reshape(*stacked.shape[:2], -1)


def _pack_numbers(values: Floats, kind: str) -> Bytes:
    stored: NDArray[np.generic]
    if kind == "bfloat16":
        stored = (values.view(np.uint32) >> 16).astype(np.uint16)
    elif kind == "uint4":
        stored = (values[:, ::2] + 16 * values[:, 1::2]).astype(np.uint8)
    else:
        stored = values.astype("uint8" if kind == "zero_point" else kind)
    return np.ascontiguousarray(stored.reshape(-1, PANEL, stored.shape[1]).swapaxes(1, 2)).view(np.uint8)
