"""What the simulated card cannot compute, answered in its place as each module is imported."""

import os

from tests.card import REHEARSING, empty_kernels


def answer_first_use_check(comparison):
    """The check makes all its launches. Then each kernel is right, unless it is `miscomputing`."""
    agreement = comparison.agreement

    def answered(kernel, *arguments):
        passed = kernel != os.environ.get("SIMULATED_CARD_MISCOMPUTES")
        return agreement(kernel, *arguments) | {"passed": passed}

    comparison.agreement = answered


def answer_equal(torch):
    """A tensor on a card equals any other of its shape."""
    real = torch.equal

    def equal(a, b):
        return a.shape == b.shape if a.is_cuda else real(a, b)

    torch.equal = torch.Tensor.equal = equal


AFTER_IMPORT = {"fastgru.checking.comparison": answer_first_use_check}
if REHEARSING:
    AFTER_IMPORT |= {
        "torch": answer_equal,
        "triton": empty_kernels.in_triton,
        "fastgru.backends.cuda.compiler": empty_kernels.in_nvrtc,
    }
