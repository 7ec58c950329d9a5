"""The stepped and grid kernels: a program owns a tile of rows by a few hidden units.

A launch walks the turns `first` to `last`. Given one turn a launch this is the stepped kernel.
Given all of them it is the grid kernel, and its programs meet at a barrier between turns.

A product covers `DEPTH` hidden units at a time. If that is all of them, the weights are loaded
once and stay on chip. A small tile cannot occupy several warps, so each of `SPLIT` warps may take
a part of the depth, as one matrix of a batched product; the parts are summed at the end.
"""

import triton
import triton.language as tl

from fastgru.backends.triton.barrier import arrive, wait
from fastgru.backends.triton.gates import open_gates
from fastgru.backends.triton.launch import Flags, Floats, Integers
from fastgru.backends.triton.primitives import (
    as_mask,
    as_operand,
    for_direction,
    is_given,
    spread_out,
    store_float,
)
from fastgru.backends.triton.step import (
    as_operands,
    dot_each_gate,
    earlier_gradient,
    load_biases,
    load_lengths,
    load_projected,
    load_saved,
    load_state,
    load_weights,
    locate,
    locate_states,
    own_tile,
    store_gate_gradients,
    store_step,
)

# Up to this size, a turn's loads overlap its wait. A larger tile has no registers to spare.
PREFETCHED_TILE = tl.constexpr(512)


@triton.jit
def stepped_forward(
    gates: tl.tensor,
    w_forward: tl.tensor,
    w_reverse: tl.tensor,
    b_forward: tl.tensor,
    b_reverse: tl.tensor,
    h0: tl.tensor,
    output: tl.tensor,
    h_n: tl.tensor,
    offsets: Integers,
    lengths: Integers,
    reset: Flags,
    exchange: tl.tensor,  # (2, directions, batch, hidden): a turn reads one half, writes the other
    carry: Floats,  # float32 states, from one launch to the next
    counters: Integers,
    steps: tl.int32,
    batch: tl.int32,
    first: tl.int32,
    last: tl.int32,
    HIDDEN: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = gates.dtype.element_ty
    tile = own_tile(ROWS, UNITS)
    rows, units, direction, directions = tile
    timeline = (offsets, reset, load_lengths(lengths, rows, steps, batch), steps, batch)
    across, down, zeros = _product_shape(ROWS, UNITS, DEPTH, SPLIT)
    w_hh = for_direction(direction, w_forward, w_reverse)
    if DEPTH >= HIDDEN:
        held = as_operands(load_weights(w_hh, units, down, HIDDEN), DTYPE, TF32)
    biases = load_biases(for_direction(direction, b_forward, b_reverse), units, HIDDEN)
    own, owned = locate_states(tile, batch, HIDDEN)
    state = _resume(h0, carry, first, own, owned)
    half = directions.to(tl.int64) * batch * HIDDEN
    row_starts = (direction.to(tl.int64) * batch + rows) * HIDDEN

    step = first
    while step < last:
        place = locate(step, tile, timeline)
        if ROWS * UNITS <= PREFETCHED_TILE:
            projected = load_projected(gates, place, units, HIDDEN, SLOTS)
        if step > first:
            wait(counters, step - first)
        source = tl.where(step == 0, h0, exchange + (step % 2) * half) + row_starts
        nonzero = place[1] & ~place[3] & (as_mask(step > 0) | is_given(h0))
        sums = (zeros, zeros, zeros)
        for start in range(0, HIDDEN, DEPTH):
            operand = _load_operand(source, nonzero, start + across, HIDDEN, TF32)
            weights = held if DEPTH >= HIDDEN else load_weights(w_hh, units, start + down, HIDDEN)
            sums = dot_each_gate((operand, operand, operand), weights, sums, TF32)
        hidden = (
            _join(sums[0], SPLIT) + biases[0],
            _join(sums[1], SPLIT) + biases[1],
            _join(sums[2], SPLIT) + biases[2],
        )
        if ROWS * UNITS > PREFETCHED_TILE:
            projected = load_projected(gates, place, units, HIDDEN, SLOTS)
        before = tl.where(place[3], 0.0, state)
        opened, after = open_gates(projected, hidden, before)
        state = tl.where(place[1], after, before)
        outbox = exchange + (1 - step % 2) * half
        store_float(outbox + own, state, owned & as_mask(step + 1 < steps))
        if step + 1 < last:
            arrive(counters)
        else:
            tl.debug_barrier()  # what follows overwrites the projection and the carry
        store_step(gates, output, opened, before, after, place, units, HIDDEN, SLOTS)
        step += 1
    store_float(carry + own, state, owned & as_mask(last < steps))
    store_float(h_n + own, state, owned & as_mask(last == steps))


@triton.jit
def stepped_backward(
    saved: tl.tensor,
    w_forward: tl.tensor,
    w_reverse: tl.tensor,
    grad_output: tl.tensor,
    grad_h_n: tl.tensor,
    gate_grads: tl.tensor,  # programs also exchange through it
    grad_h0: tl.tensor,
    offsets: Integers,
    lengths: Integers,
    reset: Flags,
    carry: Floats,
    counters: Integers,
    steps: tl.int32,
    batch: tl.int32,
    first: tl.int32,
    last: tl.int32,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
    TF32: tl.constexpr,
    TRANSPOSED: tl.constexpr,  # each gate's weights are
) -> None:
    """A turn finishes the later step's product, then starts its own. h0 takes one more turn."""
    DTYPE: tl.constexpr = saved.dtype.element_ty
    tile = own_tile(ROWS, UNITS)
    rows, units, direction, _directions = tile
    timeline = (offsets, reset, load_lengths(lengths, rows, steps, batch), steps, batch)
    across, down, zeros = _product_shape(ROWS, UNITS, DEPTH, SPLIT)
    w_hh = for_direction(direction, w_forward, w_reverse)
    if DEPTH >= HIDDEN:
        held = as_operands(load_weights(w_hh, down, units, HIDDEN), DTYPE, TF32)
    own, owned = locate_states(tile, batch, HIDDEN)
    bypass = _resume(grad_h_n, carry, first, own, owned)

    turn = first
    while turn < last:
        place = locate(steps - 1 - turn, tile, timeline)
        later = locate(steps - turn, tile, timeline)
        if ROWS * UNITS <= PREFETCHED_TILE:
            loaded = load_saved(saved, grad_output, place, units, HIDDEN)
        if turn > first:
            wait(counters, turn - first)
        source = gate_grads + later[0] * (4 * HIDDEN) + HIDDEN
        sums = (zeros, zeros, zeros)
        for start in range(0, HIDDEN, DEPTH):
            if DEPTH >= HIDDEN:
                weights = held
            elif TRANSPOSED:
                weights = load_weights(w_hh, units, start + down, HIDDEN)
            else:
                weights = load_weights(w_hh, start + down, units, HIDDEN)
            operands = (
                _load_operand(source, later[1], start + across, HIDDEN, TF32),
                _load_operand(source + HIDDEN, later[1], start + across, HIDDEN, TF32),
                _load_operand(source + 2 * HIDDEN, later[1], start + across, HIDDEN, TF32),
            )
            sums = dot_each_gate(operands, weights, sums, TF32)
        grad_state = earlier_gradient(bypass, _join(sums[0] + sums[1] + sums[2], SPLIT), later)
        if ROWS * UNITS > PREFETCHED_TILE:
            loaded = load_saved(saved, grad_output, place, units, HIDDEN)
        bypass = store_gate_gradients(gate_grads, loaded, grad_state, place, units, HIDDEN)[1]
        if turn + 1 < last:
            arrive(counters)
        turn += 1
    tl.debug_barrier()  # what follows overwrites the carry
    store_float(carry + own, bypass, owned & is_given(carry))
    store_float(grad_h0 + own, bypass, owned & as_mask(last > steps))


@triton.jit
def _resume(
    initial: tl.tensor, carry: tl.tensor, first: tl.tensor, own: tl.tensor, owned: tl.tensor
) -> tl.tensor:
    fresh = load_state(initial, own, owned & as_mask(first == 0))
    return tl.where(first == 0, fresh, load_state(carry, own, owned & as_mask(first > 0)))


@triton.jit
def _product_shape(
    ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr
) -> tl.tuple:
    """The depth's indices in the left operand and in the right one, and an empty sum."""
    within = tl.arange(0, DEPTH // SPLIT)
    if SPLIT == 1:
        shape = within[None, :], within[:, None], tl.zeros((ROWS, UNITS), tl.float32)
    else:
        part = tl.arange(0, SPLIT)[:, None, None] * (DEPTH // SPLIT)
        zeros = tl.zeros((SPLIT, ROWS, UNITS), tl.float32)
        shape = part + within[None, None, :], part + within[None, :, None], zeros
    return shape


@triton.jit
def _join(total: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    """Sum the parts. After `tl.sum` every warp would hold, and work on, the whole tile."""
    if SPLIT > 1:
        ROWS: tl.constexpr = total.shape[1]
        UNITS: tl.constexpr = total.shape[2]
        total = tl.permute(total, 1, 2, 0)
        for level in tl.static_range(1, SPLIT):
            if SPLIT >> level:
                even, odd = tl.split(tl.reshape(total, ROWS, UNITS, SPLIT >> level, 2))
                total = even + odd
        total = tl.reshape(total, ROWS, UNITS)
    else:
        total = spread_out(total.T).T  # neighbouring units share a thread, which a split allows
    return total


@triton.jit
def _load_operand(
    row_starts: tl.tensor,
    row_mask: tl.tensor,
    columns: tl.tensor,
    HIDDEN: tl.constexpr,
    TF32: tl.constexpr,
) -> tl.tensor:
    """Read what other programs wrote, past this multiprocessor's own cache."""
    mask = row_mask & (columns < HIDDEN)
    values = tl.load(row_starts + columns, mask=mask, other=0.0, cache_modifier=".cg")
    return as_operand(values, row_starts.dtype.element_ty, TF32)
