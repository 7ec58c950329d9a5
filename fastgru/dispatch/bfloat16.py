"""When a CPU multiplies in bfloat16: in our kernel, or in PyTorch's, which alone can use AMX."""

import torch

from fastgru.backends.interface import Call

_SMALLEST_FOR_DOTS = 64  # hidden size; below it, rounding the operands costs what the products save
_SMALLEST_FOR_AMX = 384
_FEWEST_UNITS = 20_000  # in all rows of a step


def rounds_operands(call: Call) -> bool:
    """Whether the kernel uses bfloat16 dot products, if the processor has them."""
    return call.hidden >= _SMALLEST_FOR_DOTS and call.bfloat16_products


def stock_is_faster(call: Call) -> bool:
    if call.ragged or call.hidden < _SMALLEST_FOR_AMX or call.batch * call.hidden < _FEWEST_UNITS:
        return False
    return call.bfloat16_products and bool(torch.cpu.get_capabilities().get("amx_bf16"))
