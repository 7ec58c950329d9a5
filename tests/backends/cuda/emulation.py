"""Run the CUDA backend's unchanged kernels on the CPU, over the host version of the primitives."""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from fastgru.backends.cuda import arguments, compiler, driver
from fastgru.backends.cuda.variants import RING_SLOTS, geometry
from fastgru.backends.gpu.card import Card
from fastgru.backends.interface import Call
from fastgru.dispatch import gpu

HOST = Path(__file__).parent / "host"
CARDS = {
    70: Card(70, 80, 96 << 10),  # V100
    75: Card(75, 40, 64 << 10),  # T4
    80: Card(80, 108, 163 << 10),  # A100
    86: Card(86, 82, 99 << 10),  # RTX 3090
    89: Card(89, 128, 99 << 10),  # RTX 4090
    90: Card(90, 132, 227 << 10),  # H100
    100: Card(100, 148, 227 << 10),  # B200
    120: Card(120, 170, 99 << 10),  # RTX 5090
}
SANITIZERS = {
    None: [],
    "races": ["-fsanitize=thread"],
    "memory": ["-fsanitize=address,alignment,bounds", "--param=asan-stack=0"],
}
# Only the emulator calls the C library, and its own bookkeeping is not under test.
OPTIONS = {
    "TSAN_OPTIONS": "halt_on_error=1 ignore_interceptors_accesses=1 atexit_sleep_ms=0",
    "ASAN_OPTIONS": "detect_leaks=0",
    "UBSAN_OPTIONS": "halt_on_error=1",
}


class EmulationError(Exception):
    """The emulator or a sanitizer objects to a kernel."""


@contextlib.contextmanager
def emulate(sanitizer=None, mutation=None, arch=90, seed=0, card=None):
    """Let the `cuda` backend serve CPU tensors. `mutation` is (file, old text, new text)."""

    def load(variant, device):
        return EmulatedKernel(variant, sanitizer, mutation, seed)

    with mock.patch.multiple(driver, load=load, card=lambda device: card or CARDS[arch]):
        forget_choices()
        try:
            yield
        finally:
            forget_choices()


def forget_choices():
    gpu.reload_tables()


class EmulatedKernel:
    context = None

    def __init__(self, variant, sanitizer=None, mutation=None, seed=0):
        self.variant, self.sanitizer, self.mutation, self.seed = variant, sanitizer, mutation, seed

    def launch(self, grid, values):
        self.run(grid, values)

    def enqueue(self, grid, words, stream):
        self.launch(grid, words)

    def run(self, grid, values):
        """The kernel gets a copy of each tensor, just as long as the launch's sizes say."""
        variant = self.variant
        struct = getattr(arguments, variant.source.split("_")[-1].upper(), arguments.PROBE)
        fields = dict(zip(struct.fields, values, strict=True))
        extents = _extents(variant, grid, fields)
        tensors = {n: v for n, v in fields.items() if v and struct.fields[n].endswith("*")}
        words = [f"{extents[n]}@{v % 16}" if n in tensors else v for n, v in fields.items()]
        shape = [*grid, variant.threads, variant.blocks, int(variant.cooperative)]
        shape += [variant.dynamic_shared_bytes, self.seed]
        done = subprocess.run(
            [_build(variant, self.sanitizer, self.mutation), *map(str, [*shape, *words])],
            input=b"".join(ctypes.string_at(at, extents[name]) for name, at in tensors.items()),
            capture_output=True,
            env={**os.environ, **OPTIONS, "LD_PRELOAD": ""},
        )
        if done.returncode:
            raise EmulationError(done.stderr.decode()[:4000] or f"exit status {done.returncode}")
        start = 0
        for name, address in tensors.items():
            if not struct.fields[name].startswith("const"):
                ctypes.memmove(address, done.stdout[start:], extents[name])
            start += extents[name]


def _extents(variant, grid, fields):
    """The bytes of each tensor."""
    if variant.source == "probes":
        threads = grid[0] * variant.threads
        return {"given": 48 * threads, "found": 16 * threads, "exchange": 16 * RING_SLOTS * threads}
    steps, batch, directions = fields["steps"], fields["batch"], fields["directions"]
    positions, hidden, form = steps * batch, variant.hidden, variant.form
    if fields["offsets"]:
        positions = sum((ctypes.c_int64 * batch).from_address(fields["lengths"]))
    state, output = directions * batch * hidden, positions * directions * hidden
    features = fields.get("input_size", 0)
    elements = {
        **dict.fromkeys(["h0", "h_n", "grad_h0", "grad_h_n", "recurrent_mask"], state),
        **dict.fromkeys(["output", "grad_output", "grad_decay", "grad_hold"], output),
        "gates": fields.get("slots", 0) * output,
        "saved": (5 + (form.decay or form.recurrent_mask)) * output,
        "gate_grads": 4 * output,
        "x": positions * features,
    }
    for name, columns in {"w_hh": hidden, "b_hh": 1, "w_ih": features, "b_ih": 1}.items():
        elements[name] = elements[f"{name}_reverse"] = 3 * hidden * columns
    axes = {"position": positions, "direction": directions, "unit": hidden}
    for name in ("decay", "hold"):
        elements[name] = 1 + sum((n - 1) * fields[f"{name}_{axis}"] for axis, n in axes.items())
    extents = {name: count * variant.dtype.itemsize for name, count in elements.items()}
    if variant.cooperative:
        call = Call(None, variant.dtype, steps, batch, 1, hidden, directions, tf32=True, form=form)
        card = driver.card(None)
        extents["exchange"] = geometry(*variant.source.split("_"), call, card).exchange_bytes
        assert grid[0] * grid[1] <= card.processors
    return extents | {"offsets": 8 * steps, "lengths": 8 * batch, "reset": positions}


@functools.cache
def _workspace():
    return tempfile.TemporaryDirectory(prefix="fastgru-emulation-")


def new_directory():
    return Path(tempfile.mkdtemp(dir=_workspace().name))


def compile_host(directory, *arguments):
    command = ["g++", "-std=c++20", "-fno-strict-aliasing", f"-I{HOST}", *map(str, arguments)]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@functools.cache
def _machine():
    directory = new_directory()
    files = [HOST / f"{name}.cpp" for name in ("machine", "memory", "instructions", "main")]
    compile_host(directory, "-O2", "-c", *files)
    return sorted(directory.glob("*.o"))


@functools.cache
def _build(variant, sanitizer, mutation):
    files = {**compiler.sources(), "primitives.cuh": (HOST / "primitives.cuh").read_text()}
    if mutation:
        name, old, new = mutation
        assert files[name].count(old) == 1, f"{name} must hold {old!r} once"
        files[name] = files[name].replace(old, new)
    directory = new_directory()
    for name, text in files.items():
        (directory / name).write_text(text)
    flags = ["-O1", "-g1", *SANITIZERS[sanitizer], *variant.macros]
    compile_host(directory, *flags, *_machine(), "-xc++", f"{variant.source}.cu", "-o", "kernel")
    return directory / "kernel"
