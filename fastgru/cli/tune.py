"""Check and time each kernel on this GPU, and store which one `auto` should pick where."""

import argparse
import itertools
import json
import sys
from functools import partial

import torch

from fastgru import caches
from fastgru.backends.registry import KERNELS
from fastgru.checking.isolation import run_job
from fastgru.cli.options import positive
from fastgru.dispatch import gpu, table
from fastgru.tuning import measuring

_SIZES = {
    "hidden": [32, 64, 128, 256, 512, 1024, 2048],
    "batch": [1, 16, 64, 256],
    "steps": [4, 128],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, default="cuda:0", help="default: cuda:0")
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=table.DTYPES,
        default=["tf32", "float16", "bfloat16"],
        help="tf32 is float32 as cuDNN runs it by default (default: all but float32)",
    )
    proven = [name for name, kernel in KERNELS.items() if kernel.proven]
    parser.add_argument(
        "--kernel", nargs="+", choices=KERNELS, default=proven, help="default: %(default)s"
    )
    for name, sizes in _SIZES.items():
        parser.add_argument(
            f"--{name}", nargs="+", type=positive, default=sizes, help="default: %(default)s"
        )
    parser.add_argument(
        "--limit", type=positive, default=900, help="seconds for each process (default: 900)"
    )


def run(args: argparse.Namespace) -> int:
    """Return 0 if the table was written and nothing failed."""
    device = args.device
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        print(f"cannot tune: there is no GPU {device}", file=sys.stderr)
        return 2
    cases = measuring.shape_grid(args.steps, args.batch, args.hidden, ("dense", "packed"))
    cases += measuring.short_stacks(args.batch, args.hidden)
    path, troubles = table.users_path(device), {}
    for precision, kernel in itertools.product(args.precision, args.kernel):
        name, given = f"{precision}/{kernel}", (kernel, precision, device, cases)
        outcomes = [run_job(partial(measuring.check_kernel, *given), args.limit)]
        if outcomes[0].verdict == "passed":
            outcomes.append(run_job(partial(measuring.time_kernel, *given, 0.1), args.limit))
        print(f"{name}: {outcomes[-1].verdict}", flush=True)
        if outcomes[-1].verdict in ("failed", "unfinished"):
            troubles[name] = outcomes[-1]._asdict()
        found = table.find.__wrapped__(device)  # another `tune` may have added to it since
        measuring.enter(found, kernel, precision, device, outcomes)
        if found.passed:
            found.write()
    gpu.reload_tables()
    if troubles:
        log = path.with_name("last-failures.json")
        caches.write(log, json.dumps(troubles, indent=1).encode())
        print(f"did not pass: {', '.join(troubles)}; see {log}", file=sys.stderr)
    elif not path.exists():
        print("cannot tune: no kernel serves these sizes here; see `info`", file=sys.stderr)
        return 2
    print(f"the table is {path}")
    return 1 if troubles else 0


def _device(text: str) -> torch.device:
    try:
        device = torch.device(text)
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a device") from error
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else device
