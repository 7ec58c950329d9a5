"""How many launches a call makes, and how many binaries they need, on an H100's geometry."""

import gc
import math
import weakref
from unittest import mock

import pytest
import torch

from fastgru.backends.gpu import card
from fastgru.backends.sizes import evaluator
from fastgru.backends.triton import launch, loss, recurrence
from tests.backends.triton.compiling import CARDS, run_layer, run_loss

STEPS = 10


@pytest.fixture
def launches(monkeypatch):
    """A (kernel, grid) for each launch on meta tensors. Nothing runs."""
    made = []

    def record(kernel, program, grid, arguments, turns=None):
        made.extend([(kernel, grid)] * evaluator((turns or 1,))(STEPS, 0)[0])

    monkeypatch.setattr(launch.Kernel, "add", record)
    monkeypatch.setattr(card, "identify", lambda _: CARDS[90])
    monkeypatch.setattr(recurrence, "programs_can_meet", lambda _: True)
    return made


@pytest.mark.parametrize(("kernel", "inference", "training"), [("grid", 2, 5), ("stepped", 11, 24)])
def test_launches_for_both_directions_of_ten_steps(launches, kernel, inference, training):
    run_layer(kernel, "float16", 64, 32, 2, training=False, steps=STEPS)
    assert len(launches) == inference
    run_layer(kernel, "float16", 64, 32, 2, steps=STEPS)
    assert len(launches) == inference + training


def test_a_mean_loss_is_two_launches_forward_and_one_backward(launches):
    run_loss("float32", 32_000, 0.0)
    assert len(launches) == 3


@pytest.mark.parametrize(("kernel", "tile_sizes"), [("grid", 7), ("stepped", 7)])
def test_steps_and_batch_need_only_a_fixed_set_of_binaries(launches, kernel, tile_sizes):
    for steps in (1, 2, 16, 37):
        for batch in (1, 2, 16, 17, 100, 257, 600, 1200, 5000):
            run_layer(kernel, "bfloat16", batch, 128, steps=steps)
    products_binaries = 3 * 2 + 1
    assert len({kernel for kernel, _ in launches}) <= 2 * tile_sizes + products_binaries


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize(("precision", "hidden"), [("tf32", 1024), ("bfloat16", 2048)])
def test_a_cooperative_grid_is_resident(launches, monkeypatch, arch, precision, hidden):
    monkeypatch.setattr(card, "identify", lambda _: CARDS[arch])
    for batch in (1, 16, 64, 1000):
        run_layer("grid", precision, batch, hidden, 2)
    grids = [grid for kernel, grid in launches if kernel.options.get("launch_cooperative_grid")]
    assert len(grids) == 6  # the largest batch is refused
    assert max(map(math.prod, grids)) <= CARDS[arch].processors


def test_a_binary_outlives_its_kernel(monkeypatch):
    made = []

    def compile_binary(*_):
        binary = mock.MagicMock()
        made.append(weakref.ref(binary))
        return binary

    monkeypatch.setattr(launch, "triton", mock.Mock())
    monkeypatch.setattr(launch, "_loaded", [])
    monkeypatch.setattr(launch.Kernel, "compile", compile_binary)
    loss._kernel.__wrapped__("row_losses", torch.float32, 16, 1, True, False, False)._load(16)
    gc.collect()
    assert made[0]() is not None
