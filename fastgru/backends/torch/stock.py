"""The `torch` backend: `nn.GRU`'s own operator over all layers at once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from fastgru import _snapshots
from fastgru._torch.autograd import Context
from fastgru.backends.interface import Call, Results
from fastgru.backends.torch import reference

Recompute = Callable[..., Sequence[Tensor | None]]


def stack(
    call: Call,
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    batch_sizes: Tensor | None = None,
    lengths: Tensor | None = None,
    batch_first: bool = False,
    dropout: float = 0.0,
    training: bool = False,
) -> Results:
    """Dense input, packed input with its `batch_sizes`, or padded input with host `lengths`."""
    if h0 is None:
        batch: Any = call.batch if batch_sizes is None else batch_sizes[0]  # dynamic in a trace
        h0 = torch.zeros(*call.state_shape[:-2], batch, call.hidden, dtype=x.dtype, device=x.device)
    if call.cell:
        return torch.gru_cell(x, h0, *weights), None
    settings = call.bias, call.layers, dropout, training, call.directions == 2
    h0, weights = h0.contiguous(), list(weights)  # cuDNN refuses a sliced state
    if batch_sizes is not None:
        return torch.gru(x, batch_sizes, h0, weights, *settings)
    if lengths is None:
        return torch.gru(x, h0, weights, *settings, batch_first)
    data, batch_sizes, order, inverse = pack_padded_sequence(x, lengths, batch_first, False)
    data, h_n = torch.gru(data, batch_sizes, h0[:, order], weights, *settings)
    packed, steps = PackedSequence(data, batch_sizes, order), x.shape[batch_first]
    return pad_packed_sequence(packed, batch_first, total_length=steps)[0], h_n[:, inverse]


class SecondOrder(torch.autograd.Function):
    """Passes on cuDNN's results, and takes `recompute` in their place for a double backward."""

    @staticmethod
    def forward(
        ctx: Context[Recompute],
        recompute: Recompute,
        output: Tensor,
        h_n: Tensor,
        *inputs: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.held = recompute
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*_snapshots.views(inputs))
        return output.detach(), h_n.detach()

    @staticmethod
    def backward(ctx: Context[Recompute], *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            inputs, wanted = ctx.saved_tensors, ctx.needs_input_grad[3:]
            return None, None, None, *reference.gradients(ctx.held, inputs, grads, wanted)
        return None, *grads, *[None] * (len(ctx.needs_input_grad) - 3)
