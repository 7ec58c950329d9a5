"""`GRU` and `GRUCell`: stock's modules with another forward."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastgru.functional import gru, gru_cell
from fastgru.layout import Lengths
from fastgru.plan import plan_cell, plan_gru
from fastgru.seam import Route


class GRU(nn.GRU):
    """`torch.nn.GRU` on fused kernels, with the same arguments, weights and results.

    `forward` takes two more keywords. `lengths`, one integer a row, gives the result of packing
    and unpacking. `reset`, a bool tensor shaped like the input without its last axis, zeroes a
    row's state before each step where it is true.
    """

    def _live_weights(self) -> list[Any]:
        # Stock's own check for replaced weights takes longer than a small step.
        parameters, known = self._parameters, self._flat_weight_refs
        for index, name in enumerate(self._flat_weights_names):
            last = known[index]
            if last is None or parameters.get(name, False) is not last():
                self._update_flat_weights()
                break
        return self._flat_weights

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *defaults: None,  # the TorchScript ONNX exporter passes the keywords' defaults by position
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        if defaults and any(value is not None for value in defaults):
            raise TypeError("lengths and reset must be passed by keyword")
        return gru(
            input,
            hx,
            self._live_weights(),
            self.bias,
            self.num_layers,
            self.dropout,
            self.training,
            self.bidirectional,
            self.batch_first,
            lengths=lengths,
            reset=reset,
        )


class GRUCell(nn.GRUCell):
    """`torch.nn.GRUCell` on fused kernels, with the same arguments, weights and results."""

    def _live_weights(self) -> list[Any]:
        own: dict[str, Any] = self._parameters
        try:
            weights = [own["weight_ih"], own["weight_hh"], own["bias_ih"], own["bias_hh"]]
        except KeyError:  # pruned or parametrized; attribute access is slow, so it comes second
            weights = [self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh]
        b_ih, b_hh = weights[2:]
        if b_ih is None:
            return weights[:2] if b_hh is None else [*weights[:2], torch.zeros_like(b_hh), b_hh]
        return [*weights[:3], torch.zeros_like(b_ih)] if b_hh is None else weights

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return gru_cell(input, hx, self._live_weights())


def explain(
    module: nn.GRU | nn.GRUCell,
    input: Any,
    hx: Tensor | None = None,
    *,
    lengths: Lengths | None = None,
    reset: Tensor | None = None,
) -> Route:
    """Say which `.backend` would serve `module(input, ...)` here and now, and the `.reason`."""
    if isinstance(module, GRU):
        options = (
            module.bias,
            module.num_layers,
            module.dropout,
            module.training,
            module.bidirectional,
        )
        weights = module._live_weights()
        return plan_gru(input, hx, weights, options, module.batch_first, lengths, reset).route
    if isinstance(module, GRUCell):
        return plan_cell(input, hx, module._live_weights()).route
    if isinstance(module, nn.GRU | nn.GRUCell):
        return Route("torch", "this is a stock module; fastgru.convert makes it ours")
    raise TypeError(f"explain takes a GRU or a GRUCell, got {type(module).__name__}")
