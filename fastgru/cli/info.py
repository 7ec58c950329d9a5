"""`python -m fastgru info`."""

import argparse
import platform

import torch

from fastgru.backends import cpu, registry
from fastgru.backends.gpu import card
from fastgru.backends.interface import Call
from fastgru.dispatch import table


def describe_cpu() -> str:
    if cpu.problem:
        return f"nn.GRU's own code, because {cpu.problem}"
    best = cpu.extension.instruction_sets()[0]
    return f"C++ kernel, {best}, threads: {torch.get_num_threads()}"


def describe_gpu(device: torch.device) -> str:
    found, call = card.identify(device), Call(device, torch.float16, 1, 1, 32, 32)
    lines = [f"{device}: {found.name}, sm_{found.arch}"]
    for name, kernel in registry.KERNELS.items():
        state = "usable" if kernel.proven else "usable by name only"
        lines.append(f"{name}: {registry.problem(call, name) or state}")
    tuned = table.find(device)
    source = tuned.path if tuned.passed else "none from this code, so the rules decide"
    return "\n  ".join([*lines, f"table: {source}"])


def run(args: argparse.Namespace) -> int:
    print(f"Python {platform.python_version()}, PyTorch {torch.__version__}")
    print(f"CPU: {describe_cpu()}")
    print(f"Triton: {card.triton_version() or 'not installed'}")
    if not torch.cuda.is_available():
        print(
            "GPU:", "PyTorch finds none" if torch.version.cuda else "PyTorch is built without CUDA"
        )
    for index in range(torch.cuda.device_count() * torch.cuda.is_available()):
        print(describe_gpu(torch.device("cuda", index)))
    return 0
