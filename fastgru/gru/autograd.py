"""A whole stack on a kernel as one node of eager autograd."""

from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fastgru import _snapshots, _torch
from fastgru.backends.interface import NO_MULTIPLIERS, Call, Layout, Multipliers, Needs
from fastgru.backends.torch import reference
from fastgru.gru.arguments import PerStep

if TYPE_CHECKING:
    from fastgru.gru.plan import Plan


class Saving(NamedTuple):
    """Autograd refuses a saved tensor that was edited, so only those that stock saves go to it.

    The masks have an entry for x, h0 and each weight.
    """

    checked: list[bool]
    watched: list[bool]  # the others, which a double backward checks itself
    needs: Needs
    copies_x: bool
    aliases: bool  # x or h0 is watched, and part of a graph


def what_to_save(
    call: Call, x: Tensor, h0: Tensor | None, weights: Sequence[Tensor], per_step: PerStep
) -> Saving:
    wants_h0, wants_decay, wants_hold = (
        tensor is not None and tensor.requires_grad
        for tensor in (h0, per_step.decay, per_step.hold)
    )
    wanted = [weight.requires_grad for weight in weights]
    count, a_layer = 4 if call.bias else 2, len(weights) // call.layers
    checked = [any(wanted[:a_layer:count]), h0 is not None and any(wanted[1::count])]
    for start in range(0, len(weights), a_layer):
        below = x.requires_grad or (
            start > 0 and (wants_h0 or wants_decay or wants_hold or any(wanted[:start]))
        )
        state = wants_h0 or wants_decay or call.steps > 1
        checked += [below, state, False, False][:count] * call.directions
    watched = [
        not is_checked and tensor is not None and not tensor.is_inference()
        for tensor, is_checked in zip((x, h0, *weights), checked, strict=True)
    ]
    needs = Needs(x.requires_grad, wants_h0, any(wanted), wants_decay, wants_hold)
    aliases = (watched[0] and needs.x) or (watched[1] and needs.h0)
    return Saving(checked, watched, needs, x.is_inference(), aliases)


def stack(
    plan: "Plan",
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    layout: Layout,
    multipliers: Multipliers,
) -> tuple[Tensor, Tensor | None]:
    # Stock saves a copy of such input, which leaves the caller free to refill the original.
    saving: Any = plan.saving
    x = x.clone(memory_format=torch.contiguous_format) if saving.copies_x else x.contiguous()
    factors = () if multipliers is NO_MULTIPLIERS else multipliers
    watched: list[Any] = list(compress((x, h0, *weights), saving.watched))
    if saving.aliases:  # after `x += output`, holding x itself would close a cycle
        watched = [tensor.detach() for tensor in watched]
        x = _torch.alias(x) if saving.watched[0] else x
        h0 = _torch.alias(h0) if h0 is not None and saving.watched[1] else h0
    return _apply((plan, layout, multipliers, watched), x, h0, *weights, *factors)


class _Stack(torch.autograd.Function):
    """Its tensors are x, h0, the weights and, if there are any, the multipliers."""

    @staticmethod
    def forward(ctx: Any, described: Any, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        plan, layout, multipliers, watched = described
        checked = plan.saving.checked
        inputs, factors = tensors[: len(checked)], tensors[len(checked) :]
        saved = plan.stack.new_saved(inputs[0])
        ctx.plan = plan
        ctx.set_materialize_grads(False)
        if _torch.hooks_saved_tensors():  # then autograd checks nothing, and must be given all
            kept = [t.clone() if t is not None and t.is_inference() else t for t in inputs]
            ctx.save_for_backward(saved, *factors, *_snapshots.views(kept))
            ctx.held = (layout, None, None, [], [])
        else:
            ctx.save_for_backward(saved, *factors, *compress(inputs, checked))
            ctx.held = (layout, inputs, _snapshots.take(inputs), watched, _torch.versions(watched))
        return plan.stack.forward(inputs[0], inputs[1], inputs[2:], layout, multipliers, saved)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        plan, (saved, *tensors) = ctx.plan, ctx.saved_tensors
        (layout, originals, snapshots, watched, versions), saving = ctx.held, plan.saving
        if not _torch.retains_graph():
            ctx.held = None  # as autograd lets go of what it holds
        factors = tensors[: len(ctx.needs_input_grad) - 1 - len(saving.checked)]
        x, _, *weights = inputs = snapshots or tensors[len(factors) :]

        if _torch.needs_reference(grads):
            if versions != _torch.versions(watched):
                raise RuntimeError(
                    "a GRU input or weight needed for a higher-order gradient has been modified "
                    "by an inplace operation"
                )
            if originals:
                inputs = _snapshots.reconnect(inputs, originals, ctx.next_functions)
            return None, *_second_order(ctx, layout, inputs, factors, grads)

        multipliers = Multipliers(*factors) if factors else NO_MULTIPLIERS
        found = plan.stack.backward(x, weights, layout, multipliers, saved, *grads, saving.needs)
        of_weights = found.weights or [None] * len(weights)
        of_factors = Multipliers(found.decay, found.hold) if factors else ()
        return None, found.x, found.h0, *of_weights, *of_factors


_apply = _torch.direct_apply(_Stack)


def _second_order(
    ctx: Any,
    layout: Layout,
    inputs: Sequence[Any],
    factors: Sequence[Any],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    def recompute(x: Tensor, h0: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor | None]:
        weights, multipliers = rest[: len(inputs) - 2], Multipliers(*rest[len(inputs) - 2 :])
        with torch.autocast(x.device.type, enabled=False):
            return reference.stack(ctx.plan.call, x, h0, weights, layout, multipliers)

    tensors = (*inputs, *factors)
    nodes = (node for node, _ in ctx.next_functions)  # one for each tensor
    awaited = [tensor is not None and _torch.is_awaited(next(nodes)) for tensor in tensors]
    return reference.gradients(recompute, tensors, grads, awaited)
