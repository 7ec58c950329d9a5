"""The one description of a call, made from its arguments as they are checked."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastgru import _torch
from fastgru.backends.interface import PLAIN, Call, Form, Needs
from fastgru.gru import arguments
from fastgru.gru.arguments import Autocast, Options, PerStep
from fastgru.gru.layout import Ragged


class Spec(NamedTuple):
    call: Call  # what a backend is told
    options: Options
    autocast: Autocast | None
    unbatched: bool
    batch_first: bool  # the input has three axes, and the first is the batch
    needs_random_masks: bool


def describe(
    x: Tensor,
    hx: Tensor | None,
    weights: Sequence[Tensor],
    options: Options,
    ragged: Ragged | None,
    per_step: PerStep,
) -> Spec:
    """Raises what `nn.GRU` would, if the arguments do not fit together."""
    if isinstance(x, torch.fx.Proxy):
        raise arguments.needs_stock_class("torch.fx")
    arguments.check_options(options)
    steps, batch = (ragged.steps, ragged.batch) if ragged else arguments.dense_sizes(x, options)
    packed, cell = ragged is not None and ragged.packed, options.cell
    if frozen := options.frozen:
        hidden, autocast, weights = frozen.hidden, arguments.check_frozen(x, hx, frozen), ()
    else:
        if len(weights) < 2:
            raise RuntimeError(f"a GRU has at least 2 weights, got {len(weights)}")
        hidden, autocast = weights[1].shape[0] // 3, arguments.autocast_dtypes(x, hx, weights)
        if x.dtype is not weights[0].dtype and not (cell or _torch.any_autocast()):
            raise ValueError(f"GRU: the input is {x.dtype}, but the weights are {weights[0].dtype}")
    if steps == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    arguments.check_alike(x, weights if hx is None else (hx, *weights), autocast is None)
    arguments.check_per_step(per_step, x, hidden, options.bidirectional)
    if frozen:
        arguments.refuse_gradients((x, hx, *per_step))

    of_x, of_h0, of_decay, of_hold = map(_torch.takes_gradient, (x, hx, *per_step[1:]))
    needs = Needs(of_x, of_h0, any(map(_torch.takes_gradient, weights)), of_decay, of_hold)
    drops = options.training and _is_on(options.dropout) and options.layers > 1
    form = Form(
        reset_after=bool(options.reset_after),
        relu=options.activation == "relu",
        decay=per_step.decay is not None,
        hold=per_step.hold is not None or _is_on(options.zoneout),
        recurrent_mask=bool(options.training) and _is_on(options.recurrent_dropout),
    )
    dtype = x.dtype if autocast is None else autocast.operands
    products = dtype if autocast is None else autocast.products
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
        training=any(needs) or drops,
        tf32=not torch.compiler.is_compiling() and _torch.allows_tf32(x.device, dtype, cell),
        needs_kernel=frozen is not None
        or form != PLAIN
        or per_step.reset is not None
        or not (ragged is None or ragged.packable),
        layers=int(options.layers),  # it may be NumPy's
        bias=bool(options.bias),
        packed_positions=x.shape[0] if packed else None,
        cell=cell,
        form=form,
        frozen=frozen is not None,
        needs=needs if any(needs) else None,
        bfloat16_products=products is torch.bfloat16,
    )
    if not frozen:
        arguments.check_weights(weights, call)
    unbatched = not packed and x.dim() == (1 if cell else 2)
    if hx is not None:
        state = call.state_shape
        arguments.check_state(hx, (*state[:-2], hidden) if unbatched else state, cell)
    masks = drops or form.recurrent_mask or _is_on(options.zoneout)
    return Spec(
        call, options, autocast, unbatched, bool(options.batch_first) and x.dim() == 3, masks
    )


def _is_on(probability: float) -> bool:
    return True if probability else False  # noqa: SIM210 - a branch settles a symbolic float
