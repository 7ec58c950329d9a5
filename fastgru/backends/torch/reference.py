"""The GRU in plain tensor operations, for what `nn.GRU` cannot do.

It serves every form of the step, empty rows, function transforms and derivatives of any order.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastgru import _torch
from fastgru.backends.interface import Call, Form, Layout, Multipliers
from fastgru.backends.torch.torchscript_onnx import FixedLength


def unchanged(rows: Tensor) -> Tensor:
    return rows


class Rounding(NamedTuple):
    """How one layer and direction round the operands of their GEMMs, as int8 weights do."""

    of_x: Callable[[Tensor], Tensor] = unchanged
    of_state: Callable[[Tensor], Tensor] = unchanged


def _stepper(
    x: Tensor, weights: Sequence[Tensor], form: Form, mask: Tensor | None, rounding: Rounding
) -> Callable[[int, Tensor], Tensor]:
    """A function from a step's number and the state to the next state, in few operations.

    Not `torch.gru_cell`: that has no batching rule, and no forward derivative on CUDA.
    """
    w_ih, w_hh, *biases = weights
    parts = [2 * w_hh.shape[1], w_hh.shape[1]]  # r and z together, and n
    w_gates, w_candidate = (part.t() for part in w_hh.split(parts))
    b_gates, b_candidate = (biases[1] if biases else w_hh.new_zeros(sum(parts))).split(parts)
    of_gates, of_candidate = F.linear(rounding.of_x(x), w_ih, *biases[:1]).split(parts, 2)
    gate_inputs, candidate_inputs = (of_gates + b_gates).unbind(0), of_candidate.unbind(0)
    activation = torch.relu if form.relu else torch.tanh

    def step(t: int, state: Tensor) -> Tensor:
        read = state if mask is None else mask * state
        operand = rounding.of_state(read)
        r, z = torch.addmm(gate_inputs[t], operand, w_gates).sigmoid().chunk(2, 1)
        if form.reset_after:
            hidden_n = r * torch.addmm(b_candidate, operand, w_candidate)
        else:
            hidden_n = torch.addmm(b_candidate, rounding.of_state(r * read), w_candidate)
        candidate = activation(candidate_inputs[t] + hidden_n)
        if form.relu:  # a large candidate would swallow the state
            return (1 - z) * candidate + z * state
        return candidate + z * (state - candidate)

    return step


def live_steps(lengths: Tensor, steps: int) -> Tensor:
    """Bool (steps, batch): which steps lie before their row's length."""
    return torch.arange(steps, device=lengths.device).unsqueeze(1) < lengths


def _unpack(packed: Tensor, live: Tensor) -> Tensor:
    """Spread packed positions over (steps, batch). Dead steps repeat a live one."""
    return packed[live.flatten().cumsum(0).view_as(live) - 1]


def _pack(padded: Tensor, offsets: Tensor, count: int) -> Tensor:
    """Its live steps in packed order. Indexing by a mask would wait for a GPU."""
    positions = torch.arange(count, device=offsets.device)
    steps = torch.searchsorted(offsets, positions, right=True) - 1
    return padded[steps, positions - offsets[steps]]


def stack(
    call: Call,
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    layout: Layout,
    multipliers: Multipliers,
    roundings: Sequence[Rounding] = (),
) -> tuple[Tensor, Tensor | None]:
    """What `Stack.forward` returns."""
    roundings = roundings or [Rounding()] * (call.layers * call.directions)
    if call.cell:
        state = x.new_zeros(call.state_shape) if h0 is None else h0
        return _stepper(x.unsqueeze(0), weights, call.form, None, roundings[0])(0, state), None
    if torch.jit.is_tracing() and _torch.exports_to_onnx():
        x = FixedLength.apply(x)
    packed, leading = layout.offsets is not None, x.shape[:-1]
    live = None if layout.lengths is None else live_steps(layout.lengths, layout.steps(x))

    def by_step(tensor: Tensor) -> Tensor:
        """As (steps, batch, ...), with zeros where dead: a product would let NaN through."""
        if live is None:
            return tensor
        tensor = _unpack(tensor, live) if packed else tensor
        return torch.where(live.unsqueeze(2), tensor, 0)

    def steps_of(factor: Tensor | None, layer: int, direction: int) -> Sequence[Tensor] | None:
        if factor is None:
            return None
        own = factor.expand(call.layers, *leading, call.directions, -1)[layer]
        return by_step(own.select(-2, direction)).unbind(0)

    reset = None if layout.reset is None else layout.reset.unsqueeze(-1)
    if reset is not None and packed and live is not None:
        reset = _unpack(reset, live)
    x, count, finals = by_step(x), call.weights_per_direction, []
    for layer in range(call.layers):
        if layer and multipliers.dropout_masks is not None:
            x = x * by_step(multipliers.dropout_masks[layer - 1])
        outputs = []
        for direction in range(call.directions):
            index, masks = layer * call.directions + direction, multipliers.recurrent_mask
            own = weights[index * count : (index + 1) * count]
            step = _stepper(
                x, own, call.form, None if masks is None else masks[index], roundings[index]
            )
            decay = steps_of(multipliers.decay, layer, direction)
            hold = steps_of(multipliers.hold, layer, direction)
            state = x.new_zeros(x.shape[1], call.hidden) if h0 is None else h0[index]
            states = []
            for t in range(len(x))[:: -1 if direction else 1]:
                start = state if reset is None else torch.where(reset[t], 0, state)
                start = start if decay is None else decay[t] * start
                new = step(t, start)
                new = new if hold is None else hold[t] * start + (1 - hold[t]) * new
                state = new if live is None else torch.where(live[t].unsqueeze(1), new, state)
                states.append(state)
            outputs.append(torch.stack(states[::-1] if direction else states))
            finals.append(state)
        x = torch.cat(outputs, 2)
        x = x if live is None else torch.where(live.unsqueeze(2), x, 0)
    output = x if layout.offsets is None else _pack(x, layout.offsets, leading[0])
    return output, torch.stack(finals)


def gradients(
    function: Callable[..., Sequence[Tensor | None]],
    inputs: Sequence[Tensor | None],
    grad_outputs: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradient of `function(*inputs)` for each wanted input, and None for the others.

    They are themselves differentiable if grad mode is on, and under any transform.
    """
    leaves = {i: t for i, t in itertools.compress(enumerate(inputs), wanted) if t is not None}
    grads = [grad for grad in grad_outputs if grad is not None]

    def of_leaves(*given: Tensor) -> list[Tensor]:
        replaced = dict(zip(leaves, given, strict=True))
        outputs = function(*(replaced.get(index, tensor) for index, tensor in enumerate(inputs)))
        pairs = zip(outputs, grad_outputs, strict=True)
        return [output for output, grad in pairs if output is not None and grad is not None]

    if not (leaves and grads):
        found: Sequence[Tensor] = [torch.zeros_like(leaf) for leaf in leaves.values()]
    elif _torch.transforms_active():
        found = torch.func.vjp(of_leaves, *leaves.values())[1](grads)
    else:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # An alias each, so that a tensor passed twice is not credited twice with the sum.
            aliases = [leaf.view_as(leaf).requires_grad_() for leaf in leaves.values()]
            outputs = of_leaves(*aliases)
        used = [output.requires_grad for output in outputs]
        outputs, grads = (list(itertools.compress(each, used)) for each in (outputs, grads))
        found = torch.autograd.grad(
            outputs, aliases, grads, create_graph=create_graph, materialize_grads=True
        )
    by_index = dict(zip(leaves, found, strict=True))
    return [by_index.get(index) for index in range(len(inputs))]
