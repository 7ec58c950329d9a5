"""The GRU scan and the loss as Triton kernels. Importing this package imports Triton."""

from functools import partial

from fastgru.backends.triton import layer, recurrence
from fastgru.backends.triton.launch import INTERPRETED
from fastgru.backends.triton.layer import new_saved
from fastgru.backends.triton.loss import linear_loss, loss_backward, loss_forward
from fastgru.backends.triton.recurrence import problem

__all__ = [
    "INTERPRETED",
    "linear_loss",
    "loss_backward",
    "loss_forward",
    "new_saved",
    "problem",
    "scan_backward",
    "scan_forward",
]

scan_forward = partial(layer.scan_forward, recurrence)
scan_backward = partial(layer.scan_backward, recurrence)
