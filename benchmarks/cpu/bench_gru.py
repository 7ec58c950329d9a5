"""`fastgru.GRU` and `GRUCell` beside their peers, on the CPU in float32."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fastgru
from benchmarks.cpu import contenders
from benchmarks.shapes import SHAPES, Shape, mix

PEERS = {"ONNX Runtime": contenders.onnx_runtime, "OpenVINO": contenders.open_vino}

BFLOAT16 = {
    shape.name: shape
    for shape in (*SHAPES, Shape("large", 20, 128, 512, 768), Shape("step", 1, 4, 1024, 1024))
    if shape.name in ("stream", "series", "suppress", "wide", "large", "step")
}


def pytest_generate_tests(metafunc):
    if "shape" in metafunc.fixturenames:
        shapes = SHAPES + mix(metafunc.config.getoption("--mix-seed"))
        metafunc.parametrize("shape", shapes, ids=lambda shape: shape.name, scope="module")


def describe(shape, work):
    """The row's notes: its sizes, and the floating-point operations of its forward products."""
    directions = 1 + shape.bidirectional
    depth = shape.input + shape.hidden + (shape.layers - 1) * (directions + 1) * shape.hidden
    positions = work.x.numel() // shape.input
    return {"shape": shape._asdict(), "flops": 6 * positions * directions * shape.hidden * depth}


@pytest.mark.parametrize("contender", ["fastgru", "stock", *PEERS])
def test_inference(measure, shape, contender):
    work = contenders.workload(shape, ours=contender == "fastgru")
    with torch.no_grad():
        call = PEERS.get(contender, contenders.inference)(work)
        assert contenders.state_error(shape, work, call(), exported=contender in PEERS) < 1e-3
        measure(call, "inference", shape.name, contender, **describe(shape, work))


@pytest.mark.parametrize("contender", ["fastgru", "stock"])
def test_training(measure, shape, contender):
    work = contenders.workload(shape, ours=contender == "fastgru")
    measure(contenders.training(work), "training", shape.name, contender)


@pytest.mark.parametrize("contender", ["fastgru", "stock"])
@pytest.mark.parametrize("hidden", [64, 256])
def test_cell(measure, hidden, contender):
    cell = (fastgru if contender == "fastgru" else nn).GRUCell(hidden, hidden)
    with torch.no_grad():
        call = partial(cell, *torch.randn(2, 1, hidden))
        measure(call, "other", f"GRUCell, batch 1, hidden {hidden}", contender)


@pytest.mark.parametrize("contender", ["fastgru", "stock"])
@pytest.mark.parametrize("mode", ["inference", "training"])
@pytest.mark.parametrize("shape_name", BFLOAT16)
def test_bfloat16(measure, shape_name, mode, contender):
    shape = BFLOAT16[shape_name]
    work = contenders.workload(shape, contender == "fastgru", torch.bfloat16)
    with torch.set_grad_enabled(mode == "training"):
        call = getattr(contenders, mode)(work)
        measure(call, "bfloat16", shape.name, f"{contender} {mode}", shape=shape._asdict())


@pytest.mark.parametrize("form", ["packed", "padded"])
def test_packing(measure, form):
    module, x = fastgru.GRU(128, 128), torch.randn(420, 16, 128)
    given = pack_padded_sequence(x, torch.arange(420, 380, -2.5).long()) if form == "packed" else x
    call = lambda: module(given)[1].sum().backward()  # noqa: E731
    measure(call, "packing", "16 rows of about 400 steps, training", form)


@pytest.mark.parametrize("size", ["base", "10x steps", "10x batch"])
@pytest.mark.parametrize("mode", ["inference", "training"])
def test_scaling(measure, mode, size):
    steps, batch = 100 * (10 if "steps" in size else 1), 16 * (10 if "batch" in size else 1)
    work = contenders.workload(Shape(size, steps, batch, 128, 128), ours=True)
    measure(work.infer if mode == "inference" else work.train, "scaling", mode, size)


def test_matrix_rate(measure):
    a, b = torch.randn(2, 2048, 2048)
    measure(partial(torch.mm, a, b), "machine", "torch.mm", "stock", flops=2 * 2048**3)
