"""Compile the kernels for real cards, with no GPU. Run it without TRITON_INTERPRET.

    python -m tests.backends.triton.compiling 90           # the sample that the tests compile
    python -m tests.backends.triton.compiling 90 --all     # every tile of every precision

The backend runs on meta tensors, and each launch it makes is compiled in place of being run.
Prints one line of JSON a binary, and fails if one breaks the card's limits.
"""

import argparse
import json
import re
import subprocess
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastgru.backends import registry
from fastgru.backends import triton as backend
from fastgru.backends.gpu import card as cards
from fastgru.backends.interface import NO_MULTIPLIERS, PLAIN, Call, Form, Layout, Needs
from fastgru.backends.loss_interface import Targets
from fastgru.backends.triton import launch, loss

CARDS = {
    80: cards.Card(80, 108, 163 * 1024),
    89: cards.Card(89, 128, 99 * 1024),
    90: cards.Card(90, 132, 227 * 1024),
    100: cards.Card(100, 148, 227 * 1024),
}
PRECISIONS = {
    "bfloat16": (torch.bfloat16, False),
    "float16": (torch.float16, False),
    "tf32": (torch.float32, True),
    "float32": (torch.float32, False),
}
TENSOR_MEMORY_COLUMNS = 512  # on sm_100; Triton checks them only at launch
EVERY_OPTION = Form(reset_after=False, relu=True, decay=True, hold=True, recurrent_mask=True)
META = torch.device("meta")
PTX_PATTERNS = {
    "tensor_cores": r"mma\.sync|wgmma\.mma|tcgen05\.mma",
    "tf32": r"mma\S*tf32",
    "release": r"(atom|red)\S*\.release\S*\.add",
    "acquire": r"(ld|atom)\S*\.acquire",
    "atomics": r"\b(atom|red)\.",
    "trap": r"\btrap;",
    "assert": r"__assertfail",
    "read_only_cache": r"ld\.global\.nc",
    "wide_loads": r"ld\.global\S*\.v4|cp\.async\.cg",
}
ORDERED = (
    r"(?P<acquire>atomic_rmw add, acquire, gpu)|(?P<release>atomic_rmw add, release, gpu)"
    r"|(?P<barrier>(gpu|ttg)\.barrier)|(?P<exchanged>(cacheModifier|cache_modifier|cache) = cg)"
)


def run_layer(
    kernel,
    precision,
    batch,
    hidden,
    directions=1,
    *,
    training=True,
    steps=256,
    form=PLAIN,
    groups=0,
):
    dtype, tf32 = PRECISIONS[precision]
    sizes, ragged = (steps, batch, hidden, hidden, directions), directions == 2
    call = Call(META, dtype, *sizes, ragged, training, tf32, form=form)
    if backend.problem(call, kernel):
        return
    x = torch.empty(steps, batch, hidden, dtype=dtype, device=META)
    weights = [*[x.new_empty(3 * hidden, hidden)] * 2, *[x.new_empty(3 * hidden)] * 2] * directions
    lengths = x.new_empty(batch, dtype=torch.int64) if ragged else None
    common = (weights, Layout(lengths=lengths), NO_MULTIPLIERS)
    with mock.patch.object(registry, "triton_problem", lambda _: None):
        stack = registry.prepare(call, kernel)
    saved = stack.new_saved(x) if training else None
    stack.forward(x, None, *common, saved)
    if training:
        stack.backward(x, *common, saved, None, None, Needs(True, True, True, groups=groups))


def run_loss(precision, classes, smoothing, weighted=False):
    logits = torch.empty(64, classes, dtype=PRECISIONS[precision][0], device=META)
    target = logits.new_empty(64, dtype=torch.int64)
    class_weight = torch.empty(classes, device=META) if weighted else None
    targets = Targets(target, None, class_weight, -100, smoothing, "mean")
    with mock.patch.multiple(  # programs that record launches must not be kept
        loss,
        INTERPRETED=False,
        _forward_program=loss._forward_program.__wrapped__,
        _backward_program=loss._backward_program.__wrapped__,
    ):
        value, stats = loss.loss_forward(logits, targets)
        hidden = logits.new_empty(64, 256) if smoothing else None
        loss.backward_and_live_rows(logits, targets, stats, value, hidden)


def run_sample(arch):
    """Each kernel where it needs most shared memory, and a turn at each precision."""
    precision = {80: "float16", 89: "tf32", 90: "bfloat16", 100: "bfloat16"}[arch]
    layers = {
        80: [("grid", "float16", 16, 1024), ("stepped", "float16", 48, 1024)],
        89: [("grid", "tf32", 128, 512)],
        90: [("grid", "bfloat16", 16, 1024), ("grid", "tf32", 16, 512), ("grid", "tf32", 256, 512)],
        100: [("grid", "bfloat16", 16, 1024)],
    }
    run_layer("stepped", precision, 256, 2048, 2)
    if arch >= 90:  # these cards have a wider tile for large TF32 products
        run_layer("stepped", "tf32", 4096, 128)
    # The layers above have the largest of these two. The weights' is largest without padding.
    with mock.patch.multiple(backend, project=mock.DEFAULT, input_gradient=mock.DEFAULT):
        for layer in layers[arch]:
            run_layer(*layer)
        if arch in (89, 90):
            run_layer(*layers[arch][-1], form=EVERY_OPTION, groups=4)
    run_loss(precision, 32000, 0.1, weighted=arch in (89, 90))
    if arch == 90:
        run_layer("stepped", "float32", 5, 13, 2, steps=3)
        run_loss("float32", 201, 0.0)


def run_all(_):
    for precision in PRECISIONS:
        for training in (True, False):
            for hidden in (13, 64, 200, 256, 512, 1024, 2048):
                for batch in (1 << power for power in range(4, 15)):
                    run_layer("grid", precision, batch, hidden, training=training)
                    run_layer("stepped", precision, batch, hidden, 2, training=training)
        for form in (EVERY_OPTION, EVERY_OPTION._replace(reset_after=True)):
            for hidden in (13, 256, 1024):
                for batch in (1 << power for power in range(4, 13)):
                    run_layer("stepped", precision, batch, hidden, 2, form=form, groups=4)
        for classes in (10, 200, 201, 1000, 32000, 50257, 256000):
            for smoothing in (0.0, 0.1):
                run_loss(precision, classes, smoothing)
                run_loss(precision, classes, smoothing, weighted=True)


def describe(kernel, binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = binary.asm["ptx"]
    return {
        "name": binary.name,
        "constants": kernel.constants,
        "warps": binary.metadata.num_warps,
        "shared": binary.metadata.shared,
        "tensor_memory": binary.metadata.tmem_size or 0,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "cooperative": binary.metadata.launch_cooperative_grid,
        "scratch": binary.metadata.global_scratch_size,
        "ptx": [name for name, pattern in PTX_PATTERNS.items() if re.search(pattern, ptx)],
        "order": [match.lastgroup for match in re.finditer(ORDERED, binary.asm["ttgir"])],
    }


def compile_for(arch, run, report):
    card, seen = CARDS[arch], set()

    def compile_launch(kernel, program, *_):
        if kernel not in seen:
            seen.add(kernel)
            binary = kernel.compile(GPUTarget("cuda", arch, 32), program.alignment)
            record = {"dtype": str(kernel.dtypes[0]), **describe(kernel, binary)}
            report(record)
            assert record["shared"] <= card.shared_bytes, record
            assert record["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, record

    launch.Kernel.add = compile_launch
    cards.identify = lambda device: card
    run(arch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", type=int, choices=CARDS)
    parser.add_argument("--all", action="store_true")
    args = parser.parse_args()
    run = run_all if args.all else run_sample
    compile_for(args.arch, run, lambda record: print(json.dumps(record), flush=True))
