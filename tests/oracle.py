"""What stock PyTorch computes in float64, and the comparison with it."""

import itertools
from dataclasses import dataclass
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastgru
from fastgru.gru import multipliers, run
from fastgru.modules import options_beyond_stock
from tests.card import SIMULATED

TOLERANCE = 1e-5


def device_of(backend):
    return "cuda" if backend in ("triton", "cuda") and torch.cuda.is_available() else "cpu"


def relative_error(actual, expected, floor=1e-30):
    assert actual.shape == expected.shape
    if SIMULATED:  # it computes nothing
        return 0.0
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


def written_out(x, h0, weights, directions=1, lengths=None, reset=None, **step):
    """The manual's formulas, a row and a step at a time, for what no stock module computes.

    `step` has `activation`, `reset_after`, and the fields of `Multipliers` for dense input.
    """
    (steps, batch, _), hidden, layers = x.shape, h0.shape[-1], len(h0) // directions
    activation, count = getattr(torch, step.get("activation", "tanh")), len(weights) // len(h0)
    full = (layers, steps, batch, directions, hidden)
    decay = step.get("decay", x.new_ones(())).to(x).expand(full)
    hold = step.get("hold", x.new_zeros(())).to(x).expand(full)
    mask = step.get("recurrent_mask", torch.ones_like(h0)).to(x)
    between = step.get("dropout_masks", x.new_ones(layers, steps, batch, 1)).to(x)
    rows, finals = [], []
    for row in range(batch):
        inputs = list(x[: steps if lengths is None else lengths[row], row])
        for layer in range(layers):
            outputs = [[] for _ in inputs]
            if layer:
                inputs = [each * between[layer - 1, t, row] for t, each in enumerate(inputs)]
            for direction in range(directions):
                index = layer * directions + direction
                w_ih, w_hh, *biases = weights[index * count : (index + 1) * count]
                b_ih, b_hh = biases or x.new_zeros(2, 3 * hidden)
                h = h0[index, row]
                for t in range(len(inputs))[:: -1 if direction else 1]:
                    h = h * 0 if reset is not None and reset[t, row] else h
                    h = decay[layer, t, row, direction] * h
                    g = mask[index, row] * h
                    x_r, x_z, x_n = (w_ih @ inputs[t] + b_ih).chunk(3)
                    h_r, h_z, h_n = (w_hh @ g + b_hh).chunk(3)
                    r, z = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
                    after = step.get("reset_after", True)
                    n = activation(x_n + (r * h_n if after else (w_hh @ (r * g) + b_hh)[-hidden:]))
                    kept = hold[layer, t, row, direction]
                    h = kept * h + (1 - kept) * ((1 - z) * n + z * h)
                    outputs[t].append(h)
                finals.append(h)
            inputs = [torch.cat(parts) for parts in outputs]
        rows.append(
            torch.stack(inputs + [x.new_zeros(directions * hidden)] * (steps - len(inputs)))
        )
    return torch.stack(rows, 1), torch.stack(finals).unflatten(0, (batch, -1)).transpose(0, 1)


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
    dropout: float = 0.0
    recurrent_dropout: float = 0.0
    zoneout: float = 0.0
    reset_after: bool = True
    activation: str = "tanh"
    decay: str | None = None  # a value for each of the "rows" or the "units", or "bool"
    hold: str | None = None

    def multiplier(self, kind):
        values = torch.rand(self.steps, self.batch, *[self.hidden] * (kind == "units"))
        if kind == "bool":
            return values < 0.5
        for row, length in enumerate(self.lengths or []):
            values[length:, row] = float("nan")
        return values.to(self.dtype)


def multipliers_in(module, *arguments, **keywords):
    """Those that a call of the module hands to its backend."""
    found = []

    def watched(*given):
        found.append(multipliers.multipliers_of(*given))
        return found[-1]

    with mock.patch.object(run, "multipliers_of", watched), fastgru.backend("torch"):
        module(*arguments, **keywords)
    return found[0]


def random_masks(ours, x, lengths, packed, seed):
    """The masks that `ours` draws under the seed, as for dense time-major input."""

    def unpack(masks):
        if not packed:
            return masks
        each = [pad_packed_sequence(given._replace(data=m), total_length=len(x))[0] for m in masks]
        return torch.stack(each)

    given = x.transpose(0, 1) if ours.batch_first else x
    if packed:
        given, lengths = pack_padded_sequence(x, lengths, enforce_sorted=False), None
    torch.manual_seed(seed)
    nothing = torch.zeros_like(given.data[..., 0])
    _, hold, recurrent, between = multipliers_in(ours, given, lengths=lengths, hold=nothing)
    masks = {"hold": unpack(hold)}
    if recurrent is not None:
        masks["recurrent_mask"] = recurrent[:, given.unsorted_indices] if packed else recurrent
    return masks if between is None else {**masks, "dropout_masks": unpack(between)}


def gru_results(case, backend):
    """Ours, float64 stock's, and a function for stock's in the case's dtype.

    Each is the output, h_n and all gradients. Ours is also checked against its own inference.
    """
    device = device_of(backend)
    sizes = (case.input, case.hidden, case.layers, case.bias)
    formula = {"reset_after": case.reset_after, "activation": case.activation}
    rates = {name: getattr(case, name) for name in ("dropout", "recurrent_dropout", "zoneout")}
    ours = fastgru.GRU(
        *sizes,
        case.batch_first,
        bidirectional=case.bidirectional,
        **{
            name: value for name, value in (formula | rates).items() if value != getattr(Case, name)
        },
        dtype=case.dtype,
    )
    x = torch.randn(case.steps, case.batch, case.input).to(case.dtype)
    h0 = torch.randn(case.layers * (1 + case.bidirectional), case.batch, case.hidden)
    h0 = (h0 * case.state).to(case.dtype)
    reset = torch.rand(case.steps, case.batch) < 0.3 if case.reset else None
    for row, length in enumerate(case.lengths or []):
        x[length:, row] = float("nan")
    kinds = {"decay": case.decay, "hold": case.hold}
    given = {name: case.multiplier(kind) for name, kind in kinds.items() if kind}
    weights = {name: value.clone() for name, value in ours.state_dict().items()}
    ours.to(device)
    seed, masks = 1, {}
    if any(rates.values()):
        masks = random_masks(ours, x.to(device), case.lengths, case.packed, seed)

    def leaves(convert):
        """x and h0, the multipliers, and all of them that take a gradient."""

        def leaf(tensor):
            return convert(tensor).requires_grad_() if tensor.is_floating_point() else tensor

        inputs, factors = [leaf(x), leaf(h0)], {name: leaf(t) for name, t in given.items()}
        wanted = [*inputs[: 1 + case.state], *factors.values()]
        return inputs, factors, [tensor for tensor in wanted if tensor.requires_grad]

    def from_stock(dtype):
        stock = nn.GRU(*sizes, False, 0.0, case.bidirectional, dtype=dtype)
        stock.load_state_dict(weights)
        inputs, factors, wanted = leaves(lambda tensor: tensor.to(dtype, copy=True))
        if given or masks or options_beyond_stock(ours):
            step = {name: mask.to("cpu", dtype) for name, mask in masks.items()}
            for name, factor in factors.items():
                factor = factor.to(dtype).view(1, case.steps, case.batch, 1, -1)
                step[name] = step[name] + (1 - step[name]) * factor if name in step else factor
            arguments = (list(stock.parameters()), 1 + case.bidirectional, case.lengths, reset)
            outputs = written_out(*inputs, *arguments, **formula, **step)
        elif case.lengths is None and reset is None:
            outputs = stock(*inputs)
        else:
            outputs = row_by_row(stock, *inputs, case.lengths, reset)
        return [*outputs, *gradients(outputs, [*wanted, *stock.parameters()])]

    for parameter in ours.parameters():
        parameter.data = restride(parameter.data, case.strides)
    inputs, factors, wanted = leaves(lambda t: restride(t.to(device, copy=True), case.strides))
    state = inputs[1] if case.state else None
    per_step = {name: factor.to(device) for name, factor in factors.items()}
    per_step |= {} if reset is None else {"reset": reset}

    def arrange(tensor):
        if case.packed:
            return pack_padded_sequence(tensor, case.lengths, enforce_sorted=False)
        return tensor.transpose(0, 1) if case.batch_first else tensor

    def call():
        if masks:
            torch.manual_seed(seed)
        keywords = {name: arrange(tensor) for name, tensor in per_step.items()}
        keywords |= {} if case.packed or case.lengths is None else {"lengths": case.lengths}
        output, h_n = ours(arrange(inputs[0]), state, **keywords)
        if case.packed:
            return pad_packed_sequence(output, total_length=case.steps)[0], h_n
        return arrange(output), h_n

    with fastgru.backend(backend):
        outputs = call()
        results = [*outputs, *gradients(outputs, [*wanted, *ours.parameters()])]
        with torch.no_grad():
            assert_close(call(), outputs, 1e-6)
    assert all(result.dtype is case.dtype for result in results)
    return results, from_stock(torch.float64), lambda: from_stock(case.dtype)


def check_gru(case, backend):
    ours, exact, low_precision = gru_results(case, backend)
    if case.dtype is torch.float32:
        return assert_close(ours, exact)
    for mine, truth, stock in zip(ours, exact, low_precision(), strict=True):
        assert relative_error(mine, truth) <= 2 * relative_error(stock, truth)


def stock_loss(
    logits,
    target,
    lengths=None,
    *,
    class_weight=None,
    ignore_index=-100,
    reduction="mean",
    **options,
):
    weight = None if class_weight is None else class_weight.to(logits)
    live = target != ignore_index
    if lengths is not None:
        live &= torch.arange(target.shape[1]) < torch.as_tensor(lengths).unsqueeze(1)
    each = F.cross_entropy(logits[live], target[live], weight, reduction="none", **options)
    if reduction == "none":
        return logits.new_zeros(target.shape).masked_scatter(live, each)
    if reduction == "sum" or not len(each):
        return each.sum()
    return each.sum() / (len(each) if weight is None else weight[target[live]].sum())
