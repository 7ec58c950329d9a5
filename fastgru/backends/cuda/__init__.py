"""The GRU's recurrence as CUDA kernels that keep the weights on chip."""

from fastgru.backends.cuda.recurrence import Recurrence, problem
from fastgru.backends.cuda.variants import is_scaled

__all__ = ["Recurrence", "is_scaled", "problem"]
