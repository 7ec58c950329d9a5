"""Compares a GPU kernel with the reference loop in float64. No flag or generator is touched."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastgru import backends
from fastgru.backends.gpu.registry import KERNELS, problem, variant
from fastgru.backends.interface import Call, Layout, Multipliers, Needs, on_tensor_cores
from fastgru.backends.torch import reference
from fastgru.tuning.isolation import Record

FLOAT32_LIMIT = 1e-5
_ROUNDINGS = 4  # times a low precision's epsilon; sound kernels have stayed below 1
_STEPS = (37, 19, 3, 293)  # the first is more than any kernel stages or prefetches
_MOST_ELEMENTS = 2**21  # of the input and the output, if a call so small has the same binaries
_REPEATS = 10


def relative_error(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The worst tensor's, in the 2-norm; NaN if any is."""
    errors = [
        (value.double() - truth).norm() / truth.norm().clamp_min(1e-30)
        for value, truth in zip(found, exact, strict=True)
    ]
    return float(torch.stack(errors).max())


def examine(call: Call, kernel: str) -> Record:
    """Check the variant that serves `call` on dense, padded and packed input."""
    with (
        torch.cuda.device(call.device if call.device.type == "cuda" else -1),
        torch.enable_grad(),
        # Autograd's thread for this card may be the one that waits for the verdict.
        torch.autograd.set_multithreading_enabled(False),
    ):
        layouts = _layouts(_stand_in(call, kernel))
        results = [_compare(kernel, *each) for each in layouts.items()]
    digits = torch.float16 if call.dtype == torch.float32 else call.dtype  # TF32 has float16's
    rounded = on_tensor_cores(call.dtype, call.tf32)
    limit = _ROUNDINGS * torch.finfo(digits).eps if rounded else FLOAT32_LIMIT
    errors, repeatable = zip(*results, strict=True)
    passed = all(error <= limit for error in errors) and all(repeatable)
    return {"passed": passed, "error": errors, "limit": limit, "repeatable": all(repeatable)}


def _layouts(dense: Call) -> dict[Call, Layout]:
    steps, batch, padded = dense.steps, dense.batch, dense._replace(ragged=True)
    rows = torch.arange(batch, device=dense.device)
    lengths = steps - rows * steps // batch
    live = reference.live_steps(lengths, steps)
    sizes = live.sum(1)
    reset = (live.cumsum(0) + rows) % 5 == 0 if dense.directions == 1 else None
    packed = padded._replace(packed_positions=int(sizes.sum()))
    return {
        dense: Layout(),
        padded: Layout(None, steps - rows * 11 % (steps + 1), reset),
        packed: Layout(sizes.cumsum(0) - sizes, lengths),
    }


def _stand_in(call: Call, kernel: str) -> Call:
    """A dense call of modest size that takes the same binaries."""
    wanted, width = variant(call, kernel), call.directions * max(16, call.hidden) + call.input_size
    call = call._replace(
        layers=min(call.layers, 2), ragged=False, packed_positions=None, cell=False
    )
    # One verdict covers both modes, unless only the forward kernel fits.
    call = call._replace(training=not problem(call._replace(training=True), kernel))
    lengths, least = (_STEPS, 67) if call.device.type == "cuda" else ((2,), 13)
    sized = [
        call._replace(steps=steps, batch=batch)
        for steps in (*lengths, call.steps)
        for room in [max(13, _MOST_ELEMENTS // (steps * width))]
        for batch in (min(room, max(least, call.batch)), max(13, call.batch), call.batch)
    ]
    alike = (each for each in sized if variant(each, kernel) == wanted)
    alike = (each for each in alike if not problem(each, kernel))
    found = min(alike, key=lambda each: max(each.positions * width, _MOST_ELEMENTS))
    return found._replace(bias=call.bias or call.form.relu)


def _compare(kernel: str, call: Call, layout: Layout) -> tuple[float, bool]:
    """The error of the outputs and gradients, and whether repeats give the same bits."""
    generator, form = torch.Generator(call.device).manual_seed(0), call.form

    def draw(*shape: int, mean: float = 0, spread: float = 1) -> Tensor:
        values = torch.empty(shape, dtype=call.dtype, device=call.device)
        return values.normal_(mean, spread, generator=generator)

    # ReLU is kept far from its kink, where rounding alone would flip a gradient.
    hidden, gain, weights = call.hidden, 0.125 if form.relu else 0.5, []
    for index in range(call.layers * call.directions):
        inputs = call.input_size if index < call.directions else call.directions * hidden
        weights += [draw(3 * hidden, size, spread=gain / size**0.5) for size in (inputs, hidden)]
        weights += [draw(3 * hidden, spread=gain) for _ in range(2 * call.bias)]
        if form.relu:
            weights[-2][2 * hidden :: 2] += 3
            weights[-2][2 * hidden + 1 :: 2] -= 3
    x = draw(*call.leading, call.input_size, mean=0.5)
    h0 = draw(*call.state_shape) if call.ragged else None
    per_step = (call.layers, *call.leading, call.directions, 1 if call.ragged else hidden)
    decay, hold = (draw(*per_step).sigmoid() if on else None for on in (form.decay, form.hold))
    mask = draw(*call.state_shape).sigmoid() if form.recurrent_mask else None
    # With a mean, so that the few sums of a tiny layer do not cancel to less than their rounding.
    shapes = (call.output_shape, call.state_shape)
    grads = [draw(*shape, mean=0.1, spread=0.1) for shape in shapes]
    leaves = [x, h0, decay, hold, *weights]

    prepare = backends.load(KERNELS[kernel].backend).prepare
    stack, inference = prepare(call, kernel), prepare(call._replace(training=False), kernel)
    controls = (layout, Multipliers(decay, hold, mask))

    def ours() -> list[Tensor]:
        results = [*inference.forward(x, h0, weights, *controls, None)]
        if not call.training:
            return results
        saved, needs = stack.new_saved(x), Needs(True, call.ragged, True, form.decay, form.hold)
        results += stack.forward(x, h0, weights, *controls, saved)
        found = stack.backward(x, weights, *controls, saved, *grads, needs)
        every = (found.x, found.h0, found.decay, found.hold, *found.weights)
        pairs = zip(every, leaves, strict=True)
        return results + [grad.sum_to_size(leaf.shape) for grad, leaf in pairs if leaf is not None]

    wide: Any = [None if leaf is None else leaf.double().requires_grad_() for leaf in leaves]
    factors = Multipliers(wide[2], wide[3], None if mask is None else mask.double())
    exact: Any = reference.stack(call, wide[0], wide[1], wide[4:], layout, factors)
    expected = [result.detach() for result in exact]
    if call.training:
        given = [leaf for leaf in wide if leaf is not None]
        expected += [*expected, *torch.autograd.grad(exact, given, [g.double() for g in grads])]
    first, repeats = ours(), _REPEATS if x.is_cuda else 0
    repeatable = all(all(map(torch.equal, ours(), first)) for _ in range(repeats))
    return relative_error(first, expected), repeatable
