"""How the recurrent kernels cut up a call, given the card. The choices are a small fixed set."""

import functools
from typing import NamedTuple

import torch

from fastgru.backends.gpu.card import Card
from fastgru.backends.interface import on_tensor_cores
from fastgru.backends.sizes import ceil_div

STAGES = 3  # of a pipelined product's operands in shared memory


class Tiling(NamedTuple):
    rows: int
    units: int
    warps: int
    depth: int
    split: int = 1

    def grid(self, batch: int, hidden: int, directions: int) -> tuple[int, int, int]:
        return ceil_div(batch, self.rows), ceil_div(hidden, self.units), directions


STEPPED_TILES = ((16, 16), (16, 32), (32, 16), (64, 16), (32, 32), (64, 32), (64, 64))
_FORWARD_ONLY = (64, 16)  # backward reads three gates of each row, and does better with fewer rows

WARP_GROUP_ROWS = 64  # from here on four warps share one product, read from shared memory

_SHORTEST_DOT = 16
_OPERAND_REGISTER_BYTES = 128 * 1024  # half of a multiprocessor's registers


def padded(size: int) -> int:
    """The shortest side of a product's tile that covers `size`."""
    return max(_SHORTEST_DOT, 1 << (size - 1).bit_length())


@functools.lru_cache(maxsize=1024)
def stepped_tiling(
    card: Card,
    dtype: torch.dtype,
    tf32: bool,
    batch: int,
    hidden: int,
    directions: int,
    forward: bool,
) -> Tiling:
    """The smallest tile that needs no more than one program a multiprocessor, else the largest."""
    for rows, units in STEPPED_TILES:
        programs = ceil_div(batch, rows) * ceil_div(hidden, units) * directions
        if programs <= card.processors and (forward or (rows, units) != _FORWARD_ONLY):
            break
    if not on_tensor_cores(dtype, tf32):
        return Tiling(rows, units, 8 if rows * units > 512 else 4, _SHORTEST_DOT)
    size, depth = dtype.itemsize, padded(hidden)
    whole = _whole_vectors(hidden, dtype)  # other rows pass through registers, element by element
    if rows >= WARP_GROUP_ROWS:
        return Tiling(rows, units, max(4, units // 8), min(depth, (128 if whole else 64) // size))

    # A smaller tile's product is split over its warps, with the weights held where they fit.
    in_registers = (rows + 3 * units) * depth * size
    room = card.shared_bytes * 7 // 8  # the rest is for moving tiles between layouts
    fits = in_registers <= _OPERAND_REGISTER_BYTES and 3 * (rows + units) * depth * size <= room
    if fits and (whole or rows * units <= 512):
        warps = 8 if depth * size >= 512 and rows * units <= 512 else 4
    else:
        warps, depth = 4, min(depth, (512 if whole else 128) // size)
        while 3 * (STAGES - 1) * (rows + units) * depth * size > room:
            depth //= 2
    return Tiling(rows, units, warps, depth, warps if depth >= warps * _SHORTEST_DOT else 1)


def _whole_vectors(hidden: int, dtype: torch.dtype) -> bool:
    return hidden * dtype.itemsize % 16 == 0
