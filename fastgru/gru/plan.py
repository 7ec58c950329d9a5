"""Describes a call once and chooses its code once; calls like it reuse the plan."""

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastgru import _torch, dispatch
from fastgru.backends.interface import Kind, Route, Stack, size_class
from fastgru.dispatch import cache, request
from fastgru.gru import arguments
from fastgru.gru.arguments import BATCH_FIRST, CELL, Options, OptionValues, PerStep
from fastgru.gru.eager import Node, node_for
from fastgru.gru.layout import Lengths, Ragged, check_lengths, check_packed
from fastgru.gru.spec import Spec, describe


class Plan(NamedTuple):
    spec: Spec
    route: Route
    stack: Stack | None  # on a kernel's route
    node: Node | None  # on a kernel's route, if a backward pass may follow
    on_cudnn: bool
    fast_path: Stack | None  # the stack, if it can take the caller's tensors unchanged


def plan_of(
    input: Tensor | PackedSequence,
    hx: Tensor | None,
    weights: Sequence[Tensor],
    options: OptionValues,
    lengths: Lengths | None = None,
    per_step: PerStep | None = None,
) -> tuple[Plan, Tensor | None]:
    """The plan, and the lengths as a checked tensor."""
    if lengths is None and not isinstance(input, PackedSequence):
        x, ragged, checked = input, None, None
    else:
        x, ragged, checked = _check_ragged(input, lengths, options)
    given = None
    tensors = (x, *weights) if hx is None else (x, *weights, hx)
    if per_step is not None:
        given = tuple([tensor is not None for tensor in per_step])
        tensors += tuple([tensor for tensor in per_step if tensor is not None])

    if (modes := _torch.modes(x, options[CELL])) is None:
        return _new_plan(x, hx, weights, Options(*options), ragged, per_step, tensors), checked
    backend, kernel = request.name, cache.forced_kernel.get()
    sizes = _size_class_of(x.shape, options[CELL], options[BATCH_FIRST], ragged)
    key = (options, sizes, len(tensors), hx is None, given, modes, backend, kernel)
    if (plan := cache.find(key, tensors)) is None:
        plan = _new_plan(x, hx, weights, Options(*options), ragged, per_step, tensors)
        # An option that is a tensor, as an annealed dropout may be, can change under the same key.
        if plan.route.lasting and not any(isinstance(value, Tensor) for value in options):
            by_step = (0, *range(1 + len(weights) + (hx is not None), len(tensors)))
            cache.keep(key, tensors, plan, any_size=by_step)
    elif per_step is not None:
        arguments.check_per_step(
            per_step, x, plan.spec.call.hidden, plan.spec.options.bidirectional
        )
    return plan, checked


@functools.lru_cache(maxsize=256)  # a hit takes a third of the time, which a streaming step notices
def _size_class_of(
    shape: torch.Size, cell: bool, batch_first: bool, ragged: Ragged | None
) -> Hashable:
    """The input's shape with its length rounded, so that new lengths find an earlier plan."""
    if cell or not shape:
        return shape
    sizes, axis = list(shape), int(bool(batch_first) and len(shape) == 3)
    sizes[axis] = size_class(sizes[axis])
    return *sizes, ragged and (size_class(ragged.steps), *ragged[1:])


def _check_ragged(
    input: Tensor | PackedSequence, lengths: Lengths | None, options: OptionValues
) -> tuple[Tensor, Ragged, Tensor | None]:
    if isinstance(input, PackedSequence):
        if lengths is not None:
            raise ValueError("a PackedSequence has its own lengths; do not pass lengths as well")
        return input.data, check_packed(input), None
    steps, batch = arguments.dense_sizes(input, Options(*options))
    assert lengths is not None
    if input.dim() == 2:
        lengths = (lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)).reshape(-1)
    checked, packable = check_lengths(lengths, batch, steps, input.device)
    return input, Ragged(steps, batch, False, packable), checked


def _new_plan(
    x: Tensor,
    hx: Tensor | None,
    weights: Sequence[Tensor],
    options: Options,
    ragged: Ragged | None,
    per_step: PerStep | None,
    tensors: Sequence[Tensor],
) -> Plan:
    spec = describe(x, hx, weights, options, ragged, per_step or PerStep())
    call, has_factors = spec.call, spec.needs_random_masks or per_step is not None
    fits_onnx = not (has_factors or call.cell or call.frozen or call.packed_positions is not None)
    route, stack = dispatch.choose(call, tensors, fits_onnx)
    node = node_for(call, stack, x, hx, weights) if stack and call.needs else None
    on_cudnn = route.kind is Kind.STOCK and dispatch.is_cudnn(call, tensors)
    adapted = has_factors or spec.autocast or spec.unbatched or spec.batch_first or call.ragged
    return Plan(spec, route, stack, node, on_cudnn, None if adapted or node else stack)
