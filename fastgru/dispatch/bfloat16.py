"""Where stock is faster in bfloat16 on a CPU: it multiplies in 16 bits, and our kernel in 32."""

import functools

import torch
from torch import Tensor
from torch.compiler import is_compiling

from fastgru.dispatch import context

# The crossover, measured on a processor with AVX-512 BF16.
_SMALLEST_HIDDEN = 384
_FEWEST_UNITS = 20_000  # in all rows of a step
_FEW_POSITIONS = 8  # training on so few is mostly the writing of the weights' gradients


@functools.cache
def processor_multiplies_it() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def stock_is_faster(x: Tensor, steps: int, batch: int, hidden: int, training: bool) -> bool:
    """For dense input on the CPU. Compiled sizes may be symbolic, so those keep the kernel."""
    if is_compiling() or hidden < _SMALLEST_HIDDEN:
        return False
    lowered = context.any_autocast() and torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if lowered else x.dtype
    if dtype is not torch.bfloat16 or not processor_multiplies_it():
        return False
    return batch * hidden >= _FEWEST_UNITS or (training and steps * batch <= _FEW_POSITIONS)
