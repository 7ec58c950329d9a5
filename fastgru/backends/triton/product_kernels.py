"""Kernels for the GRU's products over all steps. `layer` has the layouts.

Each rounds its left operand to TF32, which passes through registers anyway. The right one goes
straight to the tensor cores, which truncate it.
"""

import triton
import triton.language as tl

from fastgru.backends.triton.launch import Floats, Integers
from fastgru.backends.triton.primitives import (
    as_mask,
    as_operand,
    dot,
    for_direction,
    is_given,
    load_float,
    loop_bound,
    store_float,
)


@triton.jit
def project(
    x: tl.tensor,
    w_forward: tl.tensor,
    w_reverse: tl.tensor,
    b_forward: tl.tensor,
    b_reverse: tl.tensor,
    gates: tl.tensor,
    positions: tl.int32,
    FEATURES: tl.constexpr,
    HIDDEN: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    rows, columns = _output_tile(3 * HIDDEN, ROWS, COLUMNS)
    direction = tl.program_id(1)
    in_rows, in_columns = rows < positions, columns < 3 * HIDDEN
    left = x + rows.to(tl.int64) * FEATURES
    right = for_direction(direction, w_forward, w_reverse) + columns.to(tl.int64) * FEATURES
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, FEATURES, DEPTH):
        across, down = _depth_indices(start, DEPTH)
        inputs = tl.load(left + across, mask=in_rows & (across < FEATURES), other=0.0)
        weights = tl.load(right + down, mask=in_columns & (down < FEATURES), other=0.0)
        total = dot(as_operand(inputs, inputs.dtype, TF32), weights, total, TF32)
    bias = for_direction(direction, b_forward, b_reverse)
    total += load_float(bias + columns, is_given(bias) & in_columns)
    index = rows.to(tl.int64) * tl.num_programs(1) + direction
    store_float(gates + index * (SLOTS * HIDDEN) + columns, total, in_rows & in_columns)


@triton.jit
def input_gradient(
    gate_grads: tl.tensor,
    w_forward: tl.tensor,
    w_reverse: tl.tensor,
    grad_x: tl.tensor,
    positions: tl.int32,
    FEATURES: tl.constexpr,
    HIDDEN: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """Tensor cores read a right operand of TF32 only along the sum, so that case is transposed."""
    rows, columns = _output_tile(FEATURES, ROWS, COLUMNS)
    in_rows, in_columns = rows < positions, columns < FEATURES
    total = tl.zeros((COLUMNS, ROWS) if TF32 else (ROWS, COLUMNS), tl.float32)
    for direction in tl.static_range(DIRECTIONS):
        left = gate_grads + (rows.to(tl.int64) * DIRECTIONS + direction) * (4 * HIDDEN)
        right = (w_reverse if direction else w_forward) + columns
        for start in range(0, 3 * HIDDEN, DEPTH):
            across, down = _depth_indices(start, DEPTH)
            grads = tl.load(left + across, mask=in_rows & (across < 3 * HIDDEN), other=0.0)
            weight_rows = _input_weight_row(down, HIDDEN).to(tl.int64) * FEATURES
            weights = tl.load(right + weight_rows, mask=in_columns & (down < 3 * HIDDEN), other=0.0)
            if TF32:
                total = dot(as_operand(weights.T, weights.dtype, TF32), grads.T, total, TF32)
            else:
                total = dot(as_operand(grads, grads.dtype, TF32), weights, total, TF32)
    total = total.T if TF32 else total
    store_float(grad_x + rows.to(tl.int64) * FEATURES + columns, total, in_rows & in_columns)


@triton.jit
def weight_gradients(
    w_ih_forward: tl.tensor,
    w_hh_forward: tl.tensor,
    b_ih_forward: tl.tensor,
    b_hh_forward: tl.tensor,
    w_ih_reverse: tl.tensor,
    w_hh_reverse: tl.tensor,
    b_ih_reverse: tl.tensor,
    b_hh_reverse: tl.tensor,
    partials: Floats,  # float32 (spans, directions, w_ih | b_ih | w_hh | b_hh); null for 1 span
    gate_grads: tl.tensor,
    x: tl.tensor,
    saved: tl.tensor,
    lengths: Integers,
    positions: tl.int32,
    batch: tl.int32,
    span: tl.int32,
    FEATURES: tl.constexpr,
    HIDDEN: tl.constexpr,
    DIRECTIONS: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """Sum a span of positions. Column tiles are those of w_ih, one for b_ih, then w_hh, b_hh."""
    INPUT_TILES: tl.constexpr = (FEATURES + COLUMNS - 1) // COLUMNS + 1
    INPUT_SIZE: tl.constexpr = 3 * HIDDEN * (FEATURES + 1)
    tile, direction = tl.program_id(0), tl.program_id(2) % DIRECTIONS
    first = tl.program_id(2) // DIRECTIONS * span
    extent = (first, tl.minimum(span, positions - first), lengths, batch)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    grads = gate_grads + direction * (4 * HIDDEN) + rows
    grad_stride = DIRECTIONS * 4 * HIDDEN
    in_rows = rows < 3 * HIDDEN
    own = tl.program_id(2).to(tl.int64) * (INPUT_SIZE + 3 * HIDDEN * (HIDDEN + 1))
    if tile < INPUT_TILES:
        weight = for_direction(direction, w_ih_forward, w_ih_reverse)
        bias = for_direction(direction, b_ih_forward, b_ih_reverse)
        into = (weight, bias, partials, own, _input_weight_row(rows, HIDDEN))
        factors = (grads, grad_stride, in_rows, x, FEATURES)
        _sum_span(into, factors, tile, extent, FEATURES, HIDDEN, PADDED, COLUMNS, DEPTH, TF32)
    if tile >= INPUT_TILES:  # with `else`, the two loops would not share their shared memory
        weight = for_direction(direction, w_hh_forward, w_hh_reverse)
        bias = for_direction(direction, b_hh_forward, b_hh_reverse)
        into = (weight, bias, partials, own + INPUT_SIZE, rows)
        states = saved + (direction * 5 + 4) * HIDDEN
        factors = (grads + HIDDEN, grad_stride, in_rows, states, DIRECTIONS * 5 * HIDDEN)
        tile -= INPUT_TILES
        _sum_span(into, factors, tile, extent, HIDDEN, HIDDEN, PADDED, COLUMNS, DEPTH, TF32)


@triton.jit
def add_spans(
    w_ih_forward: tl.tensor,
    w_hh_forward: tl.tensor,
    b_ih_forward: tl.tensor,
    b_hh_forward: tl.tensor,
    w_ih_reverse: tl.tensor,
    w_hh_reverse: tl.tensor,
    b_ih_reverse: tl.tensor,
    b_hh_reverse: tl.tensor,
    partials: Floats,
    spans: tl.int32,
    FEATURES: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add the spans' partial gradients, always in the same order."""
    SIZE: tl.constexpr = 3 * HIDDEN * (FEATURES + HIDDEN + 2)
    direction = tl.program_id(1)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, loop_bound(spans), 4):
        for offset in tl.static_range(4):  # four loads in flight
            part = (start + offset) * tl.num_programs(1) + direction
            mask = as_mask(start + offset < spans) & (index < SIZE)
            total += load_float(partials + part.to(tl.int64) * SIZE + index, mask)
    index = _store_piece(w_ih_forward, w_ih_reverse, index, total, 3 * HIDDEN * FEATURES)
    index = _store_piece(b_ih_forward, b_ih_reverse, index, total, 3 * HIDDEN)
    index = _store_piece(w_hh_forward, w_hh_reverse, index, total, 3 * HIDDEN * HIDDEN)
    _store_piece(b_hh_forward, b_hh_reverse, index, total, 3 * HIDDEN)


@triton.jit
def _store_piece(
    forward: tl.tensor, reverse: tl.tensor, index: tl.tensor, total: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    """Store what falls in this tensor, and return the indices within the next."""
    piece = for_direction(tl.program_id(1), forward, reverse)
    store_float(piece + index, total, is_given(piece) & (index >= 0) & (index < SIZE))
    return index - SIZE


@triton.jit
def _sum_span(
    into: tl.tuple,
    factors: tl.tuple,
    tile: tl.tensor,
    extent: tl.tuple,
    WIDTH: tl.constexpr,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """One tile of `grads.T @ inputs` or, past its last column, of the sum of `grads`."""
    weight, bias, partials, own, weight_rows = into
    first, count, lengths, batch = extent
    grads, grad_stride, in_rows, inputs, input_stride = factors
    ROWS: tl.constexpr = grads.shape[0]
    if tile * COLUMNS < WIDTH:
        columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, loop_bound(count), DEPTH):
            across, down = _depth_indices(start, DEPTH)
            live = down < count
            if PADDED:  # a dead position's gradient is zero, but zero times NaN is not
                position = first + down
                live &= position // batch < tl.load(lengths + position % batch)
            left_tile = grads + (first + across).to(tl.int64) * grad_stride
            left = tl.load(left_tile, mask=in_rows & (across < count), other=0.0)
            right_tile = inputs + (first + down).to(tl.int64) * input_stride + columns
            right = tl.load(right_tile, mask=live & (columns < WIDTH), other=0.0)
            total = dot(as_operand(left, left.dtype, TF32), right, total, TF32)
        elements = weight_rows.to(tl.int64) * WIDTH + columns
        _store_sum(weight, partials, own, elements, total, in_rows & (columns < WIDTH))
    elif is_given(bias):
        lanes = tl.zeros((ROWS, DEPTH), tl.float32)
        for start in range(0, loop_bound(count), DEPTH):
            steps = start + tl.arange(0, DEPTH)[None, :]
            terms = grads + (first + steps).to(tl.int64) * grad_stride
            lanes += load_float(terms, in_rows & (steps < count))
        sums = tl.sum(lanes, 1, keep_dims=True)
        _store_sum(bias, partials, own + 3 * HIDDEN * WIDTH, weight_rows, sums, in_rows)


@triton.jit
def _store_sum(
    final: tl.tensor,
    partials: tl.tensor,
    own: tl.tensor,
    elements: tl.tensor,
    total: tl.tensor,
    mask: tl.tensor,
) -> None:
    if is_given(partials):
        store_float(partials + own + elements, total, mask)
    else:
        store_float(final + elements, total, mask)


@triton.jit
def _output_tile(WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Neighbouring programs share rows, so that the long operand is read from memory once."""
    TILES: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = tl.program_id(0) // TILES * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _depth_indices(start: tl.tensor, DEPTH: tl.constexpr) -> tl.tuple:
    indices = start + tl.arange(0, DEPTH)
    return indices[None, :], indices[:, None]


@triton.jit
def _input_weight_row(column: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    """Gate gradients are in the order n, r, z; weights in the order r, z, n."""
    return tl.where(column < HIDDEN, column + 2 * HIDDEN, column - HIDDEN)
