"""The input on which `freeze` checks a module: silence, and noise or what an example feeds it."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import rnn
from torch.nn.utils.rnn import PackedSequence

from fastgru import _torch
from fastgru.conversion import swap_class, with_base
from fastgru.gru.arguments import Options, PerStep, per_step_of
from fastgru.gru.layout import Lengths
from fastgru.modules import GRU, GRUCell

STEPS = 256  # a check runs for at least so many, since a recurrence can amplify rounding slowly
_LINEAR_ROWS = 32  # a linear layer needs fewer, since no error builds up
_QUIET = 1 / 16


class Arguments(NamedTuple):
    """Those of one call, on the CPU."""

    input: Tensor | PackedSequence
    hx: Tensor | None = None  # a linear layer has none
    lengths: Tensor | None = None
    per_step: PerStep | None = None


class Probe(NamedTuple):
    """Calls that run in turn."""

    options: Options
    calls: list[Arguments]
    signals: int = 1  # if more, each is one row of the batch, and is judged by itself
    silent_row: int | None = None


class LinearProbe(NamedTuple):
    input: Tensor  # (positions, signals, features)
    outputs: int
    silent_row: None = None  # on silence the output is the bias, which is never rounded


def probes_of(options: Options, weight_ih: Tensor, calls: list[Arguments] | None) -> list[Probe]:
    """Silence, and the example's calls. Without any, silence and noise."""
    hidden, silence = len(weight_ih) // 3, weight_ih.new_zeros(1, weight_ih.shape[1])
    if calls:  # an example seldom holds the pauses that real use does
        return [_from_rest(options, hidden, silence), Probe(options, calls)]
    return [_from_rest(options, hidden, torch.cat([silence, _noise_levels(weight_ih)]))]


def linear_probe(weight: Tensor, calls: list[Arguments] | None) -> LinearProbe:
    """The example's calls, or noise."""
    if not calls:
        return LinearProbe(_noise(_LINEAR_ROWS, _noise_levels(weight)), len(weight))
    rows = [call.input.data.reshape(-1, 1, weight.shape[1]) for call in calls]
    return LinearProbe(torch.cat(rows), len(weight))


def _noise_levels(weight: Tensor) -> Tensor:
    """The features' standard deviations in noise of variance 1, and in loud and in quiet noise.

    A feature that is 1,000 times as large as the others has weights that are as much smaller. So
    the loud noise lets every feature contribute equally to products of variance 1.
    """
    loud = (weight.double().square().mean(0) * weight.shape[1]).rsqrt().float().nan_to_num(0, 0)
    return torch.stack([torch.ones_like(loud), loud, loud * _QUIET])


def _noise(steps: int, levels: Tensor) -> Tensor:
    """A signal for each row of `levels`."""
    # Unlike normal noise, uniform noise has the same bits on every processor.
    generator = torch.Generator("cpu").manual_seed(0)
    uniform = levels.new_empty(steps, *levels.shape).uniform_(generator=generator)
    return (2 * uniform - 1) * 3**0.5 * levels


def _from_rest(options: Options, hidden: int, levels: Tensor) -> Probe:
    """Noise of these levels, of which the first is silence, from a state of zeros."""
    state = levels.new_zeros(options.layers * (1 + options.bidirectional), len(levels), hidden)
    calls = [Arguments(_noise(STEPS, levels), state)]
    return Probe(options._replace(cell=False, batch_first=False), calls, len(levels), silent_row=0)


def calls_of_example(
    model: nn.Module, names: Iterable[str], example: object
) -> dict[str, list[Arguments]]:
    """The calls that each of the named modules gets. This alters `model`: pass a copy."""
    tensors = [leaf for leaf in _torch.leaves(example) if isinstance(leaf, Tensor)]
    if tensors and not any(tensor.any() for tensor in tensors):
        raise ValueError("example must be real input, but it holds only zeros")
    calls: dict[str, list[Arguments]] = {}
    for name in names:
        module = model.get_submodule(name)
        base = next(own for stock, own in _RECORDING.items() if isinstance(module, stock))
        swap_class(module, partial(with_base, base=base))
        vars(module)["_recorded"] = calls[name] = []
    model.eval()
    with torch.random.fork_rng({weight.device for weight in model.parameters() if weight.is_cuda}):
        torch.default_generator.manual_seed(0)  # for a model that samples even in evaluation
        if isinstance(example, Mapping):
            model(**example)
        elif isinstance(example, tuple) and not isinstance(example, PackedSequence):
            model(*example)
        else:
            model(example)
    return calls


def _kept(tensor: Tensor) -> Tensor:
    """A copy for a frozen module to read, since the model may go on to overwrite the original."""
    return tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True)


def _record(calls: list[Arguments], arguments: Arguments, result: Tensor) -> None:
    if not result.isfinite().all():
        raise ValueError("on this example a layer's output is not finite, so it cannot be checked")
    if result.numel():
        calls.append(arguments)


class _RecordingGRU(GRU):
    _recorded: list[Arguments]

    def forward(  # type: ignore[override]
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
        decay: Tensor | None = None,
        hold: Tensor | None = None,
    ) -> tuple[Tensor | PackedSequence, Tensor]:
        output, h_n = super().forward(
            input, hx, lengths=lengths, reset=reset, decay=decay, hold=hold
        )
        per_step = per_step_of(input, reset, decay, hold)
        arguments = Arguments(
            _kept(input)
            if isinstance(input, Tensor)
            else PackedSequence._make(t if t is None else _kept(t) for t in input),
            _kept(torch.zeros_like(h_n) if hx is None else hx),
            None if lengths is None else _kept(torch.as_tensor(lengths)),
            per_step and PerStep._make(t if t is None else _kept(t) for t in per_step),
        )
        _record(self._recorded, arguments, h_n)
        return output, h_n


class _RecordingCell(GRUCell):
    _recorded: list[Arguments]

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        state = super().forward(input, hx)
        start = torch.zeros_like(state) if hx is None else hx
        _record(self._recorded, Arguments(_kept(input), _kept(start)), state)
        return state


class _RecordingLinear(nn.Linear):
    _recorded: list[Arguments]

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        _record(self._recorded, Arguments(_kept(input)), output)
        return output


_RECORDING = {rnn.GRU: _RecordingGRU, rnn.GRUCell: _RecordingCell, nn.Linear: _RecordingLinear}
