"""The kernels' NEON build, cross-compiled and run under QEMU."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import fastgru
from fastgru.backends import cpu
from tests.backends.cpu.test_frozen_kernels import DTYPES, formula
from tests.oracle import assert_close, stock_loss

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER}, {EMULATOR}"
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    program, kernels = tmp_path_factory.mktemp("neon") / "driver", HERE.parents[2] / "csrc" / "cpu"
    sources = [HERE / "neon_driver.cpp", HERE / "thread_pool.cpp"]
    sources += [kernels / name for name in ("kernels.cpp", "memory.cpp", "threads.cpp")]
    options = ["-std=c++20", "-O2", "-static", "-DFASTGRU_ISA=baseline"]
    subprocess.run([COMPILER, *options, *sources, "-o", program], check=True, capture_output=True)
    return program


@pytest.mark.parametrize("sizes", [(1, 1, 70, 33), (9, 13, 5, 3), (5, 23, 31, 50), (3, 2, 9, 250)])
@pytest.mark.parametrize("threads", [1, 4])
def test_scan_and_loss(driver, sizes, threads):
    steps, batch, features, hidden = sizes
    stock, x = nn.GRU(features, hidden, bidirectional=True), torch.randn(steps, batch, features)
    given = b"".join(tensor.detach().numpy().tobytes() for tensor in (x, *stock.parameters()))
    command = [EMULATOR, driver, *map(str, sizes), str(threads)]
    raw = subprocess.run(command, input=given, check=True, capture_output=True).stdout

    x = x.double().requires_grad_()
    output, h_n = stock.double()(x)
    target = torch.zeros(steps, batch).long()
    loss = stock_loss(output, target, label_smoothing=0.1, reduction="sum")
    expected = [output, h_n, *torch.autograd.grad(loss, [output, x, *stock.parameters()])]
    found = torch.frombuffer(bytearray(raw), dtype=torch.float32)
    assert_close(found.split([t.numel() for t in expected]), [t.flatten() for t in expected])


@pytest.mark.parametrize("sizes", [(1, 61, 70), (2, 45, 250), (11, 64, 67)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("processor", "dots"), [("max", 1), ("cortex-a53", 0)])
def test_frozen_step(driver, monkeypatch, sizes, dtype, processor, dots):
    batch, features, hidden = sizes
    cell = fastgru.freeze(nn.GRUCell(features, hidden), dtype)
    monkeypatch.setattr(cpu, "lanes", lambda: 4)
    cell.load_state_dict(cell.state_dict())  # packs it for NEON
    x, h = torch.randn(batch, features), torch.randn(batch, hidden)
    given = b"".join(t.view(torch.uint8).numpy().tobytes() for t in (x, h, *cell.strips))
    command = [
        EMULATOR,
        "-cpu",
        processor,
        driver,
        *map(str, (1, *sizes, 2, DTYPES.index(dtype), dots)),
    ]
    raw = subprocess.run(command, input=given, check=True, capture_output=True).stdout
    found = torch.frombuffer(bytearray(raw), dtype=torch.float32).view_as(h)
    assert_close(found, formula(cell.state_dict(), x, h), 1e-6)
