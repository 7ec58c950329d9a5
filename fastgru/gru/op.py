"""The stack as one operation on a flat list of tensors: forward, backward and second order.

The list is x, h0, the weights, the `Multipliers` and the `Layout`, and may end early.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from fastgru import dispatch
from fastgru.backends.interface import Call, Gradients, Layout, Multipliers, Needs
from fastgru.backends.torch import reference

Tensors = Sequence[Tensor | None]
Operands = tuple[Tensor, Tensor | None, Sequence[Tensor], Layout, Multipliers]
_FACTORS, _EXTRAS = len(Multipliers._fields), len(Multipliers._fields) + len(Layout._fields)

# Calls whose forward pass has found no kernel. It saves nothing, so no kernel may follow it.
_without_kernel: set[Call] = set()


def flatten(operands: Operands) -> list[Tensor | None]:
    x, h0, weights, layout, multipliers = operands
    tensors = [x, h0, *weights, *multipliers, *layout]
    while tensors[-1] is None:  # `torch.func` takes microseconds for each argument
        tensors.pop()
    return tensors


def in_order(found: Gradients, weights: int) -> Tensors:
    """An entry for each operand, whether or not it was given. Autograd ignores extra `None`s."""
    of_weights: Tensors = found.weights or [None] * weights
    return found.x, found.h0, *of_weights, found.decay, found.hold, *[None] * (_EXTRAS - 2)


@dataclass(frozen=True)
class Scan:
    """A call whose sizes may still change, so that its kernel is chosen each time that it runs."""

    call: Call
    backend: str = "auto"  # the requested one

    def needing(self, needs: Needs) -> "Scan":
        return replace(self, call=self.call._replace(needs=needs))

    @property
    def wanted(self) -> list[bool]:
        """Whether each operand has a gradient among the results of `backward`."""
        x, h0, weights, decay, hold, _ = self.call.needs or Needs(False, False, False)
        return [x, h0, *[weights] * self.call.weight_count, decay, hold, *[False] * (_EXTRAS - 2)]

    def spread(self, gradients: Iterable[Tensor]) -> Tensors:
        """The results of `backward`, each in its operand's place."""
        each = iter(gradients)
        return [next(each) if wanted else None for wanted in self.wanted]

    def unflatten(self, tensors: Tensors) -> tuple[Call, Operands]:
        """The call with the sizes of these tensors, and the tensors as operands."""
        x, h0, *rest = tensors
        assert x is not None
        weights, rest = rest[: self.call.weight_count], rest[self.call.weight_count :]
        layout = Layout(*rest[_FACTORS:])
        packed = layout.offsets is not None
        call = self.call._replace(
            steps=layout.steps(x),
            batch=x.shape[-2] if layout.lengths is None else layout.lengths.shape[0],
            packed_positions=x.shape[0] if packed else None,
            needs_kernel=True,
        )
        return call, (x, h0, weights, layout, Multipliers(*rest[:_FACTORS]))  # type: ignore[return-value]

    def forward(self, tensors: Tensors, zeroed: bool = False) -> Tensors:
        """The output, h_n and what backward needs. `zeroed` clears its unwritten parts."""
        call, operands = self.unflatten(tensors)
        x, stack, saved = operands[0], dispatch.choose_kernel(call, self.backend).stack, None
        if stack is None:
            _without_kernel.add(_ignoring_needs(call))
            saved = None if call.needs is None else self.empty_saved(call, x).zero_()
            return *self.by_reference(*tensors), saved
        if call.needs is not None:
            saved = stack.new_saved(x).zero_() if zeroed and call.ragged else stack.new_saved(x)
        return *stack.forward(*operands, saved), saved

    def empty_saved(self, call: Call, x: Tensor) -> Tensor:
        size, dtype = dispatch.describe_saved(call, self.backend)
        return x.new_empty(size, dtype=dtype)

    def backward(self, tensors: Tensors, saved: Tensor, grads: Tensors) -> list[Tensor]:
        """The `wanted` gradients, given those of the output and h_n."""
        call, (x, _, weights, layout, multipliers) = self.unflatten(tensors)
        stack, (of_output, of_h_n) = dispatch.choose_kernel(call, self.backend).stack, grads
        if stack is None or (_without_kernel and _ignoring_needs(call) in _without_kernel):
            # Inside a registered operator autograd is switched off, and this switches it on.
            with torch.inference_mode(False), torch.no_grad():
                return [grad.contiguous() for grad in self.backward_by_reference(*grads, *tensors)]
        assert call.needs is not None
        found = stack.backward(
            x, weights, layout, multipliers, saved, of_output, of_h_n, call.needs
        )
        results = [grad for grad in in_order(found, len(weights)) if grad is not None]
        shaped = zip(results, self.gradient_shapes(tensors), strict=True)
        return [grad.sum_to_size(shape).to(x.dtype) for grad, shape in shaped]

    def gradient_shapes(self, tensors: Tensors) -> list[Sequence[int]]:
        groups = (self.call.needs.groups,) if self.call.needs and self.call.needs.groups else ()
        triples = compress(zip(tensors, self.row_axes, strict=False), self.wanted)
        return [(*groups * (axis is None), *t.shape) for t, axis in triples if t is not None]

    @property
    def row_axes(self) -> list[int | None]:
        """Where each operand has the rows of the batch. The results have them where x does."""
        return [-2, -2, *[None] * self.call.weight_count, -3, -3, -2, -2, None, -1, -1]

    def by_reference(self, *tensors: Tensor | None) -> Tensors:
        """The output and h_n, differentiable in every way."""
        call, operands = self.unflatten(tensors)
        with torch.autocast(call.device.type, enabled=False):
            return reference.stack(call, *operands)

    def backward_by_reference(self, *inputs: Tensor | None) -> list[Tensor]:
        """What `backward` gives for two gradients and the operands, differentiable in every way."""
        grads, tensors, needs = inputs[:2], inputs[2:], self.call.needs
        if needs is None or not needs.groups:
            found = reference.gradients(self.by_reference, tensors, grads, self.wanted)
            return [grad for grad in found if grad is not None]
        axes = [
            None if t is None else a for t, a in zip(inputs, [-2, -2, *self.row_axes], strict=False)
        ]
        split = [
            tensor if tensor is None or axis is None else split_rows(tensor, axis, needs.groups)
            for tensor, axis in zip(inputs, axes, strict=True)
        ]
        of_group = self.needing(needs._replace(groups=0)).backward_by_reference
        grouped = torch.vmap(of_group, tuple(axis and 0 for axis in axes))(*split)
        return [
            grad if axis is None else grad.movedim(0, axis - 1).flatten(axis - 1, axis)
            for grad, axis in zip(grouped, compress(self.row_axes, self.wanted), strict=True)
        ]


def split_rows(tensor: Tensor, axis: int, groups: int) -> Tensor:
    """Give `tensor` a first axis with equal groups of its rows."""
    return tensor.unflatten(axis, (groups, -1)).movedim(axis - 1, 0)


def _ignoring_needs(call: Call) -> Call:
    return call._replace(needs=None, tf32=False).rounded()
