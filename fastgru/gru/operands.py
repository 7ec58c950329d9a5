"""A stack as a function of tensors alone, which chooses its kernel once their sizes are final.

The registered operators and the rules for `torch.func` are both made of it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgru import _torch, dispatch
from fastgru.backends.interface import Call, Form, Layout, Multipliers, Needs, Stack
from fastgru.backends.torch import reference


class Settings(NamedTuple):
    """What the tensors do not tell."""

    layers: int
    directions: int
    reset_after: bool
    relu: bool
    requested: str  # the backend
    training: bool
    frozen_hidden: int = 0  # the size that frozen weights do not tell, or 0

    @staticmethod
    def of(call: Call, training: bool) -> "Settings":
        form, requested = call.form, dispatch.request.name
        return Settings(
            call.layers,
            call.directions,
            form.reset_after,
            form.relu,
            requested,
            training,
            call.hidden if call.frozen else 0,
        )


class Operands(NamedTuple):
    """Also the form of their gradients."""

    x: Any
    h0: Any
    offsets: Any
    lengths: Any
    reset: Any
    decay: Any
    hold: Any
    recurrent_mask: Any
    dropout_masks: Any
    weights: Sequence[Any]

    @staticmethod
    def of(
        x: Any, h0: Any, weights: Sequence[Any], layout: Layout, multipliers: Multipliers
    ) -> "Operands":
        return Operands(
            x, h0, layout.offsets, layout.lengths, layout.reset, *multipliers, list(weights)
        )

    @staticmethod
    def from_flat(tensors: Sequence[Any]) -> "Operands":
        return Operands._make((*tensors[:SINGLE], list(tensors[SINGLE:])))

    def flat(self) -> tuple[Any, ...]:
        return (*self[:SINGLE], *self.weights)

    def call(self, settings: Settings) -> Call:
        x, packed = self.x, self.offsets is not None
        cell = x.dim() == 2 and not packed
        return Call(
            device=x.device,
            dtype=x.dtype,
            steps=self.offsets.shape[0] if packed else 1 if cell else x.shape[0],
            batch=self.lengths.shape[0] if packed else x.shape[-2],
            input_size=x.shape[-1],
            hidden=settings.frozen_hidden or self.weights[1].shape[1],
            directions=settings.directions,
            ragged=self.lengths is not None,
            training=settings.training,
            tf32=_torch.allows_tf32(x.device, x.dtype, cell),
            needs_kernel=True,
            layers=settings.layers,
            bias=len(self.weights) == 4 * settings.layers * settings.directions,
            packed_positions=x.shape[0] if packed else None,
            cell=cell,
            needs=Needs(True, False, True) if settings.training else None,
            bfloat16_products=x.is_cpu and x.dtype is torch.bfloat16,
            frozen=settings.frozen_hidden > 0,
            form=Form(
                reset_after=settings.reset_after,
                relu=settings.relu,
                decay=self.decay is not None,
                hold=self.hold is not None,
                recurrent_mask=self.recurrent_mask is not None,
            ),
        )

    def controls(self) -> tuple[Layout, Multipliers]:
        layout = Layout(self.offsets, self.lengths, self.reset)
        return layout, Multipliers(self.decay, self.hold, self.recurrent_mask, self.dropout_masks)


SINGLE = len(Operands._fields) - 1  # the fields before the weights
DIFFERENTIABLE = ("x", "h0", "decay", "hold")


def _stack_for(call: Call, requested: str) -> Stack:
    route, stack = dispatch.choose_kernel(call, requested)
    if stack is None:
        raise RuntimeError(f"no kernel serves this compiled or transformed call: {route.reason}")
    return stack


def forward(operands: Operands, settings: Settings, zeroed: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The output, h_n and what backward needs, the last two empty where there are none."""
    x, call = operands.x, operands.call(settings)
    stack, saved = _stack_for(call, settings.requested), None
    if settings.training:
        saved = stack.new_saved(x).zero_() if zeroed and call.ragged else stack.new_saved(x)
    output, h_n = stack.forward(x, operands.h0, operands.weights, *operands.controls(), saved)
    return (
        output,
        x.new_empty(0) if h_n is None else h_n,
        x.new_empty(0) if saved is None else saved,
    )


def needs_of(wanted: Operands) -> Needs:
    flags = {name: bool(getattr(wanted, name)) for name in DIFFERENTIABLE}
    return Needs(**flags, weights=any(wanted.weights), groups=0)


def gradient_shapes(operands: Operands, needs: Needs) -> list[Sequence[int]]:
    """Those of `backward`'s results."""
    shapes = [getattr(operands, name).shape for name in DIFFERENTIABLE if getattr(needs, name)]
    groups = (needs.groups,) if needs.groups else ()
    return shapes + [(*groups, *weight.shape) for weight in operands.weights if needs.weights]


def backward(
    operands: Operands, settings: Settings, saved: Tensor, grads: Sequence[Any], needs: Needs
) -> list[Tensor]:
    """The gradients that `needs` asks for, in the order of the operands."""
    x, call = operands.x, operands.call(settings)
    grad_output, grad_h_n = grads[0], None if call.cell else grads[1]
    found = _stack_for(call, settings.requested).backward(
        x, operands.weights, *operands.controls(), saved, grad_output, grad_h_n, needs
    )
    results = [getattr(found, name) for name in DIFFERENTIABLE if getattr(needs, name)]
    shaped = zip((*results, *found.weights), gradient_shapes(operands, needs), strict=True)
    return [grad.sum_to_size(shape).to(x.dtype) for grad, shape in shaped]


def spread(results: Sequence[Tensor], needs: Needs, weights: int) -> Operands:
    """`backward`'s results in their places."""
    each: Any = iter(results)
    named = {name: next(each) for name in DIFFERENTIABLE if getattr(needs, name)}
    single = [named.get(name) for name in Operands._fields[:SINGLE]]
    return Operands.from_flat([*single, *(list(each) or [None] * weights)])


def by_reference(settings: Settings, *tensors: Any) -> tuple[Tensor, Tensor]:
    """The first two results of `forward` on flat operands, differentiable in every way."""
    operands = Operands.from_flat(tensors)
    x, call = operands.x, operands.call(settings)
    with torch.autocast(x.device.type, enabled=False):
        output, h_n = reference.stack(call, x, operands.h0, operands.weights, *operands.controls())
    return output, output.flatten()[:0] if h_n is None else h_n
