"""A whole stack in one call of the extension, forward and backward."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, get_num_threads

from fastgru import _torch
from fastgru.backends.interface import (
    DENSE,
    NO_MULTIPLIERS,
    Call,
    Gradients,
    Layout,
    Multipliers,
    Needs,
    Results,
)
from fastgru.backends.sizes import dense_strides

BFLOAT16_DOTS = "bfloat16"  # the kernel whose products may round their operands
# malloc takes larger blocks fresh from the system each time, which costs a quarter of a step.
_RECYCLED_FLOATS = 1 << 21
_new = _torch.allocator(torch.device("cpu"))


def saved_floats(call: Call, positions: int) -> int:
    """Each layer's planes, as `Saved` in csrc/core/kernels.h lists them, and what it passes up."""
    plane = positions * call.directions * call.hidden
    planes = 6 if call.form.decay or call.form.recurrent_mask else 5
    passed = plane if call.dtype is torch.float32 else (plane + 1) // 2
    return call.layers * planes * plane + (call.layers - 1) * passed


class NativeStack:
    def __init__(self, extension: Any, call: Call, kernel: str) -> None:
        self._extension, self._call = extension, call
        self._gru = extension.Gru(
            layers=call.layers,
            directions=call.directions,
            hidden=call.hidden,
            reset_after=call.form.reset_after,
            relu=call.form.relu,
            bfloat16_dots=kernel == BFLOAT16_DOTS,
        )
        self._step_shape, self._output_strides = (
            call.output_shape[1:],
            dense_strides(call.output_shape),
        )
        self._state = call.state_shape, dense_strides(call.state_shape)
        # The kernel sums in float32. It rounds the matrices' gradients, and autograd the rest.
        self._weights = [
            (shape, dense_strides(shape), call.dtype if len(shape) == 2 else torch.float32)
            for shape in call.weight_shapes
        ]

    def new_saved(self, x: Tensor) -> Tensor:
        floats = saved_floats(self._call, x.numel() // self._call.input_size)
        if floats >= _RECYCLED_FLOATS:
            return self._extension.recycled(floats)
        return _new((floats,), (1,), torch.float32)

    def forward(
        self,
        x: Tensor,
        h0: Tensor | None,
        weights: Sequence[Tensor],
        layout: Layout,
        multipliers: Multipliers,
        saved: Tensor | None,
    ) -> Results:
        dtype = x.dtype
        output = _new((x.shape[0], *self._step_shape), self._output_strides, dtype)
        h_n = None if self._call.cell else _new(*self._state, dtype)
        steps = (
            None if layout is DENSE else layout
        )  # reading a record takes a tenth of a small step
        factors = None if multipliers is NO_MULTIPLIERS else multipliers
        self._extension.stack_forward(
            self._gru, x, h0, weights, steps, factors, saved, output, h_n, get_num_threads()
        )
        return output, h_n

    def backward(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        layout: Layout,
        multipliers: Multipliers,
        saved: Tensor,
        grad_output: Tensor | None,
        grad_h_n: Tensor | None,
        needs: Needs,
    ) -> Gradients:
        if needs.groups:
            of_weights = [saved.new_empty(needs.groups, *shape) for shape, _, _ in self._weights]
        else:
            of_weights = list(starmap(_new, self._weights)) if needs.weights else []
        found = Gradients(
            saved.new_empty(*x.shape) if needs.x else None,
            _new(*self._state, torch.float32) if needs.h0 else None,
            of_weights,
            self._zeros_for(multipliers.decay, x) if needs.decay else None,
            self._zeros_for(multipliers.hold, x) if needs.hold else None,
        )
        self._extension.stack_backward(
            self._gru,
            x,
            weights,
            None if layout is DENSE else layout,
            None if multipliers is NO_MULTIPLIERS else multipliers,
            saved,
            grad_output,
            grad_h_n,
            found,
            needs.groups,
            get_num_threads(),
        )
        return found

    def _zeros_for(self, factor: Tensor | None, x: Tensor) -> Tensor:
        """The kernel sums a factor's gradient over the layers and units that share it."""
        assert factor is not None
        shape = (len(factor), *x.shape[:-1], self._call.directions, factor.shape[-1])
        return x.new_zeros(shape, dtype=torch.float32)
