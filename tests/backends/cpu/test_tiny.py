"""The kernels for tiny layers on a few rows, beside float64 and beside the scan."""

import pytest
import torch
from torch import nn

import fastgru
from fastgru.freezing import precision
from tests.oracle import Case, assert_close, check_gru, pair

# Between them, these have each count of vectors and each partial vector of 4, 8 and 16 lanes.
HIDDEN_SIZES = [1, 2, 7, 8, 11, 16, 19, 24, 29, 32, 36, 42, 46, 48, 53, 57, 64]
REGIMES = {
    "stacked, both ways": Case(9, 2, 3, 13, layers=3, bidirectional=True, batch_first=True),
    "rows and directions apart": Case(90, 2, 5, 37, bidirectional=True),
    "resets": Case(30, 2, 40, 21, layers=2, reset=True),
    "no bias or state": Case(8, 1, 9, 30, bias=False, state=False),
    "sliced": Case(9, 2, 6, 17, strides="sliced"),
}


@pytest.mark.parametrize("hidden", HIDDEN_SIZES)
def test_each_size(instruction_set, hidden):
    check_gru(Case(11, 1, 2, hidden), "cpu")


@pytest.mark.parametrize("regime", REGIMES)
def test_each_regime(instruction_set, threads, regime):
    check_gru(REGIMES[regime], "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("features", [1, 6])
def test_a_frozen_row_has_the_bits_of_the_scan(instruction_set, monkeypatch, dtype, features):
    monkeypatch.setattr(precision, "_FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(precision, "_outputs", lambda strips, probe: torch.ones(1, 1, 1))
    for hidden in HIDDEN_SIZES:
        gru = fastgru.freeze(nn.GRU(features, hidden, 2), dtype)
        x, h0 = torch.randn(9, 5, features) * 4, torch.randn(2, 5, hidden)
        output, h_n = gru(x, h0)  # five rows go to the scan
        for rows in (slice(0, 1), slice(3, 5)):
            state, frames = h0[:, rows], []
            for piece in x[:, rows].split([1, 1, 7]):
                frame, state = gru(piece, state)
                frames.append(frame)
            assert torch.cat(frames).equal(output[:, rows]), hidden
            assert state.equal(h_n[:, rows]), hidden


def test_float16_starts_at_hidden_40():
    state = fastgru.freeze(nn.GRU(1, 40), torch.float16).state_dict()
    assert state["frozen_weight_hh_l0"].dtype is torch.float16


@pytest.mark.parametrize("hidden", [5, 27, 43])
def test_nan_spreads_and_infinity_is_finite(instruction_set, hidden):
    gru, x = fastgru.GRU(2, hidden), torch.randn(12, 2, 2)
    x[3, 0, 1], x[2, 1, 0], x[5, 1, 1] = float("nan"), float("inf"), -1e30
    with fastgru.backend("cpu"):
        output, _ = gru(x, torch.full((1, 2, hidden), 100.0))
    assert output[3:, 0].isnan().all()
    assert output[:3, 0].isfinite().all() and output[:, 1].isfinite().all()


@torch.no_grad()
def test_errors_do_not_build_up_in_a_long_memory():
    """As in trained filters, the weights are large and some units forget over 1,000 steps."""
    ours, stock = pair(1, 12)
    ours.weight_hh_l0.mul_(2), ours.weight_ih_l0.mul_(6)
    ours.bias_ih_l0[12:24] = torch.linspace(-1, 7, 12)
    stock.load_state_dict(ours.state_dict())
    x = (torch.arange(100_000) / 300).sin().view(-1, 1, 1) + torch.randn(100_000, 1, 1) / 4
    expected = stock(x.double())[0]
    with fastgru.backend("cpu"):
        found = ours(x)[0]
    assert_close([found, found[-1000:]], [expected, expected[-1000:]])


def test_sigmoid_is_accurate_at_every_scale(instruction_set):
    """With no candidate and a state of 1, the next state is the update gate."""
    cell = fastgru.GRUCell(1, 1).requires_grad_(False)
    for weight in cell.parameters():
        weight.zero_()
    cell.weight_ih[1] = 1
    values = torch.linspace(-80, 30, 50_000).unsqueeze(1)
    with fastgru.backend("cpu"):
        found, exact = cell(values, torch.ones_like(values)), values.double().sigmoid()
    assert (found / exact - 1).abs().max() < 6e-7
    assert found.max() == 1 and (found - exact)[values > 4].abs().max() < 1e-7
