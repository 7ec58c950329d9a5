"""The GRU's gate formulas, in float32, for every Triton kernel. `csrc/gates.h` has the same."""

import triton
import triton.language as tl


@triton.jit
def open_gates(projected: tl.tuple, hidden: tl.tuple, state: tl.tensor) -> tl.tuple:
    """From the two products' (r, z, n), biases included: (r, z, n, hidden_n) and the new state."""
    r = _sigmoid(projected[0].to(tl.float32) + hidden[0])
    z = _sigmoid(projected[1].to(tl.float32) + hidden[1])
    n = _tanh(projected[2].to(tl.float32) + r * hidden[2])
    return (r, z, n, hidden[2]), n + z * (state - n)


@triton.jit
def gate_gradients(saved: tl.tuple, grad: tl.tensor) -> tl.tuple:
    """The gradients of (n, r, z, hidden_n) before activation, and what passes straight back."""
    r, z, n = saved[0].to(tl.float32), saved[1].to(tl.float32), saved[2].to(tl.float32)
    hidden_n, state = saved[3].to(tl.float32), saved[4].to(tl.float32)
    taken = grad * (1.0 - z)
    grad_n = taken * (1.0 - n * n)
    grad_hidden_n = grad_n * r
    grad_r = grad_hidden_n * (1.0 - r) * hidden_n
    return (grad_n, grad_r, taken * z * (state - n), grad_hidden_n), grad * z


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(-x))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the quotient cancels, and Taylor's series is good to 1e-8.
    square = x * x
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    return tl.where(square < 0.0625, x + x * square * series, 1.0 - 2.0 / (1.0 + tl.exp(2.0 * x)))
