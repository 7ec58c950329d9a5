"""ONNX's own GRU operator, for what it has and PyTorch's lacks: lengths, ReLU and reset-before."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastgru.backends.interface import NO_MULTIPLIERS, Call, Layout, Multipliers
from fastgru.backends.torch import reference
from fastgru.backends.torch.torchscript_onnx import GruOperator


def stack(
    call: Call,
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    layout: Layout,
    multipliers: Multipliers,
) -> tuple[Tensor, Tensor]:
    """What `Stack.forward` returns, for a call without packing, resets or multipliers."""
    directions, hidden, lengths = call.directions, int(call.hidden), layout.lengths
    attributes: dict[str, int | str | Sequence[str]] = {
        "hidden_size": hidden,
        "direction": "forward" if directions == 1 else "bidirectional",
        "linear_before_reset": int(call.form.reset_after),
        "activations": ["Sigmoid", "Relu" if call.form.relu else "Tanh"] * directions,
    }
    if h0 is None:
        h0 = x.new_zeros(call.layers * directions, x.shape[1], hidden)
    count, finals = len(weights) // call.layers, []
    for layer in range(call.layers):
        own = weights[layer * count : (layer + 1) * count]
        state = h0[layer * directions : (layer + 1) * directions]
        roles = count // directions
        w, r, *biases = (_in_onnx_order(own[role::roles], hidden) for role in range(roles))
        b = torch.cat(biases, 1) if biases else None
        inputs = (x, w, r, b, None if lengths is None else lengths.int(), state)
        if torch.jit.is_tracing():
            results = functools.partial(_results_of_layer, call, x, state, own, layout)
            output, h_n = GruOperator.apply(results, attributes, *inputs)
        else:
            shapes = [(x.shape[0], *state.shape), state.shape]
            output, h_n = torch.onnx.ops.symbolic_multi_out(
                "GRU", inputs, {**attributes}, dtypes=[x.dtype] * 2, shapes=shapes
            )
        # After a `flatten`, the TorchScript exporter would no longer know the number of steps.
        x = torch.cat([output[:, direction] for direction in range(directions)], 2)
        # The operator gives zeros for a row without steps.
        finals.append(h_n if lengths is None else torch.where(lengths[:, None] > 0, h_n, state))
    return x, torch.cat(finals)


def _results_of_layer(
    call: Call, x: Tensor, h0: Tensor, weights: Sequence[Tensor], layout: Layout
) -> tuple[Tensor, Tensor]:
    """The operator's outputs Y and Y_h."""
    output, h_n = reference.stack(call._replace(layers=1), x, h0, weights, layout, NO_MULTIPLIERS)
    assert h_n is not None
    return output.unflatten(2, (call.directions, int(call.hidden))).transpose(1, 2), h_n


def _in_onnx_order(directions: Sequence[Tensor], hidden: int) -> Tensor:
    """Its gates are z, r, n."""
    stacked = torch.stack(list(directions))
    r, z, n = (stacked[:, gate * hidden : (gate + 1) * hidden] for gate in range(3))
    return torch.cat([z, r, n], 1)
