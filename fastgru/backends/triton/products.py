"""The GRU's products over all steps: the input projection and the gradients that mirror it.

They are Triton's because `torch.mm` has no per-call TF32 switch, and because one launch then
covers both directions, the biases and the padding. All tensors are contiguous.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastgru.backends.triton import product_kernels, tiles
from fastgru.backends.triton.launch import Kernel, Pointer, each_direction, or_null
from fastgru.backends.triton.tiles import ceil_div, padded
from fastgru.seam import Layout

SHORTEST_SPAN = 1024  # positions; a shorter sum does not repay a second launch
_SPAN_BLOCK = 256


class Blocks(NamedTuple):
    rows: int
    columns: int
    depth: int
    tf32: bool

    def needed(self, rows: int, columns: int) -> int:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)


def project(
    x: Tensor, w_ih: Sequence[Tensor], b_ih: Sequence[Tensor], gates: Tensor, tf32: bool
) -> None:
    """Fill the first three slots of `gates`."""
    positions, directions, slots, hidden = gates.shape
    features, dtype = x.shape[-1], x.dtype
    blocks = _blocks(x.device, dtype, tf32, positions, 3 * hidden, features)
    _kernel("project", blocks, FEATURES=features, HIDDEN=hidden, SLOTS=slots).launch(
        x.device,
        (blocks.needed(positions, 3 * hidden), directions, 1),
        (x, *each_direction(w_ih, dtype), *each_direction(b_ih, dtype), gates),
        (positions,),
    )


def input_gradient(gate_grads: Tensor, w_ih: Sequence[Tensor], grad_x: Tensor, tf32: bool) -> None:
    positions, directions, _, hidden = gate_grads.shape
    features, dtype = grad_x.shape[-1], grad_x.dtype
    blocks = _blocks(grad_x.device, dtype, tf32, positions, features, 3 * hidden)
    kernel = _kernel(
        "input_gradient", blocks, FEATURES=features, HIDDEN=hidden, DIRECTIONS=directions
    )
    kernel.launch(
        grad_x.device,
        (blocks.needed(positions, features), 1, 1),
        (gate_grads, *each_direction(w_ih, dtype), grad_x),
        (positions,),
    )


def weight_gradients(
    gate_grads: Tensor, x: Tensor, saved: Tensor, bias: bool, layout: Layout, tf32: bool
) -> list[Tensor]:
    """The gradients of all weights, in their order. Long sums are split, without atomics."""
    positions, directions, _, hidden = gate_grads.shape
    features, dtype, device = x.shape[-1], x.dtype, x.device
    shapes = [(3 * hidden, features), (3 * hidden, hidden), (3 * hidden,), (3 * hidden,)]
    grads = [x.new_empty(shape) for shape in shapes[: 4 if bias else 2] * directions]
    results: list[Pointer] = [*grads[:4], *grads[-4:]]
    if not bias:
        results = [*grads[:2], dtype, dtype, *grads[-2:], dtype, dtype]

    most_spans = ceil_div(positions, SHORTEST_SPAN)
    widest = max(features, hidden)
    blocks = _blocks(device, dtype, tf32, 3 * hidden, widest, SHORTEST_SPAN, 2 * most_spans)
    column_tiles = ceil_div(features, blocks.columns) + ceil_div(hidden, blocks.columns)
    row_tiles = ceil_div(3 * hidden, blocks.rows)
    room = 2 * tiles.card_of(device).processors // (column_tiles * row_tiles * directions)
    span = ceil_div(positions, max(1, min(most_spans, room)) * blocks.depth) * blocks.depth
    spans = ceil_div(positions, span)
    size = 3 * hidden * (features + hidden + 2)
    partials = x.new_empty((spans, directions, size), dtype=torch.float32) if spans > 1 else None

    kernel = _kernel(
        "weight_gradients",
        blocks,
        FEATURES=features,
        HIDDEN=hidden,
        DIRECTIONS=directions,
        PADDED=layout.lengths is not None and layout.offsets is None,
    )
    lengths = or_null(layout.lengths, torch.int64)
    kernel.launch(
        device,
        (column_tiles + 2, row_tiles, spans * directions),
        (*results, or_null(partials, torch.float32), gate_grads, x, saved, lengths),
        (positions, layout.batch, span),
    )
    if partials is not None:
        grid = (ceil_div(size, _SPAN_BLOCK), directions, 1)
        _span_adder(features, hidden).launch(device, grid, (*results, partials), (spans,))
    return grads


@functools.lru_cache(maxsize=4096)
def _blocks(
    device: torch.device,
    dtype: torch.dtype,
    tf32: bool,
    rows: int,
    columns: int,
    depth: int,
    copies: int = 1,
) -> Blocks:
    """Large blocks if `copies` such products still occupy every multiprocessor, else small."""
    if not tiles.on_tensor_cores(dtype, tf32):
        return Blocks(64, min(64, padded(columns)), 16, tf32=False)
    depth = min(128 // dtype.itemsize, padded(depth))
    large = Blocks(128, min(128, padded(columns)), depth, tf32=dtype == torch.float32)
    if large.needed(rows, columns) * copies >= tiles.card_of(device).processors:
        return large
    return large._replace(rows=64, columns=min(64, large.columns))


@functools.cache
def _kernel(name: str, blocks: Blocks, **sizes: int) -> Kernel:
    constants = {field.upper(): value for field, value in blocks._asdict().items()}
    warps = 8 if blocks.rows * blocks.columns > 64 * 128 else 4
    function = getattr(product_kernels, name)
    return Kernel(function, constants | sizes, num_warps=warps, num_stages=tiles.STAGES)


@functools.cache
def _span_adder(features: int, hidden: int) -> Kernel:
    constants = {"FEATURES": features, "HIDDEN": hidden, "BLOCK": _SPAN_BLOCK}
    return Kernel(product_kernels.add_spans, constants, num_warps=4)
