"""A layer's products by cuBLAS, called directly: `torch.mm` has no TF32 switch for one call."""

import ctypes
import functools
import sys
from ctypes import byref, c_float, c_int, c_void_p
from typing import Any

import torch
from torch import Tensor

from fastgru import _torch
from fastgru.backends.gpu.layer import Gradient, Layer, Saved
from fastgru.backends.gpu.program import Program
from fastgru.backends.interface import Call
from fastgru.backends.torch.reference import live_steps

# From library_types.h and cublas_api.h.
_TYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14}
_COMPUTE_32F, _COMPUTE_32F_PEDANTIC, _COMPUTE_32F_FAST_TF32 = 68, 69, 77
_DEFAULT_ALGORITHM = -1


@functools.cache
def _gemm() -> Any:
    """The function in the copy that PyTorch has loaded, whose handles it must be given."""
    major = (torch.version.cuda or "").split(".")[0]
    name = f"cublas64_{major}.dll" if sys.platform == "win32" else _torch.EXTENSION_FILE
    try:
        function = ctypes.CDLL(name).cublasGemmEx
    except (OSError, AttributeError):
        return None
    matrix: list[type] = [c_void_p, c_int, c_int]  # address, type, leading dimension
    sizes = [c_int] * 5  # whether each operand is transposed, and the three lengths
    function.argtypes = [
        c_void_p,
        *sizes,
        c_void_p,
        *matrix,
        *matrix,
        c_void_p,
        *matrix,
        c_int,
        c_int,
    ]
    return function


def serves(device: torch.device) -> bool:
    return device.type == "cuda" and _gemm() is not None


def project(program: Program, call: Call, layer: Layer) -> None:
    rows, gates = 3 * call.hidden, (layer.positions, layer.directions, layer.slots * call.hidden)

    def multiply(
        direction: int, gates: Tensor, x: Tensor, w_ih: Tensor, bias: Tensor | None
    ) -> None:
        out = gates[:, direction, :rows]
        _matmul(x, w_ih.T, out if bias is None else out.copy_(bias), call.tf32, bias is not None)

    weights = [(layer.w_ih, layer.b_ih), (layer.w_ih_reverse, layer.b_ih_reverse)]
    for direction, (w_ih, b_ih) in enumerate(weights[: layer.directions]):
        program.apply(
            functools.partial(multiply, direction),
            *((layer.gates, gates), (layer.x, (layer.positions, layer.input_size))),
            *((w_ih, (rows, layer.input_size)), (b_ih, (rows,))),
        )


def input_gradient(program: Program, call: Call, layer: Layer) -> None:
    def multiply(gate_grads: Tensor, grad_x: Tensor, *weights: Tensor) -> None:
        for direction in range(call.directions):
            w_ih = weights[direction].roll(call.hidden, 0)  # into the gradients' order
            _matmul(gate_grads[:, direction, : len(w_ih)], w_ih, grad_x, call.tf32, direction > 0)

    weight = (3 * call.hidden, layer.input_size)
    program.apply(
        multiply,
        (layer.gate_grads, (layer.positions, layer.directions, len(Gradient) * call.hidden)),
        (layer.grad_x, (layer.positions, layer.input_size)),
        *((layer.w_ih, weight), (layer.w_ih_reverse, weight)),
    )


def weight_gradients(program: Program, call: Call, layer: Layer) -> None:
    hidden, groups, count = call.hidden, layer.groups or 1, call.weights_per_direction
    # Packed input is treated as one step of many rows.
    dense = call.packed_positions is None
    axes = (layer.steps, groups, call.batch // groups) if dense else (1, 1, layer.positions)

    def of_direction(
        grads: Tensor, x: Tensor, saved: Tensor, live: Tensor | None, into: list[Tensor]
    ) -> None:
        def times(grads: Tensor, factor: Tensor) -> Tensor:
            # A dead position's gradient is zero, but zero times NaN is not.
            factor = factor if live is None else torch.where(live, factor, 0)
            out = grads.new_empty(grads.shape[1], factor.shape[1], dtype=torch.float32)
            return _matmul(grads.T, factor, out, call.tf32, False)

        def put_input_side(out: Tensor, sums: Tensor) -> None:
            out.copy_(sums.roll(-hidden, 0))  # from the order n, r, z

        put_input_side(into[0], times(grads[:, :-hidden], x))
        if call.form.reset_after:
            into[1].copy_(times(grads[:, hidden:], saved[:, -1]))
        else:
            into[1][:-hidden] = times(grads[:, hidden:-hidden], saved[:, -1])
            into[1][-hidden:] = times(grads[:, -hidden:], saved[:, Saved.HIDDEN_N])
        if call.bias:  # as a product: `sum` takes some 100 MB of scratch memory at large sizes
            sums = times(grads, x.new_ones(len(x), 1))
            put_input_side(into[2], sums[:-hidden])
            into[3].copy_(sums[hidden:])

    def multiply(
        grads: Tensor, x: Tensor, saved: Tensor, lengths: Tensor | None, *results: Tensor
    ) -> None:
        live = None
        if lengths is not None and dense:
            live = live_steps(lengths, len(x)).view(*x.shape[:-1], 1)
        for group in range(groups):
            own_grads, own_x, own_saved = (t[:, group].flatten(0, 1) for t in (grads, x, saved))
            own_live = None if live is None else live[:, group].flatten(0, 1)
            for direction in range(call.directions):
                into = [out[group] for out in results[direction * count :][:count]]
                of_direction(
                    own_grads[:, direction], own_x, own_saved[:, direction], own_live, into
                )

    widths = (layer.input_size, hidden, 1, 1)[:count] * call.directions
    program.apply(
        multiply,
        (layer.gate_grads, (*axes, call.directions, len(Gradient) * hidden)),
        (layer.x, (*axes, layer.input_size)),
        (layer.gates, (*axes, call.directions, layer.slots, hidden)),
        (layer.lengths, (call.batch,), torch.int64),
        *[
            (out, (groups, 3 * hidden, n))
            for out, n in zip(layer.grad_weights, widths, strict=True)
        ],
    )


def _matmul(a: Tensor, b: Tensor, out: Tensor, tf32: bool, adds: bool) -> Tensor:
    """Write or add `a @ b` to `out`, which has dense rows. The others may have dense columns."""
    compute = _COMPUTE_32F
    if a.dtype == torch.float32:  # the handle may be set to TF32, and PEDANTIC disables that
        tf32 = tf32 and (not a.is_cuda or torch.cuda.get_device_capability(a.device) >= (8, 0))
        compute = _COMPUTE_32F_FAST_TF32 if tf32 else _COMPUTE_32F_PEDANTIC
    # cuBLAS is column-major and we are row-major, so it is asked for the transposed result.
    (b_transposed, *left), (a_transposed, *right), (_, *result) = map(_matrix, (b, a, out))
    shape = (b_transposed, a_transposed, b.shape[1], *a.shape)
    operands = (byref(c_float(1)), *left, *right, byref(c_float(adds)), *result)
    handle = torch.cuda.current_blas_handle()  # on the current stream, with its workspace
    if status := _gemm()(handle, *shape, *operands, compute, _DEFAULT_ALGORITHM):
        raise RuntimeError(f"cublasGemmEx failed with status {status}")
    return out


def _matrix(tensor: Tensor) -> tuple[bool, int, int, int]:
    """Whether it is transposed, and its address, type and leading dimension."""
    transposed = tensor.stride(1) != 1 and tensor.shape[1] > 1
    dense = tensor.T if transposed else tensor
    stride = dense.stride(0) if len(dense) > 1 else dense.shape[1]  # a lone row may have any
    return transposed, tensor.data_ptr(), _TYPES[tensor.dtype], stride
