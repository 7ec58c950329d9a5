"""Compares a GPU kernel with the reference loop in float64. No flag or generator is touched."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastgru.backends import registry
from fastgru.backends.interface import Call, Layout, Multipliers, Needs, on_tensor_cores
from fastgru.backends.torch import reference
from fastgru.checking.isolation import Record

FLOAT32_LIMIT = 1e-5
_ROUNDINGS = 4  # times a low precision's epsilon; sound kernels have stayed below 1
_MOST_STEPS = 37  # more than any kernel stages or prefetches
_FEWEST_STEPS = 3
_MOST_ELEMENTS = 2**20  # of the input and the output, unless the fewest steps have more
_FEWEST_VALUES = 16  # in any result
_REPEATS = 10


def relative_error(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The worst tensor's, in the 2-norm; NaN if any is."""
    errors = [
        (value.double() - truth).norm() / truth.norm().clamp_min(1e-30)
        for value, truth in zip(found, exact, strict=True)
    ]
    return float(torch.stack(errors).max())


def error_limit(dtype: torch.dtype, tf32: bool = False) -> float:
    digits = torch.float16 if dtype == torch.float32 else dtype  # TF32 has float16's
    return _ROUNDINGS * torch.finfo(digits).eps if on_tensor_cores(dtype, tf32) else FLOAT32_LIMIT


def agreement(
    kernel: str, run: Callable[[], Sequence[Tensor]], exact: Sequence[Tensor], limit: float
) -> Record:
    """Whether `run` gives `exact`, and the same bits each time. Only this reads from the card."""
    first = run()
    repeats = _REPEATS if first[0].is_cuda else 0
    repeatable = all(all(map(torch.equal, run(), first)) for _ in range(repeats))
    error = relative_error(first, exact)
    found = {"kernel": kernel, "error": error, "limit": limit, "repeatable": repeatable}
    return found | {"passed": error <= limit and repeatable}


def compare(call: Call, kernel: str) -> Record:
    """Check the binaries of the call's own passes, on a few steps of its kind of input."""
    # The few values of a tiny layer may cancel by chance, so it is judged on several draws.
    seeds = range(math.ceil(_FEWEST_VALUES / call.hidden))

    def record_of(all_operands: bool) -> Record:
        trials = [Trial(call, kernel, all_operands, seed) for seed in seeds]

        def stacked(method: Callable[[Trial], list[Tensor]]) -> list[Tensor]:
            return [torch.stack(each) for each in zip(*map(method, trials), strict=True)]

        limit = error_limit(call.dtype, call.tf32)
        return agreement(kernel, lambda: stacked(Trial.run), stacked(Trial.exact), limit)

    with (
        torch.cuda.device(call.device if call.device.type == "cuda" else -1),
        torch.enable_grad(),
        # Autograd's thread for this card may be the one that waits for the verdict.
        torch.autograd.set_multithreading_enabled(False),
    ):
        return _worst([record_of(False), record_of(True)])


def examine(call: Call, kernel: str) -> Record:
    """Check inference and training on dense, padded and packed input. Give the worst record."""
    dense = call._replace(ragged=False, packed_positions=None, needs=None, training=False)
    modes = [dense, with_backward(dense, kernel, Needs(True, True, True))]
    forms = [(False, None), (True, None), (True, (dense.positions + 1) // 2)]
    calls = [
        mode._replace(ragged=ragged, packed_positions=positions).rounded()
        for mode in modes
        for ragged, positions in forms
    ]
    return _worst([compare(each, kernel) for each in calls])


def _worst(records: list[Record]) -> Record:
    return max(records, key=lambda record: (not record["passed"], record["error"]))


def with_backward(call: Call, kernel: str, needs: Needs) -> Call:
    """The call in training, unless only the forward kernel fits."""
    training = call._replace(training=True, needs=needs)
    return call if registry.problem(training, kernel) else training


class Trial:
    """A kernel, compiled for a call, with drawn operands of the call's batch and a few steps.

    With `all_operands` it also has those that a kernel may find absent: a first state with its
    gradient, resets, and the gradients of `decay` and `hold`.
    """

    def __init__(self, call: Call, kernel: str, all_operands: bool, seed: int = 0) -> None:
        form, needs = call.form, call.needs
        if needs is not None and all_operands:
            needs = needs._replace(h0=True, decay=form.decay, hold=form.hold)
        elif needs is not None:
            needs = needs._replace(h0=False)
        layers, bias = min(call.layers, 2), call.bias or form.relu  # neither picks a binary
        self.call = call = call._replace(layers=layers, bias=bias, needs=needs, cell=False)
        self.stack = registry.prepare(call, kernel)
        self.stack.programs()
        self._generator = torch.Generator(call.device).manual_seed(seed)
        self.layout, leading = _layout(call, all_operands)
        self.weights = [each for size in call.input_sizes for each in self._weights(size)]
        self.x = self._draw(*leading, call.input_size, mean=0.5)
        self.h0 = self._draw(*call.state_shape) if all_operands else None
        per_step = (1, *leading, call.directions, call.hidden if all_operands else 1)
        self.multipliers = Multipliers(
            decay=self._draw(*per_step).sigmoid() if form.decay else None,
            hold=self._draw(*per_step).sigmoid() if form.hold else None,
            recurrent_mask=self._draw(*call.state_shape).sigmoid() if form.recurrent_mask else None,
        )
        # With a mean, so that the sums of a tiny layer do not cancel to less than their rounding.
        # Over many positions it shrinks, or float16 could not hold the sums.
        mean = min(0.1, 1000 / math.prod(leading))
        shapes = ((*leading, call.directions * call.hidden), call.state_shape)
        self.grads = [self._draw(*shape, mean=mean, spread=0.1) for shape in shapes]
        # The groups' gradients are summed with unequal factors, so that a mix-up among them shows.
        self._factors = 1 + torch.arange(needs.groups if needs else 0, device=call.device) % 3

    def run(self) -> list[Tensor]:
        """The kernel's output, h_n and needed gradients."""
        stack, needs, controls = self.stack, self.call.needs, (self.layout, self.multipliers)
        saved = None if needs is None else stack.new_saved(self.x)
        results: list[Any] = [*stack.forward(self.x, self.h0, self.weights, *controls, saved)]
        if needs is not None and saved is not None:
            of_output, of_h_n = self.grads
            found = stack.backward(self.x, self.weights, *controls, saved, of_output, of_h_n, needs)
            of_weights = found.weights
            if needs.groups:
                of_weights = [
                    (g.movedim(0, -1).float() * self._factors).sum(-1) for g in of_weights
                ]
            grads = self._needed(found.x, found.h0, found.decay, found.hold, of_weights)
            leaves = self._needed(self.x, self.h0, *self.multipliers[:2], self.weights)
            results += [g.sum_to_size(leaf.shape) for g, leaf in zip(grads, leaves, strict=True)]
        return results

    def exact(self) -> list[Tensor]:
        """The same from the reference loop."""
        x, h0, decay, hold, mask, _, *weights = (
            None if tensor is None else tensor.double()
            for tensor in (self.x, self.h0, *self.multipliers, *self.weights)
        )
        leaves = [leaf.requires_grad_() for leaf in self._needed(x, h0, decay, hold, weights)]
        given: Any = (x, h0, weights, self.layout, Multipliers(decay, hold, mask))
        results: Any = reference.stack(self.call, *given)
        incoming = [grad.double() for grad in self.grads]
        grouped = len(self._factors) > 0
        grads = (
            torch.autograd.grad(results, leaves, incoming, retain_graph=grouped) if leaves else ()
        )
        if grouped:
            rows = self._factors[:, None].expand(-1, self.call.batch // len(self._factors))
            scaled = [grad * rows.reshape(-1, 1) for grad in incoming]
            count = len(weights)
            grads = grads[:-count] + torch.autograd.grad(results, leaves[-count:], scaled)
        return [*(result.detach() for result in results), *grads]

    def _needed(self, x: Any, h0: Any, decay: Any, hold: Any, weights: Any) -> list[Tensor]:
        if (needs := self.call.needs) is None:
            return []
        singles = zip(
            (x, h0, decay, hold), (needs.x, needs.h0, needs.decay, needs.hold), strict=True
        )
        return [tensor for tensor, needed in singles if needed] + list(weights) * needs.weights

    def _weights(self, features: int) -> list[Tensor]:
        call, gates = self.call, 3 * self.call.hidden
        gain = 0.125 if call.form.relu else 0.5
        weights = [
            self._draw(gates, size, spread=gain / size**0.5) for size in (features, call.hidden)
        ]
        weights += [self._draw(gates, spread=gain) for _ in range(2 * call.bias)]
        if call.form.relu:  # far from its kink, where rounding alone would flip a gradient
            weights[2][2 * call.hidden :: 2] += 3
            weights[2][2 * call.hidden + 1 :: 2] -= 3
        return weights

    def _draw(self, *shape: int, mean: float = 0, spread: float = 1) -> Tensor:
        values = torch.empty(shape, dtype=self.call.dtype, device=self.call.device)
        return values.normal_(mean, spread, generator=self._generator)


def _layout(call: Call, all_operands: bool) -> tuple[Layout, tuple[int, ...]]:
    """A trial's layout, worked out on the host, and the input's axes before its last."""
    batch, width = call.batch, call.directions * call.hidden + call.input_size
    most = _MOST_STEPS if call.device.type == "cuda" else _FEWEST_STEPS  # the interpreter is slow
    steps = max(_FEWEST_STEPS, min(most, _MOST_ELEMENTS // (batch * width)))
    rows = torch.arange(batch, device="cpu")
    offsets = lengths = None
    leading: tuple[int, ...] = (steps, batch)
    if call.packed_positions is not None:
        lengths = steps - rows * steps // batch
        sizes = reference.live_steps(lengths, steps).sum(1)
        offsets, leading = sizes.cumsum(0) - sizes, (int(sizes.sum()),)
    elif call.ragged:
        lengths = steps - (rows + all_operands) % (steps + 1)  # so even a single row meets padding
    reset = torch.arange(math.prod(leading), device="cpu").view(leading) % 5 == 4
    parts = (offsets, lengths, reset if all_operands and call.directions == 1 else None)
    return Layout(*(None if part is None else part.to(call.device) for part in parts)), leading
