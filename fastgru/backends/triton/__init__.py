"""The GRU and the losses as Triton kernels. Importing this package imports Triton."""

from functools import partial

from fastgru.backends.gpu.stack import Stack, describe_saved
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
    "backward_and_live_rows",
    "describe_saved",
    "input_gradient",
    "linear_loss",
    "loss_backward",
    "loss_forward",
    "prepare",
    "problem",
    "project",
    "weight_gradients",
]

prepare = partial(Stack, Recurrence)
