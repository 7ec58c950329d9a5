"""Checks a GRU's tensors against each other, with stock's exception types, and applies autocast."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastgru.dispatch.context import PLAIN


def check_weights(
    weights: Sequence[Tensor], features: int, bias: bool, layers: int, directions: int
) -> int:
    """Return the hidden size, once every weight's shape agrees with it and with `features`."""
    count = 4 if bias else 2
    if len(weights) != count * layers * directions or not weights:
        raise RuntimeError(
            f"expected {count} weights for each of {layers} layers and {directions} directions, "
            f"got {len(weights)}"
        )
    gates = weights[1].shape[0]
    hidden = gates // 3
    first = ((gates, features), (3 * hidden, hidden), (gates,), (gates,))
    expected = first[:count] * directions
    if layers > 1:
        expected += ((gates, directions * hidden), *first[1:count]) * (directions * (layers - 1))
    for index, weight in enumerate(weights):
        if weight.shape != expected[index]:
            name = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[index % count]
            raise RuntimeError(
                f"{name} of layer {index // (count * directions)} has shape {list(weight.shape)}, "
                f"but an input size of {features} and a hidden size of {hidden} need "
                f"{list(expected[index])}"
            )
    return hidden


def check_alike(x: Tensor, others: Sequence[Tensor], check_dtype: bool = True) -> bool:
    """Raise unless all share the input's device and dtype. Return whether any takes a gradient."""
    device, dtype, differentiable = x.device, x.dtype, x.requires_grad
    on_cpu = x.is_cpu
    for tensor in others:
        if type(tensor) not in PLAIN:
            differentiable = True  # it may answer no question; stock's operator will check it
            continue
        if not tensor.is_cpu if on_cpu else tensor.device != device:
            raise RuntimeError(
                f"the input is on {device}, but a weight or the state is on {tensor.device}"
            )
        if tensor.dtype is not dtype and check_dtype:
            raise RuntimeError(f"the input is {dtype}, but a weight or the state is {tensor.dtype}")
        differentiable = differentiable or tensor.requires_grad
    return differentiable


def autocast_dtypes(
    x: Tensor, state: Tensor | None, weights: Sequence[Tensor]
) -> tuple[torch.dtype, torch.dtype] | None:
    """The dtype to compute from and the dtype to return, if autocast applies to these tensors."""
    kind = x.device.type
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        return None
    dtypes = {tensor.dtype for tensor in (x, state, *weights) if tensor is not None}
    if not dtypes <= {torch.float32, torch.bfloat16, torch.float16}:
        return None
    low = torch.get_autocast_dtype(kind)
    if kind != "cpu":
        return low, low
    # Stock lowers only its products on a CPU, so the state decides; our kernel is float32 anyway.
    result = torch.promote_types(low, (x if state is None else state).dtype)
    return x.dtype if len(dtypes) == 1 else torch.float32, result
