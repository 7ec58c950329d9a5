"""`linear_cross_entropy`: the output layer and the loss together, a chunk of rows at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional as F

from fastgru import backends, dispatch
from fastgru.arguments import autocast_dtypes, check_alike
from fastgru.backends import reference
from fastgru.dispatch import context
from fastgru.layout import Lengths
from fastgru.seam import LossBackend, Targets
from fastgru.targets import as_rows, check_targets, live_rows, reduce, stock_losses

# Logits a chunk. Each chunk reads the weight twice and updates its gradient, so it has a
# minimum of rows as well; a GPU needs more to fill its tiles and to hide the launches.
_CHUNK_LOGITS = {"cpu": 1 << 21, "triton": 1 << 25}
_FEWEST_ROWS = 384


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    lengths: Lengths | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`masked_cross_entropy(F.linear(hidden, weight, bias), target, ...)` without the logits."""
    targets = check_targets(
        hidden, "hidden", target, lengths, ignore_index, label_smoothing, reduction
    )
    features = hidden.shape[-1]
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != features:
        raise ValueError(f"weight must be (classes, {features}), got {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be ({weight.shape[0]},), got {list(bias.shape)}")
    rows = as_rows(hidden)
    layer = (weight,) if bias is None else (weight, bias)
    if context.any_autocast() and (dtypes := autocast_dtypes(rows, None, layer)):
        rows, weight = rows.to(dtypes[0]), weight.to(dtypes[0])
        bias = None if bias is None else bias.to(dtypes[0])
    check_alike(rows, (weight,) if bias is None else (weight, bias))

    backend = dispatch.choose_loss(rows, weight, bias, target)
    if backend == "torch":
        loss = _stock(rows, weight, bias, targets, reduction)
    else:
        on = torch.is_grad_enabled()
        needs = [on and t is not None and t.requires_grad for t in (rows, weight, bias)]
        apply = torch.ops.fastgru.linear_loss if is_compiling() else _LinearLoss.apply
        loss = apply(rows, weight, bias, None, *targets, reduction, backend, needs)[0]
    return loss.view(target.shape) if reduction == "none" else loss


def _stock(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Targets, reduction: str
) -> Tensor:
    hidden = torch.where(live_rows(targets).unsqueeze(1), hidden, 0)
    return reduce(*stock_losses(F.linear(hidden, weight, bias), targets), reduction)[0]


def _in_chunks(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Targets,
    scale: Tensor,
    backend: str,
    needs: Sequence[bool],
) -> tuple[Tensor, list[Tensor]]:
    """Each row's loss, and the float32 gradients of their sum weighted by `scale` (rows,)."""
    kernel: LossBackend = backends.load(backend)
    count, classes = hidden.shape[0], weight.shape[0]
    most = max(_FEWEST_ROWS, _CHUNK_LOGITS[backend] // classes)
    size = -(-count // -(-count // most)) if count else 1  # even chunks
    buffer = hidden.new_empty(
        (size, classes), dtype=torch.float32 if backend == "cpu" else hidden.dtype
    )
    losses = scale.new_empty(count)
    new = scale.new_empty if count else scale.new_zeros
    grad_hidden, grad_weight, grad_bias = grads = [
        new(shape if needed else (0,))
        for shape, needed in zip((hidden.shape, weight.shape, weight.shape[:1]), needs, strict=True)
    ]
    for start in range(0, count, size):
        part = slice(start, start + size)
        rows = hidden[part]
        logits, chunk = buffer[: len(rows)], targets._replace(classes=targets.classes[part])
        kernel.product(rows, weight.t(), logits, bias)
        stats = kernel.loss_forward(logits, chunk)
        losses[part] = stats[0]
        if any(needs):
            kernel.loss_backward(logits, chunk, stats, scale[part], logits)
        if needs[0]:
            kernel.product(logits, weight, grad_hidden[part])
        if needs[1]:
            kernel.product(logits.t(), rows, grad_weight, accumulate=start > 0)
        if needs[2]:
            kernel.product(
                logits.new_ones(1, len(rows)), logits, grad_bias[None], accumulate=start > 0
            )
    return losses, grads


def _compute(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    classes: Tensor,
    lengths: Tensor | None,
    steps: int,
    ignore_index: int,
    smoothing: float,
    reduction: str,
    backend: str,
    needs: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the loss, its divisor, and the gradients that `needs` asks for (else empty).

    The gradients are those of the sum: the mean's factor is applied in backward, in float32,
    where it cannot underflow. Under "none" they wait for backward to bring each row's `scale`.
    """
    if reduction == "none" and scale is None:
        needs = [False] * 3
    targets = Targets(classes, lengths, steps, ignore_index, smoothing)
    live = live_rows(targets)
    if scale is None:
        scale = hidden.new_ones(1, dtype=torch.float32).expand(live.shape)
    targets = targets._replace(lengths=None, steps=1)

    if backend != "cpu":  # counting the live rows would wait for the GPU
        targets = targets._replace(classes=torch.where(live, classes, ignore_index))
        rows = torch.where(live.unsqueeze(1), hidden, 0)
        losses, grads = _in_chunks(rows, weight, bias, targets, scale, backend, needs)
    elif len(kept := live.nonzero().squeeze(1)) == len(live):
        losses, grads = _in_chunks(hidden, weight, bias, targets, scale, backend, needs)
    else:
        targets = targets._replace(classes=classes.index_select(0, kept))
        rows, scale = hidden.index_select(0, kept), scale.index_select(0, kept)
        losses, grads = _in_chunks(rows, weight, bias, targets, scale, backend, needs)
        if reduction == "none":
            losses = losses.new_zeros(live.shape).index_copy_(0, kept, losses)
        if needs[0]:
            grads[0] = losses.new_zeros(hidden.shape).index_copy_(0, kept, grads[0])
    loss, count = reduce(losses, live, reduction)
    return loss, loss.new_ones(()) if count is None else count.float(), grads[0], grads[1], grads[2]


_operator = torch.library.custom_op("fastgru::linear_loss", _compute, mutates_args=())


@_operator.register_fake
def _(hidden: Tensor, weight: Tensor, bias: Any, scale: Any, *rest: Any) -> tuple[Tensor, ...]:
    *_, reduction, _, needs = rest
    deferred = reduction == "none" and scale is None
    shapes = zip((hidden.shape, weight.shape, weight.shape[:1]), needs, strict=True)
    grads = [shape if needed and not deferred else (0,) for shape, needed in shapes]
    loss = hidden.shape[:1] if reduction == "none" else ()
    return tuple(hidden.new_empty(shape, dtype=torch.float32) for shape in (loss, (), *grads))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    hidden, weight, bias, _, classes, lengths, *ctx.options = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(hidden, weight, bias, classes, lengths, *output[1:])


def _differentiate(ctx: Any, grad: Tensor | None, eager: bool) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 12
    hidden, weight, bias, classes, lengths, divisor, *grads = ctx.saved_tensors
    *options, reduction, _, needs = ctx.options
    if context.needs_reference((grad,)) if eager else torch.is_grad_enabled():
        targets = Targets(classes, lengths, *options)
        grads = reference.gradients(
            lambda h, w, b: [_stock(h, w, b, targets, reduction)], (hidden, weight, bias), [grad]
        )
    elif reduction == "none":
        compute = _compute if eager else _operator
        grads = list(compute(hidden, weight, bias, grad, classes, lengths, *ctx.options)[2:])
    else:
        factor = grad / divisor
        grads = [
            part * factor if needed else part for part, needed in zip(grads, needs, strict=True)
        ]
    return *(g if needed else None for g, needed in zip(grads, needs, strict=True)), *[None] * 9


_operator.register_autograd(
    lambda ctx, grad, *_: _differentiate(ctx, grad, eager=False), setup_context=_save
)


class _LinearLoss(torch.autograd.Function):
    """The operator without its cost per call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _compute(*inputs)
        _save(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, grads[0], eager=True)
