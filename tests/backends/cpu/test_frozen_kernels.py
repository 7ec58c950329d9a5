"""The frozen and the bfloat16 products, beside the same arithmetic in tensor operations."""

import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import fastgru
from fastgru.backends import cpu
from fastgru.backends.cpu.strips import Stored, one_lane_strips, unpack
from fastgru.freezing import precision
from tests.oracle import Case, assert_close, check_gru

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int8]
SIZES = {  # batch, input, hidden
    "one row": (1, 33, 101),
    "two rows, units apart": (2, 261, 450),
    "three rows, few inputs": (3, 5, 64),
    "few units, many inputs": (1, 150, 60),
    "many rows": (43, 70, 83),
}


@pytest.fixture(autouse=True)
def unchecked(monkeypatch):
    """Or `freeze` would take a faulty kernel's error for rounding, and avoid that kernel."""
    monkeypatch.setattr(precision, "_outputs", lambda strips, probe: torch.ones(1, 1, 1))


def on_both(module, *arguments, **keywords):
    results = []
    for backend in ("cpu", "torch"):
        with fastgru.backend(backend):
            results.append(module(*arguments, **keywords))
    return results


def pruned(weight, kept, gates=1):
    """Keeps about this share of the blocks of 8 by 4. Negative weights become -0.0."""
    units, inputs = len(weight) // gates, weight.shape[1]
    blocks = torch.rand(gates, units // 8 + 1, inputs // 4 + 1) < kept
    mask = blocks.repeat_interleave(8, 1).repeat_interleave(4, 2)[:, :units, :inputs]
    return weight * mask.flatten(0, 1)


def pruned_gru(module, kept):
    for name, weight in module.requires_grad_(False).named_parameters():
        if name.startswith("weight"):
            weight.copy_(pruned(weight, kept, gates=3))
    return module


def linear_formula(rows, weight, bias, scale):
    """In float64 but for the rounding to bytes."""
    if scale is None:
        return F.linear(rows.double(), weight.double()) + bias
    unit = rows.abs().amax(1, keepdim=True) / 127
    whole = F.linear((rows * unit.reciprocal()).round().double(), weight.double())
    return whole * unit * scale + bias


def formula(state, x, h):
    """One step from a frozen cell's `state_dict`."""

    def product(rows, name):
        parts = (state.get(f"frozen_{part}_{name}") for part in Stored._fields)
        return linear_formula(rows, *parts)

    (x_r, x_z, x_n), (h_r, h_z, h_n) = product(x, "ih").chunk(3, 1), product(h, "hh").chunk(3, 1)
    z = (x_z + h_z).sigmoid()
    return (1 - z) * (x_n + (x_r + h_r).sigmoid() * h_n).tanh() + z * h


@pytest.mark.parametrize("kept", [1, 0.3])
@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_step_follows_the_formula(instruction_set, dot_products, threads, dtype, sizes, kept):
    batch, features, hidden = SIZES[sizes]
    cell = fastgru.freeze(pruned_gru(torch.nn.GRUCell(features, hidden), kept), dtype)
    x, h = torch.randn(batch, features), torch.randn(batch, hidden)
    assert cell.state_dict()["frozen_weight_hh"].dtype is dtype
    for found in on_both(cell, x, h):
        assert_close(found, formula(cell.state_dict(), x, h), 1e-6)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (2, 1000, 803), (7, 33, 48), (301, 130, 37)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_linear_layer(instruction_set, dot_products, threads, dtype, sizes):
    rows, inputs, outputs = sizes
    stored = Stored.of(torch.randn(outputs, inputs), torch.randn(outputs), dtype)
    strips, x = cpu.pack(stored, gates=1), torch.randn(rows, inputs)
    found = cpu.linear(x, strips, outputs)
    assert_close(found, linear_formula(x, *stored), 1e-6)
    assert cpu.linear(x[-1:], strips, outputs).equal(found[-1:])
    assert cpu.linear(x.T.contiguous().T, strips, outputs).equal(found)
    for packed in (strips, one_lane_strips(stored, gates=1)):
        again = unpack(packed, outputs, inputs, gates=1)
        torch.testing.assert_close(again, stored, rtol=0, atol=0)


PRUNED = {  # a matrix, and the most of the dense one's memory that it may take
    "scattered blocks": (lambda: pruned(torch.randn(203, 517), 0.3), 0.45),
    "some strips empty": (lambda: pruned(torch.randn(300, 254), 0.01), 0.12),
    "block-diagonal": (lambda: torch.block_diag(*torch.randn(4, 48, 128)), 0.3),
    "all zero": (lambda: torch.zeros(130, 130), 0.1),
}


@pytest.mark.parametrize("pattern", PRUNED)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_blocks_of_zeros_are_left_out(instruction_set, dot_products, dtype, pattern):
    make, share = PRUNED[pattern]
    outputs, inputs = (weight := make()).shape
    stored = Stored.of(weight, torch.randn(outputs), dtype)
    strips, x = cpu.pack(stored, gates=1), torch.randn(8, inputs)
    whole = cpu.pack(stored._replace(weight=torch.ones_like(stored.weight)), gates=1)
    assert strips.nbytes <= share * whole.nbytes
    torch.testing.assert_close(unpack(strips, outputs, inputs, gates=1), stored, rtol=0, atol=0)

    found = cpu.linear(x, strips, outputs)
    assert_close(found, linear_formula(x, *stored), 1e-6)
    assert cpu.linear(x[1:2], strips, outputs).equal(found[1:2])
    x[1, -1] = float("nan")
    spread = cpu.linear(x, strips, outputs)
    assert spread[1].isnan().all() and spread[2:].equal(found[2:]) and spread[0].equal(found[0])
    with pytest.raises(RuntimeError, match="wrong shape"):
        cpu.linear(x[:, :-1], strips, outputs)
    with pytest.raises(RuntimeError, match="wrong shape"):
        cpu.linear(x, strips[:-1], outputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8], ids=str)
def test_a_skipped_block_makes_no_nan_of_an_infinity(instruction_set, dtype):
    stored = Stored.of(torch.block_diag(*torch.randn(4, 48, 128)), torch.randn(192), dtype)
    x = torch.randn(1, 512).index_fill(1, torch.tensor(0), float("inf"))
    assert cpu.linear(x, cpu.pack(stored, gates=1), 192)[:, 48:].isfinite().all()


def test_a_cell_without_inputs_can_be_frozen():
    cell, x, h = torch.nn.GRUCell(0, 4), torch.zeros(2, 0), torch.randn(2, 4)
    assert_close(fastgru.freeze(cell)(x, h), cell.double()(x.double(), h.double()))


def test_the_largest_bytes_do_not_saturate(instruction_set, dot_products):
    cell = torch.nn.GRUCell(128, 64).requires_grad_(False)
    signs = torch.tensor([1.0, -1.0, 1.0]).unsqueeze(1)
    cell.weight_ih.copy_(signs.repeat(64, 128) / 128)
    frozen, x, h = fastgru.freeze(cell, torch.int8), signs.expand(3, 128), torch.zeros(3, 64)
    assert_close(frozen(x, h), cell(x, h), 1e-6)


@pytest.mark.parametrize(("reset_after", "kept"), [(True, 1), (False, 1), (False, 0.3)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_is_the_same_to_the_bit_alone_and_frame_by_frame(
    instruction_set, dot_products, threads, dtype, reset_after, kept
):
    gru = fastgru.freeze(pruned_gru(fastgru.GRU(45, 203, 2, reset_after=reset_after), kept), dtype)
    x = torch.randn(6, 19, 45) * torch.logspace(-2, 1, 19).unsqueeze(1)
    output, h_n = gru(x)
    for rows in (slice(0, 1), slice(7, 9), slice(14, 19)):
        state, frames = None, []
        for piece in x[:, rows].split([1, 1, 4]):
            frame, state = gru(piece, state)
            frames.append(frame)
        assert torch.cat(frames).equal(output[:, rows])
        assert state.equal(h_n[:, rows])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nan_stays_in_its_row_and_infinity_is_finite(instruction_set, dot_products, dtype):
    gru = fastgru.freeze(torch.nn.GRU(50, 70), dtype)
    x = torch.randn(4, 5, 50)
    clean = gru(x)[0]
    x[2, 1, 49], x[1, 2, 0], x[1, 3, 7], x[:, 4] = float("nan"), float("inf"), -1e30, 0
    for output, _ in on_both(gru, x):
        assert output[2:, 1].isnan().all()
        assert output[:2, 1].isfinite().all() and output[:, 2:].isfinite().all()
        assert_close(output[:, 0], clean[:, 0], 1e-3)


@settings(
    max_examples=int(os.environ.get("FASTGRU_DRAWS", 200)) // 10,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.data())
def test_drawn_cases(instruction_set, dot_products, monkeypatch, data):
    monkeypatch.setattr(precision, "_FEWEST_WEIGHTS", 0)
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 999)))
    steps, batch, features, hidden = (draw(st.integers(1, most)) for most in (6, 21, 99, 150))
    dtype, both_ways = draw(st.sampled_from(DTYPES)), draw(st.booleans())
    module = fastgru.GRU(
        *(features, hidden, draw(st.integers(1, 3)), draw(st.booleans())),
        bidirectional=both_ways,
        reset_after=draw(st.booleans()),
        activation=draw(st.sampled_from(["tanh", "relu"])),
        zoneout=draw(st.sampled_from([0, 0.3])),
    )
    module = pruned_gru(module, draw(st.sampled_from([1, 0.3])))
    keywords = {
        "hx": torch.randn(module.num_layers * (1 + both_ways), batch, hidden),
        "lengths": torch.randint(steps + 1, (batch,)),
        "hold": torch.rand(steps, batch),
    }
    if not both_ways:
        keywords |= {
            "reset": torch.rand(steps, batch) < 0.3,
            "decay": torch.rand(steps, batch, hidden),
        }
    keywords = {name: value for name, value in keywords.items() if draw(st.booleans())}
    x = torch.randn(steps, batch, features)
    # A last bit of the state can tip a value to the next byte, which moves one row a little.
    tolerance = 1e-3 if dtype is torch.int8 else 1e-5
    assert_close(*on_both(fastgru.freeze(module, dtype), x, **keywords), tolerance)


BFLOAT16 = {
    "odd sizes": Case(5, 9, 45, 71, layers=2),
    "units apart": Case(9, 2, 31, 301, bidirectional=True),
    "one step": Case(1, 1, 261, 250),
    "several blocks": Case(19, 29, 401, 175, lengths=[19] * 28 + [3]),
    "strided": Case(4, 9, 45, 70, strides="strided"),
    "reset before": Case(4, 9, 45, 71, reset_after=False),
}


@pytest.mark.parametrize("regime", BFLOAT16)
def test_bfloat16_is_as_accurate_as_stock(dot_products, threads, regime):
    check_gru(Case(**vars(BFLOAT16[regime]) | {"dtype": torch.bfloat16}), "cpu")


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="needs the dots")
def test_bfloat16_dots_round_their_operands_and_nothing_else(threads):
    cell = fastgru.GRUCell(133, 251)
    x, h = (torch.randn(37, size, requires_grad=True) for size in (133, 251))
    with torch.autocast("cpu"), fastgru.backend("cpu"):
        new = cell(x, h)
    found = torch.autograd.grad(new, [x, h, *cell.parameters()], torch.ones_like(new))

    def rounded(tensor):
        return tensor.detach().bfloat16().double()

    w_ih, w_hh, b_ih, b_hh = cell.parameters()
    of_x, of_h = (
        F.linear(rounded(rows), rounded(weight), bias.detach().double()).requires_grad_()
        for rows, weight, bias in ((x, w_ih, b_ih), (h, w_hh, b_hh))
    )
    (x_r, x_z, x_n), (h_r, h_z, h_n) = of_x.chunk(3, 1), of_h.chunk(3, 1)
    z = (x_z + h_z).sigmoid()
    expected = (1 - z) * (x_n + (x_r + h_r).sigmoid() * h_n).tanh() + z * h
    assert_close(new, expected, 1e-6)
    to_x, to_h = map(rounded, torch.autograd.grad(expected.sum(), [of_x, of_h]))
    wanted = [
        to_x @ rounded(w_ih),
        to_h @ rounded(w_hh) + z,
        to_x.T @ rounded(x),
        to_h.T @ rounded(h),
    ]
    # A few gate gradients lie so near a tie that float32 and float64 round them apart.
    assert_close(found, [*wanted, to_x.sum(0), to_h.sum(0)], 1e-4)
