"""The C library, built once as a user would: away from the checkout, with no Python on the path."""

import ctypes
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fastgru
from fastgru.backends.cpu.strips import Stored
from fastgru.freezing import DTYPES
from tests.c.interface import Library, LinearSpec, Matrix, address

ROOT = Path(__file__).parents[2]
TOOLS = ("cmake", "make", "cc", "c++", "as", "ld", "ar", "ranlib", "nm", "uname", "sh")
STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic")
ODD_NAME = 'a "b" */ \\ ??/\n#error é1 %s'
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not all(map(shutil.which, TOOLS)), reason=f"needs Linux and {TOOLS}"
)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The example, built through `add_subdirectory`, and the library installed from that build."""
    folder = tmp_path_factory.mktemp("c")
    (folder / "bin").mkdir()
    for tool in TOOLS:
        (folder / "bin" / tool).symlink_to(shutil.which(tool))

    def run(*command):
        options = {"cwd": folder, "env": {"PATH": str(folder / "bin")}, "text": True}
        done = subprocess.run(command, capture_output=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    for part in ("csrc", "examples/c"):
        shutil.copytree(ROOT / part, folder / "source" / part)
    shutil.copy(ROOT / "CMakeLists.txt", folder / "source")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder / "source/examples/c")
        torch.manual_seed(0)
        trained = runpy.run_path("train.py")
    # Audio projects often set -ffast-math, which must not reach the kernels.
    settings = ["-DFASTGRU_INSTALL=ON", "-DCMAKE_INSTALL_LIBDIR=lib"]
    settings += ["-DCMAKE_CXX_FLAGS=-ffast-math", "-DCMAKE_SHARED_LINKER_FLAGS=-fno-fast-math"]
    run("cmake", "-S", "source/examples/c", "-B", "build", *settings)
    run("cmake", "--build", "build", "--parallel", "2")
    run("cmake", "--install", "build", "--prefix", "prefix")
    library = Library(folder / "prefix/lib/libfastgru.so")
    return SimpleNamespace(folder=folder, run=run, trained=trained, library=library)


def assert_same_bits(found, expected):
    assert torch.equal(found.view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("route", ["add_subdirectory", "fastgru::fastgru", "fastgru::shared"])
def test_the_example_filters_a_stream_to_the_bits_of_freeze(site, route):
    program = site.folder / "build/filter"
    if route != "add_subdirectory":  # here it is too far from the sources to fall back on them
        project = shutil.copytree(site.folder / "source/examples/c", site.folder / route[9:])
        lists = project / "CMakeLists.txt"
        lists.write_text(lists.read_text().replace("fastgru::fastgru", route))
        site.run("cmake", "-S", project, "-B", project, f"-DCMAKE_PREFIX_PATH={site.folder}/prefix")
        site.run("cmake", "--build", project)
        program = project / "filter"
    samples = torch.rand(1000, 1, 1) - 0.5
    samples.numpy().tofile(site.folder / "in.raw")
    site.run(program, "in.raw", "out.raw")
    found = torch.from_numpy(np.fromfile(site.folder / "out.raw", np.float32)).view_as(samples)
    assert_same_bits(found, site.trained["frozen"](samples))
    assert (found[1:] - torch.tanh(4 * samples[1:] + 2 * samples[:-1])).square().mean() < 0.05


def test_drawn_and_bad_arguments_and_that_running_allocates_nothing(site):
    sources = [ROOT / "tests/c/c_test.cpp", "prefix/lib/libfastgru.a"]
    site.run("c++", "-std=c++20", "-pthread", "-Iprefix/include", *sources, "-o", "c_test")
    assert site.run("./c_test", "200") == "passed\n"


def test_the_shared_library_exports_only_the_headers_names(site):
    names = site.run("nm", "-D", "--defined-only", "prefix/lib/libfastgru.so").split()[2::3]
    header = (ROOT / "csrc/include/fastgru.h").read_text()
    assert names and all(f" {name}(" in header for name in names)


def fading():
    gru = nn.GRU(1, 12, bias=False)  # in silence each step about halves its state
    gru.weight_hh_l0.data /= 10
    return gru


@pytest.fixture(scope="module")
def exported(site):
    """A frozen model of every kind of module, and the address of its export."""
    torch.manual_seed(0)
    options = {"reset_after": False, "activation": "relu", "zoneout": 0.1}
    modules = {
        "tiny": nn.GRU(2, 13, 2),
        "bidirectional": nn.GRU(5, 9, 3, bidirectional=True, bias=False),
        "options": fastgru.GRU(3, 20, 2, **options),
        "fading": fading(),
        ODD_NAME: nn.Linear(3, 4),
    }
    modules[ODD_NAME].bias.data[:3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    model = fastgru.freeze(nn.ModuleDict(modules), linear=True)
    model["again"] = model["tiny"]
    for index, dtype in enumerate(DTYPES):
        layers = nn.ModuleList([nn.GRU(45, 67), nn.GRUCell(3, 70), nn.Linear(99, 85)])
        layers[0].weight_hh_l0.data[:, 16:] = 0  # is packed without its blocks of zeros
        model[f"dtype{index}"] = layers = fastgru.freeze(layers, dtype, linear=True)
        assert all(layer.strips[-1].dtype is dtype for layer in layers)
    fastgru.export_c(model, site.folder / "1 model.h")
    source = '#include "1 model.h"\nconst fastgru_model* model = &_1_model_weights;\n'
    (site.folder / "model.c").write_text(source)
    flags = [*STRICT, "-Iprefix/include", "model.c"]
    site.run("c++", "-std=c++11", "-fsyntax-only", *flags)
    site.run("cc", "-std=c99", "-shared", "-fPIC", *flags, "-o", "model.so")
    return model, ctypes.c_void_p.in_dll(ctypes.CDLL(str(site.folder / "model.so")), "model")


def assert_gru_gives_the_bits_of_freeze(site, exported, name, x, **per_step):
    module, spec = exported[0].get_submodule(name), site.library.find(exported[1], name).gru
    options = module.frozen_options
    state = torch.randn(
        options.layers * (1 + options.bidirectional), x.shape[1], module.hidden_size
    )
    expected = [module(x[0], state[0])[None]] * 2 if options.cell else module(x, state, **per_step)
    found = site.library.gru(spec, x, state, expected[0].shape[-1], **per_step)
    assert_same_bits(
        torch.cat([t.flatten() for t in found]), torch.cat([t.flatten() for t in expected])
    )
    return found[0]


@pytest.mark.parametrize("shape", [(1, 1), (5, 1), (300, 1), (7, 3), (4, 70)], ids=str)
def test_every_exported_module_gives_the_bits_of_freeze(site, exported, shape):
    for name, module in exported[0].named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear):
            x = torch.randn(shape[0] * shape[1], module.in_features)
            spec = site.library.find(exported[1], name).linear
            assert_same_bits(site.library.linear(spec, x, module.out_features), module(x))
        elif isinstance(module, nn.GRU | nn.GRUCell):
            x = torch.randn(*shape, module.input_size)[: None if isinstance(module, nn.GRU) else 1]
            assert_gru_gives_the_bits_of_freeze(site, exported, name, x)


@pytest.mark.parametrize("per_unit", [False, True])
def test_reset_decay_and_hold_give_the_bits_of_freeze(site, exported, per_unit):
    for name, keywords in {
        "tiny": ("reset", "decay", "hold"),
        "bidirectional": ("hold",),
        "options": ("reset", "decay"),
    }.items():
        module = exported[0][name]
        shape = (6, 3, module.hidden_size)[: 2 + per_unit]
        x, reset = torch.randn(6, 3, module.input_size), torch.rand(6, 3) < 0.3
        per_step = {key: reset if key == "reset" else torch.rand(shape) for key in keywords}
        assert_gru_gives_the_bits_of_freeze(site, exported, name, x, **per_step)


def test_a_fading_state_skips_the_denormals_and_the_callers_mode_stays(site, exported):
    silence, smallest = torch.zeros(200, 1, 1), torch.finfo().tiny
    output = assert_gru_gives_the_bits_of_freeze(site, exported, "fading", silence)
    assert output[output != 0].abs().min() >= smallest
    assert output[-1].abs().max() < 8 * smallest
    spec, state = site.library.find(exported[1], "fading").gru, torch.full((1, 1, 12), smallest)
    assert not site.library.gru(spec, silence[:1], state, 12)[0].any()  # a call of one step
    assert torch.tensor(smallest) / 2 > 0


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_weights_are_rounded_as_in_python(site, dtype):
    scales = 2.0 ** torch.arange(-30, 12).unsqueeze(1)  # down past the denormals of float16
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, -1 - 3 * 2**-11, 0])
    weight = torch.cat([torch.randn(len(scales), 59), ties.expand(len(scales), -1)], 1) * scales
    weight[0], weight[1, :4] = 0, torch.tensor([127, 0.5, 1.5, -2.5])
    stored, code, x = Stored.of(weight, None, dtype), DTYPES.index(dtype), torch.eye(64)

    def columns(matrix):
        spec = LinearSpec(64, len(weight), matrix)
        return site.library.linear(ctypes.addressof(spec), x, len(weight))

    expected = columns(Matrix(*map(address, stored), code))
    assert_same_bits(columns(Matrix(address(weight), round_to=code)), expected)
    torch.testing.assert_close(expected.T, stored.dequantized(), atol=0, rtol=1e-6)
