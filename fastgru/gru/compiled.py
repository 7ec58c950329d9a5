"""The stack as registered operators, so that one compiled graph serves every size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastgru import _torch, dispatch
from fastgru._torch.autograd import Context
from fastgru.backends.interface import Call, Form, Layout, Multipliers, Needs, Results
from fastgru.gru.arguments import check_alike, check_weights
from fastgru.gru.op import Operands, Scan, Tensors

_OPERANDS = ", ".join(f"Tensor? {name}" for name in (*Multipliers._fields, *Layout._fields))
_ARGUMENTS = f"Tensor x, Tensor? h0, Tensor[] weights, {_OPERANDS}, SymInt[] call, str backend"
# An operator takes no record, so it is given these fields of the call, its form and its needs.
_SIZES = ("hidden", "layers", "directions")
_FLAGS = ("ragged", "training", "bias", "cell", "frozen", "bfloat16_products")
_Context = Context[tuple[Scan, tuple[object, ...]]]


def arguments_of(call: Call, operands: Operands) -> tuple[object, ...]:
    x, h0, weights, layout, multipliers = operands
    flags = [*(getattr(call, name) for name in _FLAGS), *call.form, *(call.needs or ())]
    numbers = [getattr(call, name) for name in _SIZES] + [1 if flag else 0 for flag in flags]
    return x, h0, list(weights), *multipliers, *layout, numbers, dispatch.request.name


def _parse(arguments: Sequence[Any]) -> tuple[Scan, Tensors]:
    x, h0, weights, *extras, numbers, backend = arguments
    flags = map(bool, numbers[len(_SIZES) :])
    fields: dict[str, Any] = dict(zip(_SIZES, numbers, strict=False))
    fields.update(zip(_FLAGS, flags, strict=False))
    fields["form"] = Form._make(next(flags) for _ in Form._fields)
    fields["needs"] = Needs._make(rest) if (rest := list(flags)) else None
    # Dynamo does not compile again when this flag changes, so it is read when the graph runs.
    fields["tf32"] = _torch.allows_tf32(x.device, x.dtype, fields["cell"])
    call = Call(x.device, x.dtype, steps=1, batch=1, input_size=x.shape[-1], **fields)
    return Scan(call, backend), (x, h0, *weights, *extras)


def stack(call: Call, *operands: *Operands) -> Results:
    output, h_n, _ = torch.ops.fastgru.scan(*arguments_of(call, operands))
    return output, None if call.cell else h_n


@torch.library.custom_op(
    "fastgru::scan", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)"
)
def _scan(x: Tensor, *arguments: object) -> tuple[Tensor, ...]:
    scan, tensors = _parse((x, *arguments))
    results = scan.forward(tensors, zeroed=True)  # an operator's results must repeat
    return tuple(x.new_empty(0) if result is None else result for result in results)


@_scan.register_fake
def _(*arguments: object) -> tuple[Tensor, Tensor, Tensor]:
    scan, tensors = _parse(arguments)
    call, (x, *_) = scan.unflatten(tensors)
    saved = x.new_empty(0) if call.needs is None else scan.empty_saved(call, x)
    return x.new_empty(call.output_shape), x.new_empty(0 if call.cell else call.state_shape), saved


@torch.library.custom_op(
    "fastgru::scan_backward",
    mutates_args=(),
    schema=f"(Tensor saved, Tensor? grad_output, Tensor? grad_h_n, {_ARGUMENTS}) -> Tensor[]",
)
def _scan_backward(
    saved: Tensor, grad_output: Tensor | None, grad_h_n: Tensor | None, *arguments: object
) -> list[Tensor]:
    scan, tensors = _parse(arguments)
    _check_unchanged(scan, tensors, saved)
    grads = scan.backward(tensors, saved, (grad_output, grad_h_n))
    # A backend may cut them from one block, and an operator's results may not share memory.
    return [
        grad if grad.untyped_storage().nbytes() == grad.nbytes else grad.clone() for grad in grads
    ]


def _check_unchanged(scan: Scan, tensors: Tensors, saved: Tensor) -> None:
    """A compiled graph saves its inputs themselves, whose `.data` may have been replaced since."""
    call, (x, _, weights, _, factors) = scan.unflatten(tensors)
    check_alike(x, [*weights, *(factor for factor in factors if factor is not None)])
    check_weights(weights, call)
    if (saved.numel(), saved.dtype) != dispatch.describe_saved(call, scan.backend):
        raise RuntimeError("a GRU's input has changed its shape or dtype since the forward pass")


@_scan_backward.register_fake
def _(
    saved: Tensor, grad_output: object, grad_h_n: object, x: Tensor, *rest: object
) -> list[Tensor]:
    scan, tensors = _parse((x, *rest))
    return [x.new_empty(shape) for shape in scan.gradient_shapes(tensors)]


def _save(ctx: _Context, inputs: tuple[object, ...], output: tuple[Tensor, ...]) -> None:
    scan, tensors = _parse(inputs)
    ctx.held = scan, inputs[-2:]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[2], *tensors)


def _differentiate(
    ctx: _Context, grad_output: Tensor, grad_h_n: Tensor, _: object
) -> tuple[object, ...]:
    (scan, described), (saved, *tensors) = ctx.held, ctx.saved_tensors
    grads, end = (grad_output, None if scan.call.cell else grad_h_n), 2 + scan.call.weight_count

    def nested(flat: Tensors) -> tuple[object, ...]:
        return *flat[:2], list(flat[2:end]), *flat[end:]

    if torch.is_grad_enabled():
        found = scan.backward_by_reference(*grads, *tensors)
    else:
        found = _scan_backward(saved, *grads, *nested(tensors), *described)
    return *nested(scan.spread(found)), None, None


_scan.register_autograd(_differentiate, setup_context=_save)
