"""Repacks every quantized format into the one layout that the GPU holds, which unpacking.py reads.

A weight is `level * scale + offset`, with both factors stored per group in the model's dtype.

A matrix is cut into strips of 8 rows, and its inputs into chunks of 128. A strip has a few planes of int32
words: the codes' low 4 bits (or 2, of narrower codes), their higher bits, and each kind of factor. A plane is
[chunk][row][word], so a warp reads whole cache lines. The codes are in the order in which a tensor core's
lanes take them, so that unpacking needs no shuffle: input `32 * word + 8 * pair + 2 * lane + half` is in word
`4 * lane + word`.
"""

from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from baton_kernels.groups import BLOCK, Grouping, Groups
from baton_kernels.triton.sizes import BYTE_GROUP, CHUNK, STRIP, WeightPacking


def pack_groups(
    packing: WeightPacking, grouping: Grouping, groups: Groups, dtype: torch.dtype, place: torch.device
) -> list[Tensor]:
    """Repack the codes unchanged, and fold each super-block's factors into those of its groups."""
    codes, scales, block_scales, offsets, block_offsets = (
        None if array is None else torch.tensor(array, device=place) for array in groups
    )
    assert codes is not None and scales is not None and block_scales is not None

    def folded(of_groups: Tensor, of_blocks: Tensor) -> Tensor:
        return of_blocks.repeat_interleave(BLOCK // grouping.size, 1)[:, : of_groups.shape[1]] * of_groups

    scales = folded(scales, block_scales)
    if packing.levels:
        middle = 0
        if packing.bits == 4:  # this table is sorted
            codes = codes.new_tensor(np.argsort(np.argsort(grouping.levels, kind="stable")))[codes.int()]
    else:  # the kernels centre levels on the middle code, which keeps offsets and their rounding errors small
        middle = grouping.levels[len(grouping.levels) // 2]
        codes = codes ^ 128 if packing.bits == 8 else codes
    if offsets is None:
        assert middle == 0
        return _planes(packing, codes, [scales.to(dtype)])
    offsets = -offsets * scales if block_offsets is None else folded(offsets, block_offsets)
    return _planes(packing, codes, [scales.to(dtype), (middle * scales + offsets).to(dtype)])


def pack_int8(packing: WeightPacking, values: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Quantize floats to int8. A non-finite value makes its group's scale non-finite."""
    groups = _in_groups(values.float())
    scales = (groups.abs().amax(2) / 127).to(dtype).clamp(min=torch.finfo(dtype).tiny)
    levels = (groups / scales[..., None]).round().nan_to_num(0).clamp(-128, 127)
    return _planes(packing, levels.to(torch.int8).view(torch.uint8).flatten(1), [scales])


def pack_fp8(packing: WeightPacking, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Repack fp8 codes. The kernels would read a NaN code as a number, so its group's scale becomes NaN."""
    has_nan = (_in_groups(codes) & 127 == 127).any(2)
    return _planes(packing, codes, [scales.masked_fill(has_nan, torch.nan).to(dtype)])


def _in_groups(values: Tensor) -> Tensor:
    return torch.unflatten(pad(values, (0, -values.shape[1] % BYTE_GROUP)), 1, (-1, BYTE_GROUP))


def _planes(packing: WeightPacking, codes: Tensor, factors: list[Tensor]) -> list[Tensor]:
    """Lay codes and factors out as planes of [row, chunk, word]."""

    def padded(values: Tensor, inputs_each: int) -> Tensor:
        return pad(values, (0, packing.chunks * CHUNK // inputs_each - values.shape[1]))

    of_word = 32 // packing.group
    planes = _code_planes(packing, padded(codes, 1))
    planes += [padded(kind, packing.group)[:, part::of_word] for kind in factors for part in range(of_word)]
    return [part.reshape(len(codes), packing.chunks, -1).contiguous().view(torch.int32) for part in planes]


def _code_planes(packing: WeightPacking, codes: Tensor) -> list[Tensor]:
    """Pack the codes. A word's low 16 bits hold the first half of each pair, unless levels use a table."""
    # The axes become row, chunk, lane, word, half and pair.
    codes = codes.reshape(len(codes), -1, 4, 4, 4, 2).permute(0, 1, 4, 2, 5, 3)
    if packing.bits == 8:
        return [codes[..., :2], codes[..., 2:]]
    if packing.levels:
        codes = codes.transpose(-1, -2)

    def plane(fields: Tensor, width: int) -> Tensor:
        """Pack `width`-bit fields. A nibble gathers those of one position in `4 / width` words."""
        words = torch.unflatten(fields, 3, (width, -1)).unbind(4)
        nibbles = reduce(torch.bitwise_or, (word << width * at for at, word in enumerate(words)))
        return nibbles[..., ::2] | nibbles[..., 1::2] << 4

    low_bits = 2 if packing.bits < 4 else 4
    if packing.bits == low_bits:
        return [plane(codes, low_bits)]
    return [plane(codes & (1 << low_bits) - 1, low_bits), plane(codes >> low_bits, packing.bits - low_bits)]


def store(planes: list[Tensor], rows: Tensor, interleaved: slice) -> None:
    """Write planes into `rows`, which are whole strips. `interleaved` selects the rows of each strip."""
    strips, (_, chunks, _) = rows.view(len(rows) // STRIP, -1), planes[0].shape
    targets = torch.split(strips, [chunks * STRIP * plane.shape[2] for plane in planes], 1)
    for plane, whole in zip(planes, targets, strict=True):
        target = torch.unflatten(whole, 1, (chunks, STRIP, -1))[:, :, interleaved].transpose(1, 2)
        missing = target.shape[0] * target.shape[1] - len(plane)
        target.copy_(pad(plane, (0, 0, 0, 0, 0, missing)).view(target.shape))
