"""How the recurrent kernels cut up a call, given the card. The choices are a small fixed set."""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    processors: int
    shared_bytes: int  # the most that one program may use


class Tiling(NamedTuple):
    rows: int
    units: int
    warps: int
    depth: int = 0  # this and `split` are for the stepped and grid kernels
    split: int = 1

    def grid(self, batch: int, hidden: int, directions: int) -> tuple[int, int, int]:
        return ceil_div(batch, self.rows), ceil_div(hidden, self.units), directions


INTERPRETER = Card(processors=8, shared_bytes=227 * 1024)
STAGES = 3  # of a pipelined product's operands in shared memory
STEPPED_TILES = ((16, 16), (32, 16), (16, 32), (32, 32), (64, 32), (64, 64), (128, 64))

_SHORTEST_DOT = 16
_OPERAND_REGISTER_BYTES = 128 * 1024  # half of a multiprocessor's registers


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    properties = torch.cuda.get_device_properties(device)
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
    # Fewer rows make a step shorter, for as long as there are idle multiprocessors.
    rows = 8 if ceil_div(batch, 8) * directions <= card.processors else 16
    largest = 128 if on_tensor_cores(dtype, tf32) else 64
    if units > largest or 3 * units * (units + 16) * dtype.itemsize > card.shared_bytes:
        return None
    return Tiling(rows, units, warps=units // (16 if on_tensor_cores(dtype, tf32) else 8))


def stepped_tiling(
    card: Card, dtype: torch.dtype, tf32: bool, batch: int, hidden: int, directions: int
) -> Tiling:
    """The smallest tile that needs no more than one program a multiprocessor, else the largest."""
    for rows, units in STEPPED_TILES:
        if ceil_div(batch, rows) * ceil_div(hidden, units) * directions <= card.processors:
            break
    return fit_depth(card, dtype, tf32, hidden, rows, units)


def fit_depth(
    card: Card, dtype: torch.dtype, tf32: bool, hidden: int, rows: int, units: int
) -> Tiling:
    warps = 8 if rows * units > 2048 else 4
    if not on_tensor_cores(dtype, tf32):
        return Tiling(rows, units, 8 if rows * units > 512 else 4, _SHORTEST_DOT)
    budget = card.shared_bytes * 3 // 4  # the rest is for moving tiles between layouts
    depth = padded(hidden)
    held_bytes = (rows + 3 * units) * depth * dtype.itemsize
    small = rows * units <= 512
    if small and held_bytes <= min(budget, _OPERAND_REGISTER_BYTES):
        warps = 8 if held_bytes > _OPERAND_REGISTER_BYTES // 4 else 4
    else:
        streamed_bytes = STAGES * 3 * (rows + units) * dtype.itemsize
        while depth > _SHORTEST_DOT and depth * streamed_bytes > budget:
            depth //= 2
    split = warps if small and depth >= warps * _SHORTEST_DOT else 1
    return Tiling(rows, units, warps, depth, split)
