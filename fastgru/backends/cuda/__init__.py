"""The GRU scan as CUDA kernels that keep the weights on chip. The large products are Triton's."""

from functools import partial

from fastgru.backends.cuda import recurrence
from fastgru.backends.cuda.recurrence import problem
from fastgru.backends.triton import layer
from fastgru.backends.triton.layer import new_saved

__all__ = ["new_saved", "problem", "scan_backward", "scan_forward"]

scan_forward = partial(layer.scan_forward, recurrence)
scan_backward = partial(layer.scan_backward, recurrence)
