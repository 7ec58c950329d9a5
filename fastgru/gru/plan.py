"""Describes a call once, checks it once and chooses once; calls like it reuse the plan."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastgru import _torch, dispatch
from fastgru.backends.interface import PLAIN, Call, Form, Kind, Needs, Route, size_class
from fastgru.dispatch import cache, request
from fastgru.gru import arguments, autograd
from fastgru.gru.arguments import BATCH_FIRST, CELL, Autocast, Options, OptionValues, PerStep
from fastgru.gru.layout import Lengths, Ragged, check_lengths, check_packed


class Plan(NamedTuple):
    call: Call
    route: Route
    options: Options
    stack: Any  # the backend's, on a kernel's route
    saving: autograd.Saving | None  # on a kernel's route, if a backward pass may follow
    differentiable: bool
    autocast: Autocast | None
    unbatched: bool
    turned: bool  # the caller's first axis is the batch
    draws: bool  # the options call for multipliers
    on_cudnn: bool
    ready: bool  # the stack takes the caller's tensors as they are, and saves nothing


def plan_of(
    input: Any,
    hx: Tensor | None,
    weights: Sequence[Tensor],
    options: OptionValues,
    lengths: Any = None,
    per_step: PerStep | None = None,
) -> tuple[Plan, Tensor | None]:
    """The plan, and the lengths as a checked tensor."""
    x, ragged, given = input, None, None
    if lengths is not None or isinstance(input, PackedSequence):
        x, ragged, lengths = _check_ragged(input, lengths, options)
    tensors = (x, *weights) if hx is None else (x, *weights, hx)
    if per_step is not None:
        given = tuple([tensor is not None for tensor in per_step])
        tensors += tuple([tensor for tensor in per_step if tensor is not None])

    if (modes := _torch.modes(x, options[CELL])) is None:
        return _new_plan(x, hx, weights, Options(*options), ragged, per_step, tensors), lengths
    backend, kernel = request.name, cache.forced_kernel.get()
    sizes = _sizes_of(x, options, ragged)
    key = (options, sizes, len(tensors), hx is None, given, modes, backend, kernel)
    if (plan := cache.find(key, tensors)) is None:
        plan = _new_plan(x, hx, weights, Options(*options), ragged, per_step, tensors)
        # An option that is a tensor, as an annealed dropout may be, can change under the same key.
        if plan.route.lasting and not any(isinstance(value, Tensor) for value in options):
            by_step = (0, *range(1 + len(weights) + (hx is not None), len(tensors)))
            cache.keep(key, tensors, plan, any_size=by_step)
    elif per_step is not None:
        arguments.check_per_step(per_step, x, plan.call.hidden, plan.options.bidirectional)
    return plan, lengths


def _sizes_of(x: Tensor, options: OptionValues, ragged: Ragged | None) -> Hashable:
    """The input's shape with its length rounded, so that new lengths find an earlier plan."""
    shape: Any = x.shape
    if options[CELL] or len(shape) < 2:
        return shape
    if ragged is not None:
        steps, batch, packed, packable = ragged
        return size_class(steps), batch, packed and size_class(shape[0]), packable, shape[-1]
    if len(shape) != 3:
        return size_class(shape[0]), shape[1]
    if options[BATCH_FIRST]:
        return shape[0], size_class(shape[1]), shape[2]
    return size_class(shape[0]), shape[1], shape[2]


def _check_ragged(
    input: Tensor | PackedSequence, lengths: Lengths | None, options: OptionValues
) -> tuple[Tensor, Ragged, Tensor | None]:
    if isinstance(input, PackedSequence):
        if lengths is not None:
            raise ValueError("a PackedSequence has its own lengths; do not pass lengths as well")
        return input.data, check_packed(input), None
    steps, batch = arguments.dense_sizes(input, Options(*options))
    given: Any = lengths
    if input.dim() == 2:
        given = given.reshape(-1) if isinstance(given, Tensor) else torch.tensor(given).view(-1)
    checked, packable = check_lengths(given, batch, steps, input.device)
    return input, Ragged(steps, batch, False, packable), checked


def _products_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else dtype


def _needs(x: Tensor, hx: Tensor | None, weights: Sequence[Tensor], per_step: PerStep) -> Needs:
    h0, decay, hold = (t is not None and t.requires_grad for t in (hx, *per_step[1:]))
    return Needs(x.requires_grad, h0, any(weight.requires_grad for weight in weights), decay, hold)


def _is_on(probability: float) -> bool:
    return True if probability else False  # noqa: SIM210 - a branch settles a symbolic float


def _new_plan(
    x: Tensor,
    hx: Tensor | None,
    weights: Sequence[Tensor],
    options: Options,
    ragged: Ragged | None,
    per_step: PerStep | None,
    tensors: Sequence[Tensor],
) -> Plan:
    if isinstance(x, torch.fx.Proxy):
        raise arguments.needs_stock_class("torch.fx")
    arguments.check_options(options)
    steps, batch = (ragged.steps, ragged.batch) if ragged else arguments.dense_sizes(x, options)
    packed, cell = ragged is not None and ragged.packed, options.cell
    if frozen := options.frozen:
        hidden, autocast, weights = frozen.hidden, arguments.check_frozen(x, hx, frozen), ()
    else:
        hidden = arguments.check_weights(weights, x.shape[-1], options)
        autocast = arguments.autocast_dtypes(x, hx, weights)
        if x.dtype is not weights[0].dtype and not (cell or _torch.any_autocast()):
            raise ValueError(f"GRU: the input is {x.dtype}, but the weights are {weights[0].dtype}")
    if steps == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    others = weights if hx is None else (hx, *weights)
    differentiable = arguments.check_alike(x, others, check_dtype=autocast is None)
    reset, decay, hold = per_step = per_step or PerStep()
    arguments.check_per_step(per_step, x, hidden, options.bidirectional)
    differentiable |= any(tensor is not None and tensor.requires_grad for tensor in (decay, hold))
    differentiable &= torch.is_grad_enabled()
    if frozen:
        arguments.refuse_gradients(tensors)

    drops = options.training and _is_on(options.dropout) and options.layers > 1
    form = Form(
        reset_after=bool(options.reset_after),
        relu=options.activation == "relu",
        decay=decay is not None,
        hold=hold is not None or _is_on(options.zoneout),
        recurrent_mask=bool(options.training) and _is_on(options.recurrent_dropout),
    )
    dtype = x.dtype if autocast is None else autocast.operands
    call = Call(
        device=x.device,
        dtype=dtype,
        steps=steps,
        batch=batch,
        input_size=x.shape[-1],
        hidden=hidden,
        directions=2 if options.bidirectional else 1,
        ragged=ragged is not None,
        # cuDNN draws other masks than a kernel, and a checkpoint's first pass has no gradients.
        training=differentiable or drops,
        tf32=not torch.compiler.is_compiling() and _torch.allows_tf32(x.device, dtype, cell),
        needs_kernel=frozen is not None
        or form != PLAIN
        or reset is not None
        or not (ragged is None or ragged.packable),
        layers=int(options.layers),  # it may be NumPy's
        bias=bool(options.bias),
        packed_positions=x.shape[0] if packed else None,
        cell=cell,
        form=form,
        frozen=frozen is not None,
        needs=_needs(x, hx, weights, per_step) if differentiable else None,
        bfloat16_products=x.device.type == "cpu" and _products_dtype(dtype) is torch.bfloat16,
    )
    unbatched = not packed and x.dim() == (1 if cell else 2)
    if hx is not None:
        state = call.state_shape
        arguments.check_state(hx, (*state[:-2], hidden) if unbatched else state, cell)

    draws = drops or form.recurrent_mask or _is_on(options.zoneout)
    has_steps = any(tensor is not None for tensor in per_step)
    fits_onnx = not (packed or cell or draws or has_steps)
    route, stack = dispatch.choose(call, tensors, fits_onnx)
    on_kernel = route.kind is Kind.KERNEL
    turned = bool(options.batch_first) and x.dim() == 3
    more = differentiable or autocast or unbatched or turned or draws or ragged or has_steps
    return Plan(
        call=call,
        route=route,
        options=options,
        stack=stack,
        saving=autograd.what_to_save(call, x, hx, weights, per_step)
        if on_kernel and differentiable
        else None,
        differentiable=differentiable,
        autocast=autocast,
        unbatched=unbatched,
        turned=turned,
        draws=draws,
        on_cudnn=route.kind is Kind.STOCK and dispatch.is_cudnn(call, tensors),
        ready=on_kernel and not more,
    )
