"""What stock PyTorch computes in float64, and the comparison with it."""

import itertools
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastgru

TOLERANCE = 1e-5


def device_of(backend):
    return "cuda" if backend in ("triton", "cuda") and torch.cuda.is_available() else "cpu"


def relative_error(actual, expected, floor=1e-30):
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp_min(floor))


def assert_close(actual, expected, tolerance=TOLERANCE):
    if isinstance(expected, torch.Tensor):
        actual, expected = [actual], [expected]
    for index, (ours, stock) in enumerate(zip(actual, expected, strict=True)):
        error = relative_error(ours, stock)
        assert error <= tolerance, f"tensor {index} is off by {error:.2e}"


def pair(*arguments, cell=False, device="cpu", **options):
    """Our module in float32, and stock's on the CPU with the same weights in float64."""
    ours = (fastgru.GRUCell if cell else fastgru.GRU)(*arguments, **options)
    stock = (nn.GRUCell if cell else nn.GRU)(*arguments, **options).double()
    stock.load_state_dict(ours.state_dict())
    return ours.to(device), stock


def double(tensor):
    return tensor.detach().cpu().double().requires_grad_(tensor.requires_grad)


def gradients(outputs, inputs, **options):
    """Gradients of a fixed, uneven weighting of the outputs; zeros for an input left unused."""
    loss = 0
    for frequency, output in enumerate(outputs, 1):
        wave = (frequency * torch.arange(output.numel(), device=output.device)).cos()
        # In 64ths, which every dtype holds exactly, so that all sides get the same gradient.
        loss += (output.double() * (wave * 64).round().view(output.shape) / 64).sum()
    return torch.autograd.grad(loss, list(inputs), materialize_grads=True, **options)


def row_by_row(stock, x, h0, lengths, reset):
    """Time-major `lengths` and `reset` as a stock user gets them: by cutting each sequence."""
    steps, batch, _ = x.shape
    outputs, finals = [], []
    for row in range(batch):
        length = steps if lengths is None else lengths[row]
        cuts = [t for t in range(length) if reset is not None and reset[t, row]]
        state, pieces = h0[:, row], []
        for start, end in itertools.pairwise(sorted({0, *cuts, length})):
            piece, state = stock(x[start:end, row], state * 0 if start in cuts else state)
            pieces.append(piece)
        padding = x.new_zeros(steps - length, stock.hidden_size * (1 + stock.bidirectional))
        outputs.append(torch.cat([*pieces, padding]))
        finals.append(state)
    return torch.stack(outputs, 1), torch.stack(finals, 1)


def restride(tensor, kind):
    """The same values, lying differently in memory."""
    if kind == "dense":
        return tensor
    if kind == "transposed":
        axes = list(range(tensor.dim()))[::-1]
        return tensor.permute(axes).contiguous().permute(axes)
    width = tensor.shape[-1]
    wide = tensor.new_full((*tensor.shape[:-1], 2 * width + 1), float("nan"))
    return (wide[..., 1::2] if kind == "strided" else wide[..., 1 : width + 1]).copy_(tensor)


@dataclass
class Case:
    steps: int = 5
    batch: int = 3
    input: int = 7
    hidden: int = 19
    layers: int = 1
    bidirectional: bool = False
    bias: bool = True
    batch_first: bool = False
    state: bool = True
    lengths: list | None = None
    packed: bool = False
    reset: bool = False
    strides: str = "dense"
    dtype: torch.dtype = torch.float32


def gru_results(case, backend):
    """Ours, float64 stock's, and a function for stock's in the case's dtype.

    Each is the output, h_n and all gradients. Ours is also checked against its own inference.
    """
    device = device_of(backend)
    sizes = (case.input, case.hidden, case.layers, case.bias)
    ours = fastgru.GRU(*sizes, case.batch_first, 0.0, case.bidirectional, dtype=case.dtype)
    x = torch.randn(case.steps, case.batch, case.input).to(case.dtype)
    h0 = torch.randn(case.layers * (1 + case.bidirectional), case.batch, case.hidden)
    h0 = (h0 * case.state).to(case.dtype)
    reset = torch.rand(case.steps, case.batch) < 0.3 if case.reset else None
    for row, length in enumerate(case.lengths or []):
        x[length:, row] = float("nan")
    weights = {name: value.clone() for name, value in ours.state_dict().items()}

    def from_stock(dtype):
        stock = nn.GRU(*sizes, False, 0.0, case.bidirectional, dtype=dtype)
        stock.load_state_dict(weights)
        inputs = [t.to(dtype, copy=True).requires_grad_() for t in (x, h0)]
        if case.lengths is None and reset is None:
            outputs = stock(*inputs)
        else:
            outputs = row_by_row(stock, *inputs, case.lengths, reset)
        wanted = [*inputs[: 1 + case.state], *stock.parameters()]
        return [*outputs, *gradients(outputs, wanted)]

    ours.to(device)
    for parameter in ours.parameters():
        parameter.data = restride(parameter.data, case.strides)
    inputs = [restride(t.to(device, copy=True), case.strides).requires_grad_() for t in (x, h0)]
    inputs = inputs[: 1 + case.state]

    def run():
        if case.packed:
            pack = lambda t: pack_padded_sequence(t, case.lengths, enforce_sorted=False)  # noqa: E731
            resets = None if reset is None else pack(reset)
            output, h_n = ours(pack(inputs[0]), *inputs[1:], reset=resets)
            return pad_packed_sequence(output, total_length=case.steps)[0], h_n
        turn = lambda t: t.transpose(0, 1) if case.batch_first and t is not None else t  # noqa: E731
        output, h_n = ours(turn(inputs[0]), *inputs[1:], lengths=case.lengths, reset=turn(reset))
        return turn(output), h_n

    with fastgru.backend(backend):
        outputs = run()
        results = [*outputs, *gradients(outputs, [*inputs, *ours.parameters()])]
        with torch.no_grad():
            assert_close(run(), outputs, 1e-6)
    assert all(result.dtype is case.dtype for result in results)
    return results, from_stock(torch.float64), lambda: from_stock(case.dtype)


def check_gru(case, backend):
    ours, exact, low_precision = gru_results(case, backend)
    if case.dtype is torch.float32:
        return assert_close(ours, exact)
    for mine, truth, stock in zip(ours, exact, low_precision(), strict=True):
        assert relative_error(mine, truth) <= 2 * relative_error(stock, truth)


def stock_loss(logits, target, lengths=None, *, ignore_index=-100, reduction="mean", **options):
    live = target != ignore_index
    if lengths is not None:
        live &= torch.arange(target.shape[1]) < torch.as_tensor(lengths).unsqueeze(1)
    each = F.cross_entropy(logits[live], target[live], reduction="none", **options)
    if reduction == "none":
        return logits.new_zeros(target.shape).masked_scatter(live, each)
    return each.sum() / (max(len(each), 1) if reduction == "mean" else 1)
