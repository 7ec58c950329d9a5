"""Faults in the grid kernel's backend, and a first-use check that meets them in its child."""

import ctypes
import threading
from unittest import mock

from fastgru.backends import registry
from fastgru.backends.gpu import card
from fastgru.checking.first_use import job as real_job

CARD = card.INTERPRETER._replace(name="a card under test")
TROUBLES = {
    "trap": "CUDA error: unspecified launch failure",
    "no handle": "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
    "no memory": "CUDA out of memory. Tried to allocate 2.00 MiB.",
}


class Faulty:
    def __init__(self, stack, fault):
        self.stack, self.fault, self.new_saved = stack, fault, stack.new_saved

    def programs(self):
        """The interpreter runs one block at a time, so none would say that it waits."""
        programs = self.stack.programs()
        programs[0].blocks_wait = True
        return programs

    def forward(self, x, h0, weights, layout, *rest):
        if self.fault == "stall":
            threading.Event().wait()
        if self.fault == "crash":
            ctypes.string_at(0)
        if self.fault in TROUBLES:
            raise RuntimeError(TROUBLES[self.fault])
        if self.fault == "padding":
            layout = layout._replace(lengths=None)
        output, h_n = self.stack.forward(x, h0, weights, layout, *rest)
        if self.fault == "packed output" and layout.offsets is not None:
            output[-1] = 0
        return output, h_n

    def backward(self, *arguments):
        found = self.stack.backward(*arguments)
        if self.fault == "gradient" and found.weights:
            found.weights[1][0] *= 1.001
        if self.fault == "groups":
            found = found._replace(weights=[grad.flip(0) for grad in found.weights])
        return found


def planted(fault):
    prepare = registry.prepare

    def with_fault(call, kernel):
        stack = prepare(call, kernel)
        return Faulty(stack, fault) if kernel == "grid" else stack

    return mock.patch.object(registry, "prepare", with_fault)


def job(fault, call, kernel, expected, seconds):
    with planted(fault), mock.patch.object(card, "identify", lambda device: CARD):
        yield from real_job(call, kernel, expected, 0.5 if fault == "stall" else seconds)
