"""A whole stack on a kernel as one node of eager autograd."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastgru import _snapshots
from fastgru._torch.autograd import (
    alias,
    direct_apply,
    hooks_saved_tensors,
    is_awaited,
    needs_reference,
    retains_graph,
    versions,
)
from fastgru.backends.interface import (
    NO_MULTIPLIERS,
    Call,
    Layout,
    Multipliers,
    Needs,
    Results,
    Stack,
)
from fastgru.backends.torch import reference
from fastgru.gru.op import Scan, Tensors, in_order


class Node(NamedTuple):
    """What the nodes of one plan share.

    Autograd refuses a saved tensor that was edited, so it gets only those that `nn.GRU` saves. The
    masks have an entry for x, h0 and each weight.
    """

    call: Call
    stack: Stack
    needs: Needs
    checked: list[bool]  # those that autograd saves, and so checks for edits
    watched: list[bool]  # the others, which a double backward checks itself
    copies_x: bool  # it is an inference tensor, which autograd cannot save
    aliases: bool  # x or h0 is watched, and part of a graph


def node_for(
    call: Call, stack: Stack, x: Tensor, h0: Tensor | None, weights: Sequence[Tensor]
) -> Node:
    needs, wanted = call.needs, [weight.requires_grad for weight in weights]
    assert needs is not None
    count, per_layer = call.weights_per_direction, len(weights) // call.layers
    # A GEMM saves one operand only if the other takes a gradient.
    checked = [any(wanted[:per_layer:count]), h0 is not None and any(wanted[1::count])]
    for start in range(0, len(weights), per_layer):
        below = x.requires_grad or (
            start > 0 and (needs.h0 or needs.decay or needs.hold or any(wanted[:start]))
        )
        state = needs.h0 or needs.decay or call.steps > 1
        checked += [below, state, False, False][:count] * call.directions
    watched = [
        not is_checked and tensor is not None and not tensor.is_inference()
        for tensor, is_checked in zip((x, h0, *weights), checked, strict=True)
    ]
    aliases = (watched[0] and needs.x) or (watched[1] and needs.h0)
    return Node(call, stack, needs, checked, watched, x.is_inference(), aliases)


def stack(
    node: Node,
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    layout: Layout,
    multipliers: Multipliers,
) -> Results:
    # `nn.GRU` saves a copy of such input, which leaves the caller free to refill the original.
    x = x.clone(memory_format=torch.contiguous_format) if node.copies_x else x.contiguous()
    factors = () if multipliers is NO_MULTIPLIERS else multipliers
    watched: list[Any] = list(compress((x, h0, *weights), node.watched))
    if node.aliases:  # after `x += output`, holding x itself would close a cycle
        watched = [tensor.detach() for tensor in watched]
        x = alias(x) if node.watched[0] else x
        h0 = alias(h0) if h0 is not None and node.watched[1] else h0
    return _apply((node, layout, multipliers, watched), x, h0, *weights, *factors)


class _Stack(torch.autograd.Function):
    """Its tensors are x, h0, the weights and, if there are any, the multipliers."""

    @staticmethod
    def forward(ctx: Any, described: Any, *tensors: Any) -> Results:
        node, layout, multipliers, watched = described
        checked = node.checked
        inputs, factors = tensors[: len(checked)], tensors[len(checked) :]
        saved = node.stack.new_saved(inputs[0])
        ctx.node = node
        ctx.set_materialize_grads(False)
        if hooks_saved_tensors():  # then autograd checks nothing, and must be given all
            kept = [t.clone() if t is not None and t.is_inference() else t for t in inputs]
            ctx.save_for_backward(saved, *factors, *_snapshots.views(kept))
            ctx.held = (layout, None, None, [], [])
        else:
            ctx.save_for_backward(saved, *factors, *compress(inputs, checked))
            ctx.held = (layout, inputs, _snapshots.take(inputs), watched, versions(watched))
        return node.stack.forward(inputs[0], inputs[1], inputs[2:], layout, multipliers, saved)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
        node, (saved, *tensors) = ctx.node, ctx.saved_tensors
        layout, originals, snapshots, watched, versions_then = ctx.held
        if not retains_graph():
            ctx.held = None  # as autograd lets go of what it holds
        factors = tensors[: len(ctx.needs_input_grad) - 1 - len(node.checked)]
        x, _, *weights = inputs = snapshots or tensors[len(factors) :]
        multipliers = Multipliers(*factors) if factors else NO_MULTIPLIERS

        if needs_reference(grads):
            if versions_then != versions(watched):
                raise RuntimeError(
                    "a GRU input or weight needed for a higher-order gradient has been modified "
                    "by an inplace operation"
                )
            if originals:
                inputs = _snapshots.reconnect(inputs, originals, ctx.next_functions)
            operands = (*inputs, *multipliers, *layout)
            given = (*inputs, *factors)
            edges = (edge for edge, _ in ctx.next_functions)  # one for each tensor
            awaited = [tensor is not None and is_awaited(next(edges)) for tensor in given]
            return None, *reference.gradients(
                Scan(node.call).by_reference, operands, grads, awaited
            )

        found = node.stack.backward(x, weights, layout, multipliers, saved, *grads, node.needs)
        return None, *in_order(found, len(weights))


_apply = direct_apply(_Stack)
