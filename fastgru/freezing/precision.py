"""Chooses the dtype of each matrix, by running the frozen module beside its float32 form."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from fastgru import dispatch
from fastgru.backends import cpu
from fastgru.freezing.linear import run_linear
from fastgru.freezing.probes import STEPS, LinearProbe, Probe
from fastgru.freezing.storage import MOST_INT8_INPUTS, Stored
from fastgru.gru.arguments import dense_sizes
from fastgru.gru.run import run

# The relative error that rounding causes in a GRU that does not amplify it, such as a new one.
_USUAL_ERRORS = {torch.int8: 8e-3, torch.bfloat16: 2.5e-3, torch.float16: 3e-4}
_MARGIN = 4  # so many times the usual error is accepted
_FEWEST_WEIGHTS = 8192  # fewer stay in the first-level cache, where fewer bits gain nothing
_FEWEST_INT8_INPUTS = 32  # fewer do not repay their rounding


def choose(
    matrices: Sequence[Stored],
    gates: int,
    least: torch.dtype,
    probes: Sequence[Probe | LinearProbe],
) -> tuple[list[Tensor], float]:
    """The strips of these float32 matrices, in as few bits as are accurate, and their error."""
    strips, error = [cpu.pack(matrix, gates) for matrix in matrices], 0.0
    lowest = [_rounded(matrix, gates, least) for matrix in matrices]
    if all(rounded is None for rounded in lowest):
        return strips, error
    exact, usual = [_outputs(strips, probe) for probe in probes], _USUAL_ERRORS[least]

    def error_if_acceptable(trial: list[Tensor]) -> float | None:
        worst = 0.0
        for probe, expected in zip(probes, exact, strict=True):
            errors = _outputs(trial, probe) - expected
            # A rounded state can keep oscillating where float32 comes to rest. Nothing masks such
            # a tone in silence, so the varying part of that error gets no margin.
            if (row := probe.silent_row) is not None:
                tone = errors[:, [row]] - errors[:, [row]].mean(0)
                if _relative(tone, expected[:, [row]]) > usual:
                    return None
            if not (error := _relative(errors, expected)) <= _MARGIN * usual:  # NaN fails too
                return None
            worst = max(worst, error)
        return worst

    trial = [own if low is None else low for own, low in zip(strips, lowest, strict=True)]
    if (found := error_if_acceptable(trial)) is not None:
        return trial, found

    # Start again from float32 and lower one matrix at a time, those that save the most first.
    for index in sorted(range(len(matrices)), key=lambda index: -matrices[index].weight.numel()):
        if lowest[index] is None:
            continue
        half = None if least is torch.float16 else _rounded(matrices[index], gates, torch.float16)
        for rounded in (each for each in (lowest[index], half) if each is not None):
            trial = [*strips[:index], rounded, *strips[index + 1 :]]
            if (found := error_if_acceptable(trial)) is not None:
                strips, error = trial, found
                break
    return strips, error


def _rounded(matrix: Stored, gates: int, dtype: torch.dtype) -> Tensor | None:
    """Its strips in `dtype`, or None if that would be no faster or cannot hold the weights."""
    weight = matrix.weight
    # Float16 is widened for free, so it may start where float32 begins to crowd the cache.
    if weight.numel() < (_FEWEST_WEIGHTS // 2 if dtype is torch.float16 else _FEWEST_WEIGHTS):
        return None
    if dtype is torch.int8 and not _FEWEST_INT8_INPUTS <= weight.shape[1] <= MOST_INT8_INPUTS:
        return None
    largest = torch.finfo(dtype if dtype.is_floating_point else weight.dtype).max
    fits = weight.abs().max() <= largest
    return cpu.pack(Stored.of(weight, matrix.bias, dtype), gates) if fits else None


def _outputs(strips: list[Tensor], probe: Probe | LinearProbe) -> Tensor:
    """All outputs, as (positions, signals, units). The calls repeat until there are enough steps.

    Each call starts from the state that the last one left, if that fits, so that errors build up.
    """
    outputs, state, steps = [], None, 0
    with dispatch.backend("auto"), torch.autocast("cpu", enabled=False):
        if isinstance(probe, LinearProbe):
            return run_linear(probe.input, strips[0], probe.outputs)
        for count, (input, hx, lengths, per_step) in enumerate(itertools.cycle(probe.calls), 1):
            assert hx is not None
            hx = state if state is not None and state.shape == hx.shape else hx
            output, h_n = run(input, hx, strips, probe.options, lengths, per_step)
            state = output if h_n is None else h_n
            outputs.append(output.data.reshape(-1, probe.signals, output.data.shape[-1]))
            if isinstance(input, Tensor):
                steps += dense_sizes(input, probe.options)[0]
            else:
                steps += len(input.batch_sizes)
            if steps >= STEPS and count >= len(probe.calls):
                break
    return torch.cat(outputs)


def _relative(errors: Tensor, exact: Tensor) -> float:
    """The relative RMS error on the worst signal. It is not finite if an output is not.

    A unit is measured against its own size, so that a huge one cannot hide the others' errors,
    but at least against the median size, so that one which is nearly dead counts for little.
    """
    errors = torch.linalg.vector_norm(errors, dim=0, dtype=torch.float64)
    sizes = torch.linalg.vector_norm(exact, dim=0, dtype=torch.float64)
    median = sizes.where(sizes > 0, torch.nan).nanmedian(1, keepdim=True).values
    relative = torch.where(errors == 0, 0, errors / sizes.maximum(median))
    return float(relative.square().mean(1).sqrt().max())
