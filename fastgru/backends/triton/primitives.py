"""Small operations that every kernel uses, and the interpreter's stand-ins for some of them."""

import triton
import triton.language as tl

from fastgru.backends.triton.launch import INTERPRETED

ON_GPU = tl.constexpr(not INTERPRETED)


@triton.jit
def as_mask(condition: tl.tensor) -> tl.tensor:
    """A scalar comparison fit to join a mask. The interpreter would broadcast it as an integer."""
    return condition if ON_GPU else tl.where(condition, True, False)


@triton.jit
def is_given(pointer: tl.tensor) -> tl.tensor:
    return as_mask(pointer.to(tl.int64) != 0)


@triton.jit
def for_direction(direction: tl.tensor, forward: tl.tensor, reverse: tl.tensor) -> tl.tensor:
    return tl.where(direction == 0, forward, reverse)


@triton.jit
def load_float(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store_float(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, _narrow(value, pointers.dtype.element_ty), mask=mask)


@triton.jit
def as_operand(value: tl.tensor, DTYPE: tl.constexpr, TF32: tl.constexpr) -> tl.tensor:
    """Round to what `dot` multiplies. Tensor cores would truncate to TF32, which biases sums."""
    if not TF32:
        rounded = _narrow(value, DTYPE)
    elif ON_GPU:
        rounded = tl.inline_asm_elementwise(
            "cvt.rna.tf32.f32 $0, $1;", "=r,r", [value], dtype=tl.float32, is_pure=True, pack=1
        )
    else:
        rounded = _drop_bits(value, 13, 1 << 12)
    return rounded


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    if not ON_GPU:  # the interpreter multiplies bfloat16's bits as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
        if TF32:  # and ignores the precision
            left, right = _drop_bits(left, 13, 0), _drop_bits(right, 13, 0)
    return tl.dot(left, right, total, input_precision="tf32" if TF32 else "ieee")


@triton.jit
def spread_out(product: tl.tensor) -> tl.tensor:
    """The same values, out of the tensor cores' layout.

    Left alone, that layout spreads over the whole step, and each load and store then needs its own
    trip through shared memory. It cannot pass a split; adding zero keeps the split from folding.
    """
    ROWS: tl.constexpr = product.shape[0]
    COLUMNS: tl.constexpr = product.shape[1]
    even, odd = tl.split(tl.reshape(product, ROWS, COLUMNS // 2, 2))
    return tl.reshape(tl.join(even + 0.0, odd + 0.0), ROWS, COLUMNS)


@triton.jit
def _narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if not ON_GPU and DTYPE.is_bf16():  # the interpreter would truncate
        bits = _drop_bits(value.to(tl.float32), 16, 1 << 15).to(tl.uint32, bitcast=True)
        value = (bits >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    return value.to(DTYPE)


@triton.jit
def _drop_bits(value: tl.tensor, COUNT: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tensor:
    bits = (value.to(tl.uint32, bitcast=True) + ROUNDING) >> COUNT << COUNT
    return tl.where(value == value, bits.to(tl.float32, bitcast=True), float("nan"))


if INTERPRETED:

    def loop_bound(count: tl.tensor) -> int:
        """Triton 3.6's interpreter cannot turn a scalar into an int under NumPy 2.4."""
        return int(count.handle.data.item())

else:

    @triton.jit
    def loop_bound(count: tl.tensor) -> int:
        return count
