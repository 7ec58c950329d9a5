"""A streaming call from C, beside `freeze` and ONNX Runtime from Python, on one thread.

python -m benchmarks.c [SECONDS FOR EACH TIMING]
"""

import datetime
import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import torch

import fastgru
from benchmarks.cpu import contenders
from benchmarks.cpu.busy import timing
from benchmarks.pages import duration, fill, table
from benchmarks.shapes import Shape
from fastgru.cli.info import describe_cpu

ROOT = Path(__file__).parents[2]
RESULTS, PAGE = ROOT / "benchmarks/results/c.json", ROOT / "docs/deployment.md"
BUILD = ROOT / "build/c-benchmark"
CASES = [  # steps a call, inputs, hidden, dtype
    (1, 1, 8, "float32"),
    (1, 1, 32, "float32"),
    (128, 1, 16, "float32"),
    (128, 1, 64, "float16"),
    (1, 64, 256, "float16"),
    (1, 384, 384, "int8"),
]


@torch.no_grad()
def measure(seconds: float) -> dict:
    torch.set_num_threads(1)
    works, models = {}, torch.nn.ModuleDict()
    for steps, inputs, hidden, dtype in CASES:
        name = f"{steps} x {inputs} x {hidden}, {dtype}"
        works[name] = contenders.workload(Shape(name, steps, 1, inputs, hidden), ours=False)
        models[name] = fastgru.freeze(works[name].module, getattr(torch, dtype))
    BUILD.mkdir(parents=True, exist_ok=True)
    fastgru.export_c(models, BUILD / "models.h")
    subprocess.run(["cmake", "-S", Path(__file__).parent, "-B", BUILD], check=True)
    subprocess.run(["cmake", "--build", BUILD, "--parallel", "2"], check=True)

    rows = {}
    for name, work in works.items():
        command = [BUILD / "timing", name, str(work.case.steps), str(seconds)]
        mean, tail = map(float, subprocess.check_output(command).split())
        rows[name] = {"C": mean, "C, 99.9th percentile": tail}
        calls = contenders.inference(work, models[name]), contenders.onnx_runtime(work)
        for contender, call in zip(("`freeze`", "ONNX Runtime"), calls, strict=True):
            call()
            rows[name][contender] = timing(call, 1, seconds)["mean"]
    setting = f"{describe_cpu()}; ONNX Runtime {version('onnxruntime')}"
    return {"date": str(datetime.date.today()), "setting": setting, "rows": rows}


def section(results: dict) -> str:
    rows = [[name, *map(duration, row.values())] for name, row in results["rows"].items()]
    header = ["a call (steps x input x hidden)", *next(iter(results["rows"].values()))]
    return f"Taken on {results['date']}: {results['setting']}.\n\n{table(header, rows)}"


if __name__ == "__main__":
    results = measure(float(sys.argv[1]) if sys.argv[1:] else 1)
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    fill(PAGE, {"c": section(results)})
