"""How the recurrent kernels cut up a call, given the card. The choices are a small fixed set."""

import functools
from typing import Any, NamedTuple

import torch

STAGES = 3  # of a pipelined product's operands in shared memory


class Card(NamedTuple):
    processors: int
    shared_bytes: int  # the most that one program may use


class Tiling(NamedTuple):
    rows: int
    units: int
    warps: int
    depth: int = 0  # this and `split` are for the stepped and grid kernels
    split: int = 1
    stages: int = STAGES
    transposed: bool = False

    def grid(self, batch: int, hidden: int, directions: int) -> tuple[int, int, int]:
        return ceil_div(batch, self.rows), ceil_div(hidden, self.units), directions


INTERPRETER = Card(processors=8, shared_bytes=227 * 1024)
STEPPED_TILES = ((16, 16), (32, 16), (16, 32), (32, 32), (64, 32), (64, 64))

_SHORTEST_DOT = 16
_SMALL_TILE = 512  # elements: too few for eight warps to share
_OPERAND_REGISTER_BYTES = 128 * 1024  # half of a multiprocessor's registers


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    properties: Any = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.shared_memory_per_block_optin)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def padded(size: int) -> int:
    """The shortest side of a product's tile that covers `size`."""
    return max(_SHORTEST_DOT, 1 << (size - 1).bit_length())


def on_tensor_cores(dtype: torch.dtype, tf32: bool) -> bool:
    return tf32 or dtype != torch.float32


def resident_tiling(
    card: Card, dtype: torch.dtype, tf32: bool, batch: int, hidden: int, directions: int
) -> Tiling | None:
    """None if the weights do not fit on one multiprocessor."""
    units = padded(hidden)
    if not on_tensor_cores(dtype, tf32):
        return Tiling(8, units, warps=units // 8) if units <= 32 else None
    if units > 128 or 3 * units * (units + 16) * dtype.itemsize > card.shared_bytes:
        return None
    # Fewer rows make a step shorter while multiprocessors are idle, and need fewer registers.
    idle = ceil_div(batch, 8) * directions <= card.processors
    return Tiling(8 if idle or units * dtype.itemsize > 256 else 16, units, warps=units // 16)


def grid_tiling(
    card: Card, dtype: torch.dtype, tf32: bool, batch: int, hidden: int, directions: int
) -> Tiling:
    """The stepped kernel's tile. A small one is split over its warps, with the weights held."""
    tiling = stepped_tiling(card, dtype, tf32, batch, hidden, directions)
    rows, units = tiling.rows, tiling.units
    if rows * units > _SMALL_TILE or not on_tensor_cores(dtype, tf32):
        return tiling
    depth = padded(hidden)
    in_registers = (rows + 3 * units) * depth * dtype.itemsize
    in_shared_memory = 3 * (rows + units) * depth * dtype.itemsize
    if in_registers > _OPERAND_REGISTER_BYTES or in_shared_memory > card.shared_bytes * 7 // 8:
        # These products keep one stage in registers, as they do any row of unaligned elements.
        deepest = depth if _whole_vectors(hidden, dtype) else 128
        depth = _streamed_depth(card, (STAGES - 1) * (rows + units) * dtype.itemsize, deepest)
    warps = 8 if depth * dtype.itemsize >= 512 or 128 <= depth < hidden else 4
    return Tiling(rows, units, warps, depth, warps if depth >= warps * _SHORTEST_DOT else 1)


def stepped_tiling(
    card: Card, dtype: torch.dtype, tf32: bool, batch: int, hidden: int, directions: int
) -> Tiling:
    """The smallest tile that needs no more than one program a multiprocessor, else the largest.

    A launch outlasts a small tile's product, so nothing is gained by splitting it.
    """
    for rows, units in STEPPED_TILES:
        if ceil_div(batch, rows) * ceil_div(hidden, units) * directions <= card.processors:
            break
    warps = 8 if rows * units > _SMALL_TILE else 4
    if not on_tensor_cores(dtype, tf32):
        return Tiling(rows, units, warps, _SHORTEST_DOT)
    deepest = min(padded(hidden), (256 if _whole_vectors(hidden, dtype) else 64) // dtype.itemsize)
    depth = _streamed_depth(card, STAGES * (rows + units) * dtype.itemsize, deepest)
    return Tiling(rows, units, warps, depth)


TILINGS = {"resident": resident_tiling, "stepped": stepped_tiling, "grid": grid_tiling}


def _streamed_depth(card: Card, bytes_a_unit: int, depth: int) -> int:
    """Halve the depth until the three gates' operands, which backward streams, fit."""
    budget = card.shared_bytes * 3 // 4  # the rest is for moving tiles between layouts
    while depth > _SHORTEST_DOT and 3 * depth * bytes_a_unit > budget:
        depth //= 2
    return depth


def _whole_vectors(hidden: int, dtype: torch.dtype) -> bool:
    return hidden * dtype.itemsize % 16 == 0
