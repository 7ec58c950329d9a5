"""The resident kernel: a program holds all of w_hh on chip and walks a few rows through time.

Products are taken transposed, which puts the weights on the long side of the tensor cores.
The loops are `while` loops, out of which the compiler hoists the weights into registers.
"""

import triton
import triton.language as tl

from fastgru.backends.triton.gates import open_gates
from fastgru.backends.triton.launch import Flags, Integers
from fastgru.backends.triton.primitives import (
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


@triton.jit
def resident_forward(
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
    steps: tl.int32,
    batch: tl.int32,
    HIDDEN: tl.constexpr,
    SLOTS: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = gates.dtype.element_ty
    tile = own_tile(ROWS, UNITS)
    rows, units, direction, _directions = tile
    timeline = (offsets, reset, load_lengths(lengths, rows, steps, batch), steps, batch)
    w_hh = for_direction(direction, w_forward, w_reverse)
    weights = load_weights(w_hh, tl.arange(0, UNITS)[:, None], units, HIDDEN)
    weights = as_operands(weights, DTYPE, TF32)
    biases = load_biases(for_direction(direction, b_forward, b_reverse), units, HIDDEN)
    zeros = tl.zeros((UNITS, ROWS), tl.float32)
    own, owned = locate_states(tile, batch, HIDDEN)
    state = load_state(h0, own, owned)

    step = tl.full((), 0, tl.int32)
    projected = load_projected(gates, locate(step, tile, timeline), units, HIDDEN, SLOTS)
    tl.debug_barrier()  # saving overwrites the projection, which another thread may be reading
    while step < steps:
        upcoming = load_projected(gates, locate(step + 1, tile, timeline), units, HIDDEN, SLOTS)
        place = locate(step, tile, timeline)
        before = tl.where(place[3], 0.0, state)
        operand = as_operand(before, DTYPE, TF32).T
        r, z, n = dot_each_gate(weights, (operand, operand, operand), (zeros, zeros, zeros), TF32)
        hidden = (
            spread_out(r.T) + biases[0],
            spread_out(z.T) + biases[1],
            spread_out(n.T) + biases[2],
        )
        opened, after = open_gates(projected, hidden, before)
        store_step(gates, output, opened, before, after, place, units, HIDDEN, SLOTS)
        state = tl.where(place[1] & (units < HIDDEN), after, before)
        projected = upcoming
        step += 1
    store_float(h_n + own, state, owned)


@triton.jit
def resident_backward(
    saved: tl.tensor,
    w_forward: tl.tensor,
    w_reverse: tl.tensor,
    grad_output: tl.tensor,
    grad_h_n: tl.tensor,
    gate_grads: tl.tensor,
    grad_h0: tl.tensor,
    offsets: Integers,
    lengths: Integers,
    reset: Flags,
    steps: tl.int32,
    batch: tl.int32,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = saved.dtype.element_ty
    tile = own_tile(ROWS, UNITS)
    rows, units, direction, _directions = tile
    timeline = (offsets, reset, load_lengths(lengths, rows, steps, batch), steps, batch)
    w_hh = for_direction(direction, w_forward, w_reverse)
    transposed = load_weights(w_hh, units, tl.arange(0, UNITS)[:, None], HIDDEN)
    transposed = as_operands(transposed, DTYPE, TF32)
    zeros = tl.zeros((UNITS, ROWS), tl.float32)
    own, owned = locate_states(tile, batch, HIDDEN)
    grad_state = load_state(grad_h_n, own, owned)

    step = steps - 1
    loaded = load_saved(saved, grad_output, locate(step, tile, timeline), units, HIDDEN)
    while step >= 0:
        upcoming = load_saved(saved, grad_output, locate(step - 1, tile, timeline), units, HIDDEN)
        place = locate(step, tile, timeline)
        grads, bypass = store_gate_gradients(gate_grads, loaded, grad_state, place, units, HIDDEN)
        operands = as_operands((grads[0].T, grads[1].T, grads[2].T), DTYPE, TF32)
        r, z, n = dot_each_gate(transposed, operands, (zeros, zeros, zeros), TF32)
        grad_state = earlier_gradient(bypass, spread_out((r + z + n).T), place)
        loaded = upcoming
        step -= 1
    store_float(grad_h0 + own, grad_state, is_given(grad_h0) & owned)
