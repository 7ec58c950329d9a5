"""The kernels' NEON build, cross-compiled and run under QEMU."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import fastgru
from tests.backends.cpu.test_frozen_kernels import DTYPES, formula, pruned_gru
from tests.oracle import assert_close, stock_loss

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
HERE = Path(__file__).parent
pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER}, {EMULATOR}"
)


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder, csrc = tmp_path_factory.mktemp("neon"), HERE.parents[2] / "csrc"
    compiler = [COMPILER, "-std=c++20", "-static", "-DFASTGRU_ISA=baseline", f"-I{csrc}"]
    subprocess.run([*compiler, "-O2", "-c", *csrc.glob("core/*.cpp")], check=True, cwd=folder)
    for name in ("neon_driver", "core_test"):
        sources = [HERE / f"{name}.cpp", *folder.glob("*.o")]
        subprocess.run([*compiler, *sources, "-o", name], check=True, cwd=folder)
    sources = [HERE.parents[1] / "c/c_test.cpp", *csrc.glob("c/*.cpp"), *folder.glob("*.o")]
    subprocess.run(
        [*compiler, f"-I{csrc}/include", *sources, "-o", "c_test"], check=True, cwd=folder
    )
    return folder


def drive(programs, numbers, tensors, processor="max"):
    """The driver's floats, and what it says of the processor."""
    given = b"".join(tensor.detach().view(torch.uint8).numpy().tobytes() for tensor in tensors)
    command = [EMULATOR, "-cpu", processor, programs / "neon_driver", *map(str, numbers)]
    done = subprocess.run(command, input=given, check=True, capture_output=True)
    return torch.frombuffer(bytearray(done.stdout), dtype=torch.float32), done.stderr.decode()


def test_the_core_passes_its_own_test(programs):
    done = subprocess.run([EMULATOR, programs / "core_test"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "neon passed\n", "")


def test_the_c_interface_passes_its_own_test(programs):
    done = subprocess.run([EMULATOR, programs / "c_test", "8"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "passed\n", "")


@pytest.mark.parametrize(
    "sizes", [(1, 1, 70, 33), (9, 13, 5, 3), (5, 23, 31, 50), (3, 2, 9, 250), (9, 2, 3, 21)]
)
@pytest.mark.parametrize("threads", [1, 4])
def test_scan_and_loss(programs, sizes, threads):
    steps, batch, features, hidden = sizes
    stock, x = nn.GRU(features, hidden, bidirectional=True), torch.randn(steps, batch, features)
    found, _ = drive(programs, (*sizes, threads), (x, *stock.parameters()))

    x = x.double().requires_grad_()
    output, h_n = stock.double()(x)
    target = torch.zeros(steps, batch).long()
    loss = stock_loss(output, target, label_smoothing=0.1, reduction="sum")
    of_output, *grads = torch.autograd.grad(loss, [output, x, *stock.parameters()])
    expected = [output, h_n, of_output, loss, *grads]
    assert_close(found.split([t.numel() for t in expected]), [t.flatten() for t in expected])


@pytest.mark.parametrize(
    ("sizes", "kept"), [((1, 61, 70), 1), ((2, 45, 250), 1), ((11, 64, 67), 1), ((4, 61, 90), 0.3)]
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("processor", "dots"), [("max", 1), ("cortex-a53", 0)])
def test_frozen_step(programs, sizes, kept, dtype, processor, dots):
    batch, features, hidden = sizes
    state = fastgru.freeze(pruned_gru(nn.GRUCell(features, hidden), kept), dtype).state_dict()
    x, h = torch.randn(batch, features), torch.randn(batch, hidden)
    keys = [
        f"frozen_{part}_{name}" for name in ("ih", "hh") for part in ("weight", "bias", "scale")
    ]
    formats = [DTYPES.index(state[key].dtype) for key in keys[::3]]
    tensors = [x, h, *(state[key] for key in keys if key in state)]
    found, said = drive(programs, (1, *sizes, 2, *formats), tensors, processor)
    assert said == f"neon, int8 dots: {dots}"
    assert_close(found.view_as(h), formula(state, x, h), 1e-6)
