"""Cross-entropy over rows of logits: one read forward, one read and one write backward.

`stats` holds each row's loss, then each one's maximum, then each one's shifted log-sum, then the
number that the loss was divided by, and last the mean class weight, for label smoothing.
"""

import triton
import triton.language as tl

from fastgru.backends.triton.launch import Floats, Integers
from fastgru.backends.triton.primitives import is_given, load_float, loop_bound, store_float

MASKED = tl.constexpr(-1.0)  # in place of a log-sum, which no row can have


@triton.jit
def row_losses(
    logits: tl.tensor,
    targets: Integers,
    lengths: Integers,
    class_weight: Floats,
    stats: Floats,
    losses: Floats,  # null if `reduce_losses` follows
    count: tl.int64,
    classes: tl.int64,
    row_stride: tl.int64,
    class_stride: tl.int64,
    smoothing: tl.float32,
    steps: tl.int64,
    ignore_index: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    MULTIPLE: tl.constexpr,
    DENSE: tl.constexpr,
    SMOOTH: tl.constexpr,
    WEIGHTED: tl.constexpr,
) -> None:
    classes = _known_multiple(classes, MULTIPLE)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = rows < count
    target = tl.load(targets + rows, mask=present, other=0)
    live = present & (target != ignore_index)
    if is_given(lengths):
        live &= rows % steps < tl.load(lengths + rows // steps, mask=present, other=0)
    valid = (target >= 0) & (target < classes)
    tl.device_assert(valid | ~live, "fastgru: a target is outside [0, classes)")
    starts = logits + rows * _known_multiple(row_stride, MULTIPLE)

    # Sums are relative to `shift`: the maximum so far, or 0 while that is minus infinity.
    maximum = tl.full((ROWS,), float("-inf"), tl.float32)
    shift = tl.zeros((ROWS,), tl.float32)
    exponentials = tl.zeros((ROWS, BLOCK), tl.float32)
    differences = tl.zeros((ROWS,), tl.float32)
    total_weight = tl.zeros((1,), tl.float32)
    for start in range(0, loop_bound(classes), BLOCK):
        columns = start + tl.arange(0, BLOCK)[None, :].to(tl.int64)
        mask = live[:, None] & (columns < classes)
        values = load_float(starts[:, None] + _strided(columns, class_stride, DENSE), mask)
        values = tl.where(mask, values, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(values, 1))
        new_shift = tl.where(new_maximum == float("-inf"), 0.0, new_maximum)
        shifted = values - new_shift[:, None]
        exponentials = exponentials * tl.exp(maximum - new_shift)[:, None] + tl.exp(shifted)
        if SMOOTH and WEIGHTED:
            weights = load_float(class_weight + columns, columns < classes)
            differences += (shift - new_shift) * total_weight
            differences += tl.sum(tl.where(mask, shifted * weights, 0.0), 1)
            total_weight += tl.sum(weights, 1)
        elif SMOOTH:
            differences += (shift - new_shift) * start + tl.sum(tl.where(mask, shifted, 0.0), 1)
        maximum, shift = new_maximum, new_shift

    log_sum = tl.log(tl.sum(exponentials, 1))
    chosen = load_float(starts + _strided(target, class_stride, DENSE), live & valid)
    loss = log_sum - (chosen - maximum)
    mean_weight = tl.full((1,), 1.0, tl.float32)
    if WEIGHTED:
        loss *= _weight_of(class_weight, target, classes, live)
    if SMOOTH:
        if WEIGHTED:
            mean_weight = total_weight / classes
        of_all_classes = mean_weight * log_sum - differences / classes
        loss = (1.0 - smoothing) * loss + smoothing * of_all_classes
    loss = tl.where(live, tl.where(valid, loss, float("nan")), 0.0)
    tl.store(losses + rows, loss, mask=is_given(losses) & present)
    tl.store(stats + rows, loss, mask=present)
    tl.store(stats + count + rows, maximum, mask=present)
    tl.store(stats + 2 * count + rows, tl.where(live, log_sum, MASKED), mask=present)
    tl.store(stats + 3 * count + rows, 1.0, mask=rows == 0)
    tl.store(stats + 3 * count + 1 + rows, mean_weight, mask=rows == 0)


@triton.jit
def reduce_losses(
    stats: Floats,
    result: Floats,
    targets: Integers,
    class_weight: Floats,
    count: tl.int64,
    classes: tl.int64,
    BLOCK: tl.constexpr,
    MEAN: tl.constexpr,
    WEIGHTED: tl.constexpr,
) -> None:
    """One program, so that the sum has one order."""
    sums, live = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    weights = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, loop_bound(count), BLOCK):
        rows = start + tl.arange(0, BLOCK).to(tl.int64)
        sums += load_float(stats + rows, rows < count)
        if MEAN:
            log_sums = tl.load(stats + 2 * count + rows, mask=rows < count, other=MASKED)
            if WEIGHTED:
                target = tl.load(targets + rows, mask=rows < count, other=0)
                weights += _weight_of(class_weight, target, classes, log_sums != MASKED)
            else:
                live += (log_sums != MASKED).to(tl.int32)
    if MEAN and WEIGHTED:
        divisor = tl.sum(weights)
        divisor = tl.where(divisor == 0, float("inf"), divisor)  # for a mean of zero
    else:
        divisor = tl.maximum(tl.sum(live.to(tl.int64)), 1).to(tl.float32)
    tl.store(stats + 3 * count, divisor)
    tl.store(result, tl.sum(sums) / divisor)


@triton.jit
def row_gradients(
    logits: tl.tensor,
    targets: Integers,
    class_weight: Floats,
    stats: Floats,
    scales: Floats,
    out: tl.tensor,
    count: tl.int64,
    classes: tl.int64,
    row_stride: tl.int64,
    class_stride: tl.int64,
    smoothing: tl.float32,
    scale_stride: tl.int64,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    MULTIPLE: tl.constexpr,
    DENSE: tl.constexpr,
    SMOOTH: tl.constexpr,
    WEIGHTED: tl.constexpr,
) -> None:
    classes = _known_multiple(classes, MULTIPLE)
    blocks = tl.cdiv(classes, BLOCK).to(tl.int32)
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # forward's last rows may still be in cache
    rows = (tile // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = (tile % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    present = rows < count
    maximum = load_float(stats + count + rows, present)
    log_sum = load_float(stats + 2 * count + rows, present)
    live = present & (log_sum != MASKED)
    scale = load_float(scales + rows * scale_stride, present) / tl.load(stats + 3 * count)
    target = tl.load(targets + rows, mask=present, other=0)

    starts = logits + rows * _known_multiple(row_stride, MULTIPLE)
    values = load_float(starts + _strided(columns, class_stride, DENSE), live & (columns < classes))
    wanted = tl.where(columns == target, 1.0, 0.0)
    if SMOOTH:
        wanted = wanted * (1.0 - smoothing) + smoothing / classes.to(tl.float32)
    probability = tl.exp(values - maximum - log_sum)
    if WEIGHTED:
        weight = _weight_of(class_weight, target, classes, live)
        if SMOOTH:
            wanted *= load_float(class_weight + columns, columns < classes)
            probability *= (1.0 - smoothing) * weight + smoothing * tl.load(stats + 3 * count + 1)
        else:
            scale *= weight
    grad = tl.where(live, (probability - wanted) * scale, 0.0)
    store_float(out + rows * classes + columns, grad, present & (columns < classes))


@triton.jit
def zero_masked_rows(
    hidden: tl.tensor,
    stats: Floats,
    live: tl.tensor,
    count: tl.int64,
    FEATURES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    elements = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    present = elements < count * FEATURES
    log_sums = tl.load(stats + 2 * count + elements // FEATURES, mask=present, other=MASKED)
    store_float(live + elements, load_float(hidden + elements, log_sums != MASKED), present)


@triton.jit
def _weight_of(
    class_weight: tl.tensor, target: tl.tensor, classes: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Zero for a row that is masked, or whose target is no class."""
    return load_float(class_weight + target, live & (target >= 0) & (target < classes))


@triton.jit
def _known_multiple(size: tl.tensor, MULTIPLE: tl.constexpr) -> tl.tensor:
    """The same size, in a form from which the compiler can tell its divisor."""
    return size // MULTIPLE * MULTIPLE


@triton.jit
def _strided(columns: tl.tensor, stride: tl.tensor, DENSE: tl.constexpr) -> tl.tensor:
    return columns if DENSE else columns * stride
