"""A GRU layer in plain tensor operations, for what `nn.GRU` cannot do.

It serves resets, empty rows, function transforms and derivatives of any order.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fastgru.seam import Layout


def _stepper(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Callable[[int, Tensor], Tensor]:
    """A function from a step's number and the state to the next state, in few operations.

    Not `torch.gru_cell`: that has no batching rule, and no forward derivative on CUDA.
    """
    parts = [2 * w_hh.shape[1], w_hh.shape[1]]  # r and z together, and n
    w_gates, w_candidate = (part.t() for part in w_hh.split(parts))
    b_gates, b_candidate = (w_hh.new_zeros(sum(parts)) if b_hh is None else b_hh).split(parts)
    of_gates, of_candidate = F.linear(x, w_ih, b_ih).split(parts, 2)
    gate_inputs, candidate_inputs = (of_gates + b_gates).unbind(0), of_candidate.unbind(0)

    def step(t: int, state: Tensor) -> Tensor:
        r, z = torch.addmm(gate_inputs[t], state, w_gates).sigmoid().chunk(2, 1)
        hidden_n = torch.addmm(b_candidate, state, w_candidate)
        candidate = (candidate_inputs[t] + r * hidden_n).tanh()
        return candidate + z * (state - candidate)

    return step


def live_steps(lengths: Tensor, steps: int) -> Tensor:
    """Bool (steps, batch): which steps lie before their row's length."""
    return torch.arange(steps, device=lengths.device).unsqueeze(1) < lengths


def _unpack(packed: Tensor, live: Tensor) -> Tensor:
    """Spread packed positions over (steps, batch). Dead steps repeat a live one."""
    return packed[live.flatten().cumsum(0).view_as(live) - 1]


def scan(
    x: Tensor, h0: Tensor | None, weights: Sequence[Tensor], directions: int, layout: Layout
) -> tuple[Tensor, Tensor]:
    """Return one layer's output and h_n, with the arguments of `ScanBackend.scan_forward`."""
    live, reset = None, layout.reset
    if layout.lengths is not None:
        live = live_steps(layout.lengths, layout.steps)
        if layout.offsets is not None:
            x = _unpack(x, live)
            reset = None if reset is None else _unpack(reset, live)
        x = torch.where(live.unsqueeze(2), x, 0)  # a product would let NaN padding through

    count = len(weights) // directions
    outputs, finals = [], []
    for direction in range(directions):
        own = weights[direction * count : (direction + 1) * count]
        step = _stepper(x, *own)
        state = x.new_zeros(x.shape[1], own[1].shape[1]) if h0 is None else h0[direction]
        states = []
        for t in range(len(x))[:: -1 if direction else 1]:
            start = state if reset is None else torch.where(reset[t].unsqueeze(1), 0, state)
            stepped = step(t, start)
            state = stepped if live is None else torch.where(live[t].unsqueeze(1), stepped, state)
            states.append(state)
        outputs.append(torch.stack(states[::-1] if direction else states))
        finals.append(state)

    output = torch.cat(outputs, 2)
    if live is not None:
        packed = layout.offsets is not None
        output = output[live] if packed else torch.where(live.unsqueeze(2), output, 0)
    return output, torch.stack(finals)


def gradients(
    function: Callable[..., Sequence[Tensor]],
    inputs: Sequence[Tensor | None],
    grad_outputs: Sequence[Tensor | None],
    awaited: Sequence[bool] | None = None,
) -> list[Tensor | None]:
    """The gradients of `function(*inputs)`, themselves differentiable if grad mode is on.

    With `awaited`, only those of the inputs that it marks.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # An alias each, so that a tensor passed twice is not credited twice with the sum.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        outputs = function(*aliases)
    candidates = aliases if awaited is None else itertools.compress(aliases, awaited)
    wanted = [alias for alias in candidates if alias is not None and alias.requires_grad]
    used = [(o, grad) for o, grad in zip(outputs, grad_outputs, strict=True) if grad is not None]
    if not used or not wanted:
        return [None] * len(inputs)
    found = torch.autograd.grad(
        [output for output, _ in used],
        wanted,
        [grad for _, grad in used],
        create_graph=create_graph,
        allow_unused=True,
    )
    by_alias = {id(alias): grad for alias, grad in zip(wanted, found, strict=True)}
    return [by_alias.get(id(alias)) for alias in aliases]
