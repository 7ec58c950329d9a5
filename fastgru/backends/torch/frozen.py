"""A frozen GRU and linear layer in plain tensor operations, for where the C++ kernel cannot run."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fastgru import _torch
from fastgru.backends.cpu.strips import LARGEST_BYTE, unpack
from fastgru.backends.interface import PLAIN, Call, Layout, Multipliers
from fastgru.backends.torch import reference, stock


def rounded_to_bytes(rows: Tensor) -> Tensor:
    """What `quantize` in csrc/core/tile.h leaves of each row."""
    scale = rows.abs().amax(-1, keepdim=True).clamp(1e-30, 1e30) / LARGEST_BYTE
    return (rows * scale.reciprocal()).clamp(-LARGEST_BYTE, LARGEST_BYTE).round() * scale


def _weight_and_bias(strips: Tensor, *sizes: int) -> tuple[Tensor, Tensor]:
    stored = unpack(strips, *sizes)
    return stored.dequantized(), stored.bias


def _in_float32() -> contextlib.AbstractContextManager[object]:
    if _torch.any_autocast():
        return torch.autocast("cpu", enabled=False)
    return contextlib.nullcontext()


def _refuse_tracing() -> None:
    if torch.jit.is_tracing():
        raise RuntimeError("a frozen module cannot be traced; use torch.export, or the original")


def linear(x: Tensor, strips: Tensor, outputs: int) -> Tensor:
    _refuse_tracing()
    weight, bias = _torch.constant_when_exported(_weight_and_bias, strips, outputs, x.shape[-1], 1)
    with _in_float32():
        return F.linear(rounded_to_bytes(x) if strips.dtype is torch.int8 else x, weight, bias)


def stack(
    call: Call,
    x: Tensor,
    h0: Tensor | None,
    weights: Sequence[Tensor],
    layout: Layout,
    multipliers: Multipliers,
) -> tuple[Tensor, Tensor | None]:
    """What `Stack.forward` returns, given the strips of each layer and direction."""
    _refuse_tracing()
    plain, roundings = [], []
    for ih, hh, inputs in zip(weights[::2], weights[1::2], call.input_sizes, strict=True):
        w_ih, b_ih = _torch.constant_when_exported(_weight_and_bias, ih, call.hidden, inputs)
        w_hh, b_hh = _torch.constant_when_exported(_weight_and_bias, hh, call.hidden, call.hidden)
        plain += [w_ih, w_hh, b_ih, b_hh]
        of_x, of_state = (
            rounded_to_bytes if strips.dtype is torch.int8 else reference.unchanged
            for strips in (ih, hh)
        )
        roundings.append(reference.Rounding(of_x, of_state))
    fits_stock = (
        call.form == PLAIN
        and layout.lengths is None
        and layout.reset is None
        and all(strips.dtype is not torch.int8 for strips in weights)
    )
    call = call._replace(bias=True)
    with _in_float32():
        if not fits_stock or _torch.in_transform():
            return reference.stack(call, x, h0, plain, layout, multipliers, roundings)
        return stock.stack(call, x, h0, plain)
