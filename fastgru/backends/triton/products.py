"""The GRU's products over all steps: the input projection and the gradients that mirror it.

They are Triton's because `torch.mm` has no per-call TF32 switch, and because one launch then
covers both directions, the biases and the padding. Large weight gradients are cuBLAS's.

The call's rounded length picks the blocks, and the layer's true length sizes the launch.
"""

import functools
from typing import NamedTuple

import torch

from fastgru.backends.gpu import card, cublas
from fastgru.backends.gpu.layer import WEIGHTS, Layer, by_name
from fastgru.backends.gpu.program import NULL, Program
from fastgru.backends.interface import Call, on_tensor_cores
from fastgru.backends.sizes import Count, ceil_div
from fastgru.backends.triton import product_kernels, tiles
from fastgru.backends.triton.launch import Kernel
from fastgru.backends.triton.tiles import padded

SHORTEST_SPAN = 1024  # positions; a shorter sum does not repay a second launch
_SPAN_BLOCK = 256
_MOST_GROUPS = 2**15 - 1  # per launch: times two directions, the limit of the grid's last axis
# From these many multiply-adds on, by element size, cuBLAS is faster despite its extra launches.
CUBLAS_WORK = {4: 5 * 10**9, 2: 5 * 10**10}


class Blocks(NamedTuple):
    rows: int
    columns: int
    depth: int
    tf32: bool

    def needed(self, rows: Count, columns: int) -> Count:
        return ceil_div(rows, self.rows) * ceil_div(columns, self.columns)


def project(program: Program, call: Call, layer: Layer) -> None:
    """Fill the first three slots of `gates`."""
    positions, features, hidden = call.positions, layer.input_size, call.hidden
    blocks = _blocks(call, positions, 3 * hidden, features)
    if _widens(call.device, blocks, features, hidden, positions // 128 * (3 * hidden // 256)):
        blocks = blocks._replace(rows=128, columns=256)
    kernel = _kernel("project", call.dtype, blocks, features, hidden, SLOTS=layer.slots)
    kernel.add(
        program, (blocks.needed(layer.positions, 3 * hidden), call.directions, 1), vars(layer)
    )


def input_gradient(program: Program, call: Call, layer: Layer) -> None:
    positions, features, hidden = call.positions, layer.input_size, call.hidden
    blocks = _blocks(call, positions, features, 3 * hidden)
    if _widens(call.device, blocks, features, hidden, positions // 256 * (features // 128)):
        blocks = blocks._replace(rows=256, columns=128)
    kernel = _kernel(
        "input_gradient", call.dtype, blocks, features, hidden, DIRECTIONS=call.directions
    )
    kernel.add(program, (blocks.needed(layer.positions, features), 1, 1), vars(layer))


def weight_gradients(program: Program, call: Call, layer: Layer) -> None:
    """Long sums are split into spans of positions, without atomics."""
    positions, features, hidden = call.positions, layer.input_size, call.hidden
    dtype, directions, groups = call.dtype, call.directions, layer.groups
    large = positions * 3 * hidden * (features + hidden) >= CUBLAS_WORK[dtype.itemsize]
    if large and not groups and on_tensor_cores(dtype, call.tf32) and cublas.serves(call.device):
        cublas.weight_gradients(program, call, layer)
        return

    # A span's partial sums take no more memory than its part of the input and the states.
    most_spans = groups or ceil_div(positions, max(SHORTEST_SPAN, 3 * hidden * 4 // dtype.itemsize))
    blocks = _blocks(call, 3 * hidden, max(features, hidden), SHORTEST_SPAN, 2 * most_spans)
    of_input, of_hidden = (ceil_div(width, blocks.columns) for width in (features, hidden))
    column_tiles = of_input + 1 + (of_hidden + 1) * (1 if call.form.reset_after else 2)
    row_tiles = ceil_div(3 * hidden, blocks.rows)
    kernel = _kernel(
        *("weight_gradients", dtype, blocks, features, hidden),
        DIRECTIONS=directions,
        SLOTS=layer.slots,
        RESET_AFTER=call.form.reset_after,
        PADDED=call.ragged and call.packed_positions is None,
        GROUPED=groups > 0,
    )
    results = by_name(layer.grad_weights, directions)
    arguments = vars(layer) | {f"grad_{name}": results.get(name, NULL) for name in WEIGHTS}
    arguments.update(partials=NULL, first_group=0)
    if groups:
        for first in range(0, groups, _MOST_GROUPS):
            grid = (column_tiles, row_tiles, min(groups - first, _MOST_GROUPS) * directions)
            arguments.update(span=layer.positions // groups, first_group=first)
            kernel.add(program, grid, arguments)
        return

    programs = (of_input + of_hidden) * row_tiles * directions
    room = 2 * card.identify(call.device).processors // programs
    most_spans = max(1, min(most_spans, room))
    span = ceil_div(layer.positions, most_spans * blocks.depth) * blocks.depth
    spans, size = ceil_div(layer.positions, span), 3 * hidden * (features + hidden + 2)
    arguments.update(span=span, spans=spans)
    if most_spans > 1:
        arguments["partials"] = program.scratch(
            "partials", spans * directions * size, torch.float32
        )
    kernel.add(program, (column_tiles, row_tiles, spans * directions), arguments)
    if most_spans > 1:
        grid = (ceil_div(size, _SPAN_BLOCK), directions, 1)
        _span_adder(dtype, features, hidden).add(program, grid, arguments)


def _blocks(call: Call, rows: int, columns: int, depth: int, copies: int = 1) -> Blocks:
    """Large blocks if `copies` such products still occupy every multiprocessor, else small."""
    if not on_tensor_cores(call.dtype, call.tf32):
        return Blocks(64, min(64, padded(columns)), 16, tf32=False)
    depth = min(128 // call.dtype.itemsize, padded(depth))
    large = Blocks(128, min(128, padded(columns)), depth, tf32=call.dtype == torch.float32)
    if large.needed(rows, columns) * copies >= card.identify(call.device).processors:
        return large
    return large._replace(rows=64, columns=min(64, large.columns))


def _widens(device: torch.device, blocks: Blocks, features: int, hidden: int, count: int) -> bool:
    """Whether to take `count` blocks of 128 by 256.

    In TF32 the left operand passes through registers, which a wider right one repays.
    """
    limits = card.identify(device)
    fits = tiles.STAGES * (128 + 256) * blocks.depth * 4 <= limits.shared_bytes * 2 // 3
    whole_vectors = features % 4 == hidden % 4 == 0
    return blocks.tf32 and fits and whole_vectors and count >= limits.processors


@functools.cache
def _kernel(
    name: str, dtype: torch.dtype, blocks: Blocks, features: int, hidden: int, **more: int
) -> Kernel:
    constants = {field.upper(): value for field, value in blocks._asdict().items()}
    constants.update(more, FEATURES=features, HIDDEN=hidden)
    warps = 8 if blocks.rows * blocks.columns > 64 * 128 else 4
    function = getattr(product_kernels, name)
    return Kernel(function, dtype, constants, num_warps=warps, num_stages=tiles.STAGES)


@functools.cache
def _span_adder(dtype: torch.dtype, features: int, hidden: int) -> Kernel:
    constants = {"FEATURES": features, "HIDDEN": hidden, "BLOCK": _SPAN_BLOCK}
    return Kernel(product_kernels.add_spans, dtype, constants, num_warps=4)
