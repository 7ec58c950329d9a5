"""A whole stack in one call of the extension, forward and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, get_num_threads

from fastgru.backends.interface import NO_MULTIPLIERS, Call, Gradients, Layout, Multipliers, Needs

BFLOAT16_DOTS = "bfloat16"  # the kernel whose products may round their operands
# malloc takes larger blocks fresh from the system each time, which costs a quarter of a step.
_RECYCLED_FLOATS = 1 << 21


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
        self._step_shape, self._state_shape = call.output_shape[1:], call.state_shape
        gates, count = 3 * call.hidden, 4 if call.bias else 2
        self._weight_shapes: list[tuple[int, ...]] = [
            shape
            for features in call.input_sizes
            for shape in ((gates, features), (gates, call.hidden), (gates,), (gates,))[:count]
        ]

    def new_saved(self, x: Tensor) -> Tensor:
        floats = saved_floats(self._call, x.numel() // self._call.input_size)
        if floats >= _RECYCLED_FLOATS:
            return self._extension.recycled(floats)
        return x.new_empty(floats, dtype=torch.float32)

    def forward(
        self,
        x: Tensor,
        h0: Tensor | None,
        weights: Sequence[Tensor],
        layout: Layout,
        multipliers: Multipliers,
        saved: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        output = x.new_empty(x.shape[0], *self._step_shape)
        h_n = None if self._call.cell else x.new_empty(*self._state_shape)
        given = None if multipliers is NO_MULTIPLIERS else multipliers
        self._extension.stack_forward(
            self._gru, x, h0, weights, layout, given, saved, output, h_n, get_num_threads()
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
        # The kernel sums in the float32 of `saved`. It rounds the matrices, and autograd the rest.
        new, shapes = saved.new_empty, self._weight_shapes
        if not needs.weights:
            of_weights = []
        elif needs.groups:
            of_weights = [new(needs.groups, *shape) for shape in shapes]
        elif x.dtype is saved.dtype:
            of_weights = [new(*shape) for shape in shapes]
        else:
            of_weights = [(x if len(shape) == 2 else saved).new_empty(*shape) for shape in shapes]
        found = Gradients(
            new(*x.shape) if needs.x else None,
            new(*self._state_shape) if needs.h0 else None,
            of_weights,
            self._zeros_for(multipliers.decay, x) if needs.decay else None,
            self._zeros_for(multipliers.hold, x) if needs.hold else None,
        )
        self._extension.stack_backward(
            self._gru,
            x,
            weights,
            layout,
            multipliers,
            saved,
            grad_output,
            grad_h_n,
            found,
            needs.groups,
            get_num_threads(),
        )
        return found

    def _zeros_for(self, factor: Any, x: Tensor) -> Tensor:
        """The kernel sums a factor's gradient over the layers and units that share it."""
        shape = (len(factor), *x.shape[:-1], self._call.directions, factor.shape[-1])
        return x.new_zeros(shape, dtype=torch.float32)
