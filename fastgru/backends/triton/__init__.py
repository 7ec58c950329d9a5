"""The GRU and the losses as Triton kernels. Importing this package imports Triton."""

from fastgru.backends.triton.launch import INTERPRETED
from fastgru.backends.triton.loss import (
    backward_and_live_rows,
    linear_loss,
    loss_backward,
    loss_forward,
)
from fastgru.backends.triton.products import input_gradient, project, weight_gradients
from fastgru.backends.triton.recurrence import Recurrence, problem

__all__ = [
    "INTERPRETED",
    "Recurrence",
    "backward_and_live_rows",
    "input_gradient",
    "linear_loss",
    "loss_backward",
    "loss_forward",
    "problem",
    "project",
    "weight_gradients",
]
