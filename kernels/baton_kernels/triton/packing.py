"""The one form in which the card holds every quantized format. unpacking.py reads it.

A weight is `level * scale + offset`, with a scale and an offset for each group, in the model's dtype.

A matrix is cut into strips of 8 rows, and its inputs into chunks of 128. A strip has a few planes of int32
words: the codes, their bits above the fourth, and each kind of factor. A plane is [chunk][row][word], so a
warp reads whole cache lines. The codes of a row's chunk lie in the order that a tensor core's lanes take
them, so unpacking moves nothing between lanes: input `32 * word + 8 * pair + 2 * lane + half` is in word
`4 * lane + word`.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from baton_kernels.groups import BLOCK, Grouping, Groups
from baton_kernels.triton.sizes import BYTE_GROUP, CHUNK, STRIP


@dataclass(frozen=True)
class Packing:
    """What kernels are compiled for."""

    chunks: int
    factor_words: int  # of four factors
    bits: int = 8  # of a code
    group: int = BYTE_GROUP
    has_offsets: bool = False
    is_fp8: bool = False
    # 16 uneven levels are looked up. These words have a byte for the size of each, from the lowest level up.
    levels: tuple[int, ...] | None = None

    @classmethod
    def of(
        cls, grouping: Grouping | None, inputs: int, dtype: torch.dtype, *, is_fp8: bool = False
    ) -> "Packing":
        """Without a `grouping`, the codes are int8 or fp8."""
        shape = -(-inputs // CHUNK), dtype.itemsize
        if grouping is None:
            return cls(*shape, is_fp8=is_fp8)
        ordered, levels = sorted(grouping.levels), None
        if grouping.levels != tuple(range(ordered[0], ordered[-1] + 1)):
            assert ordered[0] > -128 and ordered[7] <= 0 <= ordered[8], ordered
            levels = tuple(np.abs(ordered).astype(np.uint8).view("<i4").tolist())
        return cls(*shape, grouping.code_bits, grouping.size, grouping.offsets != "none", levels=levels)

    @property
    def has_small_levels(self) -> bool:
        """Whether all the levels that are looked up lie within 63 of zero."""
        return not any(sizes & 0x40404040 for sizes in self.levels or ())

    @property
    def factor_planes(self) -> int:
        """The scales and then the offsets, in a plane for each of the groups that share a word of codes."""
        return 32 // self.group * (1 + self.has_offsets)

    @property
    def row_words(self) -> int:
        return self.chunks * (4 * self.bits + self.factor_planes * self.factor_words)


def pack_groups(
    packing: Packing, grouping: Grouping, groups: Groups, dtype: torch.dtype, place: torch.device
) -> list[Tensor]:
    """Keep the codes as they came, and fold each block's factors into those of its groups."""
    codes, scales, block_scales, offsets, block_offsets = (
        None if each is None else torch.tensor(each, device=place) for each in groups
    )
    assert codes is not None and scales is not None and block_scales is not None

    def folded(own: Tensor, of_blocks: Tensor) -> Tensor:
        return of_blocks.repeat_interleave(BLOCK // grouping.size, 1)[:, : own.shape[1]] * own

    scales = folded(scales, block_scales)
    if packing.levels:
        ranks = np.argsort(np.argsort(grouping.levels, kind="stable"))
        codes, middle = codes.new_tensor(ranks)[codes.int()], 0
    else:  # the kernels count levels from the middle code, which keeps offsets and their rounding small
        middle = grouping.levels[len(grouping.levels) // 2]
        codes = codes ^ 128 if packing.bits == 8 else codes
    if offsets is None:
        assert middle == 0
        return _planes(packing, codes, [scales.to(dtype)])
    offsets = -offsets * scales if block_offsets is None else folded(offsets, block_offsets)
    return _planes(packing, codes, [scales.to(dtype), (middle * scales + offsets).to(dtype)])


def pack_int8(packing: Packing, values: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Round floats. A value that is not finite shows in its group's scale."""
    groups = _in_groups(values.float())
    scales = (groups.abs().amax(2) / 127).to(dtype).clamp(min=torch.finfo(dtype).tiny)
    levels = (groups / scales[..., None]).round().nan_to_num(0).clamp(-128, 127)
    return _planes(packing, levels.to(torch.int8).view(torch.uint8).flatten(1), [scales])


def pack_fp8(packing: Packing, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The kernels would take the code for NaN as a number, so it shows in its group's scale."""
    has_nan = (_in_groups(codes) & 127 == 127).any(2)
    return _planes(packing, codes, [scales.masked_fill(has_nan, torch.nan).to(dtype)])


def _in_groups(values: Tensor) -> Tensor:
    return torch.unflatten(pad(values, (0, -values.shape[1] % BYTE_GROUP)), 1, (-1, BYTE_GROUP))


def _planes(packing: Packing, codes: Tensor, factors: list[Tensor]) -> list[Tensor]:
    """Each is [row, chunk, word]."""

    def padded(values: Tensor, inputs_each: int) -> Tensor:
        return pad(values, (0, packing.chunks * CHUNK // inputs_each - values.shape[1]))

    of_word = 32 // packing.group
    planes = _code_planes(packing, padded(codes, 1))
    planes += [padded(each, packing.group)[:, part::of_word] for each in factors for part in range(of_word)]
    return [each.reshape(len(codes), packing.chunks, -1).contiguous().view(torch.int32) for each in planes]


def _code_planes(packing: Packing, codes: Tensor) -> list[Tensor]:
    """The low 16 bits of a word have the first half of each of its pairs, unless levels are looked up."""
    # The axes become row, chunk, lane, word, half and pair.
    codes = codes.reshape(len(codes), -1, 4, 4, 4, 2).permute(0, 1, 4, 2, 5, 3)
    if packing.levels:
        return [codes[..., 0, :] | codes[..., 1, :] << 4]
    if packing.bits == 8:
        return [codes[..., :2], codes[..., 2:]]

    def nibbles(fields: Tensor) -> Tensor:
        return fields[..., ::2] | fields[..., 1::2] << 4

    if packing.bits == 4:
        return [nibbles(codes)]
    # A nibble of the second plane has the high bits of the same place in several words.
    width = packing.bits - 4
    words = torch.unflatten(codes >> 4, 3, (width, -1)).unbind(4)
    high = reduce(torch.bitwise_or, (word << width * at for at, word in enumerate(words)))
    return [nibbles(codes & 15), nibbles(high)]


def store(planes: list[Tensor], rows: Tensor, turn: slice) -> None:
    """Write planes to `rows`, which are whole strips, taking the rows `turn` of each strip."""
    strips, (_, chunks, _) = rows.view(len(rows) // STRIP, -1), planes[0].shape
    targets = torch.split(strips, [chunks * STRIP * plane.shape[2] for plane in planes], 1)
    for plane, whole in zip(planes, targets, strict=True):
        target = torch.unflatten(whole, 1, (chunks, STRIP, -1))[:, :, turn].transpose(1, 2)
        missing = target.shape[0] * target.shape[1] - len(plane)
        target.copy_(pad(plane, (0, 0, 0, 0, 0, missing)).view(target.shape))
