"""The stack as registered operators, so that one compiled graph serves every size."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastgru.backends import cpu
from fastgru.backends.gpu import stack as gpu_stack
from fastgru.backends.interface import Call, Layout, Multipliers, Needs
from fastgru.backends.torch import reference
from fastgru.gru import operands as flat
from fastgru.gru.operands import SINGLE, Operands, Settings

_TYPES = {int: "int", bool: "bool", str: "str"}
_ARGUMENTS = ", ".join(
    [
        *(f"Tensor? {name}" for name in Operands._fields[:SINGLE]),
        "Tensor[] weights",
        *(f"{_TYPES[kind]} {name}" for name, kind in Settings.__annotations__.items()),
    ]
)


def stack(
    call: Call,
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    layout: Layout,
    multipliers: Multipliers,
) -> tuple[Tensor, Tensor | None]:
    operands = Operands.of(x, h0, weights, layout, multipliers)
    output, h_n, _ = torch.ops.fastgru.scan(*operands, *Settings.of(call, call.training))
    return output, None if call.cell else h_n


def _parse(arguments: Sequence[Any]) -> tuple[Operands, Settings]:
    return Operands._make(arguments[: SINGLE + 1]), Settings._make(arguments[SINGLE + 1 :])


@torch.library.custom_op(
    "fastgru::scan", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)"
)
def _scan(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    # Dead steps are never written, and an operator's results must repeat.
    return flat.forward(*_parse(arguments), zeroed=True)


@_scan.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    operands, settings = _parse(arguments)
    x, call = operands.x, operands.call(settings)
    saved = x.new_empty(0)
    if settings.training:
        on_cpu = x.device.type == "cpu" and settings.requested in ("auto", "cpu")
        size, dtype = (cpu if on_cpu else gpu_stack).describe_saved(call, call.positions)
        saved = x.new_empty(size, dtype=dtype)
    return x.new_empty(call.output_shape), x.new_empty(0 if call.cell else call.state_shape), saved


@torch.library.custom_op(
    "fastgru::scan_backward",
    mutates_args=(),
    schema="(Tensor saved, Tensor? grad_output, Tensor? grad_h_n, int[] needs, "
    f"{_ARGUMENTS}) -> Tensor[]",
)
def _scan_backward(
    saved: Tensor, grad_output: Any, grad_h_n: Any, needs: list[int], *arguments: Any
) -> list[Tensor]:
    grads = flat.backward(*_parse(arguments), saved, (grad_output, grad_h_n), Needs._make(needs))
    # A backend may cut them from one block, and an operator's results may not share memory.
    return [
        grad if grad.untyped_storage().nbytes() == grad.nbytes else grad.clone() for grad in grads
    ]


@_scan_backward.register_fake
def _(saved: Tensor, grad_output: Any, grad_h_n: Any, needs: list[int], *arguments: Any) -> Any:
    operands, _ = _parse(arguments)
    shapes = flat.gradient_shapes(operands, Needs._make(needs))
    return [operands.x.new_empty(shape) for shape in shapes]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    operands, ctx.settings = _parse(inputs)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[2], *operands.flat())


def _differentiate(ctx: Any, grad_output: Any, grad_h_n: Any, _: Any) -> tuple[Any, ...]:
    (saved, *tensors), settings = ctx.saved_tensors, ctx.settings
    operands, grads = Operands.from_flat(tensors), (grad_output, grad_h_n)
    if torch.is_grad_enabled():
        found = reference.gradients(partial(flat.by_reference, settings), tensors, grads)
        return *Operands.from_flat(found), *[None] * len(settings)
    needs = flat.needs_of(_parse(ctx.needs_input_grad)[0])
    found = _scan_backward(saved, *grads, [int(need) for need in needs], *operands, *settings)
    return *flat.spread(found, needs, len(operands.weights)), *[None] * len(settings)


_scan.register_autograd(_differentiate, setup_context=_save)
