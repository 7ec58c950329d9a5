"""Turns a GPU report into the README's table, and the tables and chart of docs/gpu-benchmarks.md.

python -m benchmarks.gpu_report.page REPORT.json
"""

import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from benchmarks.gpu_report import targets
from benchmarks.gpu_report.cases import BATCHES, HIDDENS
from benchmarks.gpu_report.parts import TIMED_PRECISIONS
from benchmarks.gpu_report.programs import ROOT
from benchmarks.gpu_report.runner import Results
from benchmarks.gpu_report.targets import gain, gains, records
from benchmarks.pages import duration, fill, table
from fastgru.checking.isolation import Record
from fastgru.tuning.measuring import MODES

PAGE = ROOT / "docs/gpu-benchmarks.md"
_WAYS = {"auto": "as called", "graphs": "under CUDA graphs"}
_NONE = "not measured"


def _timed(results: Results, stage: str, precision: str) -> list[Record]:
    name = f"{stage}/{precision}/auto"
    return records(results, name, "training") + records(results, f"{name}/packed", "training")


def _models(results: Results, stage: str, precision: str) -> dict[str, Record]:
    timed = _timed(results, targets.model_stage(results, stage, precision), precision)
    return {record["case"]["name"]: record for record in timed if record["case"]["name"]}


def _cell(timed: Sequence[Record | None], digits: str = "{:.2f}") -> str:
    """Inference / training, each as a geometric mean."""
    found = [gains([each for each in timed if each and mode in each], mode) for mode in MODES]
    means = [digits.format(geometric_mean(some)) if some else "-" for some in found]
    return " / ".join(means) if any(found) else _NONE


def _table(header: list[str], rows: list[list[str]]) -> str:
    return table(header, rows) if rows else "This record has none."


def _headline(results: Results) -> str:
    rows = []
    for precision, title in (("tf32", "float32 (TF32)"), ("float16", "float16")):
        models = {stage: _models(results, stage, precision) for stage in _WAYS}
        cells = [_cell(list(each.values()), "{:.1f}x") for each in models.values()]
        if 0 < len(models["graphs"]) < len(models["auto"]):
            cells[1] += f", on {len(models['graphs'])} of them"
        rows.append([f"13 shapes from real models, {title}", *cells])
    graphed = [each for each in _timed(results, "graphs", "float16") if not each["case"]["name"]]
    same = [each["case"] for each in graphed]
    eager = [each for each in _timed(results, "auto", "float16") if each["case"] in same]
    title = f"{len(graphed)} shapes of 256 steps, float16"
    rows.append([title, *(_cell(each, "{:.1f}x") for each in (eager, graphed))])
    return table(["inference / training", *_WAYS.values()], rows)


def _summary(results: Results) -> str:
    rows = []
    for precision in TIMED_PRECISIONS:
        if timed := _timed(results, "auto", precision):
            models = list(_models(results, "auto", precision).values())
            rows.append([precision, _cell(models), _cell(timed), f"{min(gains(timed)):.2f}"])
    return table(["precision", "13 model shapes", "all 61 shapes", "worst shape"], rows)


def _by_model(results: Results) -> str:
    columns = {
        f"{precision}{'' if stage == 'auto' else ', graphs'}": models
        for precision, stage in itertools.product(TIMED_PRECISIONS, _WAYS)
        if (models := _models(results, stage, precision))
    }
    rows = [
        [name, " / ".join(duration(record[mode]["ours"]) for mode in MODES)]
        + [_cell([models.get(name)]) for models in columns.values()]
        for name, record in columns["tf32"].items()
    ]
    return table(["shape", "time, tf32", *columns], rows)


def _grid(results: Results, stage: str, forms: Sequence[str]) -> str:
    rows = []
    for form, precision, hidden in itertools.product(forms, ("tf32", "float16"), HIDDENS):
        found = {
            case["batch"]: record
            for record in _timed(results, stage, precision)
            if ((case := record["case"])["name"], case["form"], case["hidden"])
            == ("", form, hidden)
        }
        title = f"{precision}, {hidden}" + (f", {form}" if len(forms) > 1 else "")
        cells = [_cell([found[batch]]) if batch in found else "" for batch in BATCHES]
        rows += [[title, *cells]] if found else []
    return _table(["precision, hidden", *(f"batch {batch}" for batch in BATCHES)], rows)


def _drawn(results: Results) -> str:
    rows = [
        [title, *(_cell(_timed(results, each, "tf32")) for each in (stage, f"{stage}-graphs"))]
        for stage, title in (("drawn", "with the report's table"), ("untuned", "with no table"))
        if _timed(results, stage, "tf32")
    ]
    return _table(["tf32", *_WAYS.values()], rows)


def _threads(results: Results) -> str:
    timed = itertools.groupby(records(results, "threads", "training"), lambda each: each["threads"])
    return _table(["threads", "speed-up"], [[str(count), _cell(list(of))] for count, of in timed])


def _beside_stock(name: str, seconds: Record) -> list[str]:
    return [name, duration(seconds["ours"]), duration(seconds["stock"]), f"{gain(seconds):.2f}x"]


def _others(results: Results) -> list[list[str]]:
    rows = []
    for record in records(results, "other-speed", "seconds"):
        name = f"{record['name']}, {' x '.join(f'{size:,}' for size in record['sizes'])}"
        memory = f"{1 / gain(record['peak_bytes']):.0%}" if "peak_bytes" in record else ""
        rows.append([*_beside_stock(name, record["seconds"]), memory])
    for record in records(results, "options", "training"):
        name = f"{record['case']['name']} in training, beside its loop"
        rows.append([*_beside_stock(name, record["training"]), ""])
    for record, mode in itertools.product(records(results, "lstm", "training"), MODES):
        name = f"float16 {mode} at hidden 768 under graphs, beside `nn.LSTM`"
        rows.append([*_beside_stock(name, record[mode]), ""])
    for record in records(results, "recipe", "tokens_a_second"):
        ours, stock = (record["tokens_a_second"][name] for name in ("fastgru", "stock"))
        speeds = [f"{speed:,.0f} tokens/s" for speed in (ours, stock)]
        rows.append(["the textbook's recipe", *speeds, f"{ours / stock:.1f}x", ""])
    for record in records(results, "translator", "tokens_a_second"):
        rows.append(["`seq2seq train`", f"{record['tokens_a_second']:,.0f} tokens/s", "", "", ""])
    return rows


def sections(report: Record) -> dict[str, str]:
    setting, results = report["setting"], report["results"]
    losses = [
        [
            *_beside_stock(
                "{rows:,} x {classes:,}, {precision}".format(**record), record["seconds"]
            ),
            f"{record['seconds']['compiled'] / record['seconds']['ours']:.2f}x",
            f"{record['share_of_copy_bandwidth']:.0%}",
        ]
        for record in records(results, "loss-speed", "seconds")
    ]
    header = ["", "fastgru", "stock", "speed-up"]
    machine = "{card}; torch {torch}, Triton {triton}, cuDNN {cudnn}; fastgru at {commit}."
    return {
        "gpu": _headline(results),
        "machine": machine.format(**setting),
        "summary": _summary(results),
        "models": _by_model(results),
        "dense": _grid(results, "auto", ["dense"]),
        "packed": _grid(results, "auto", ["packed"]),
        "graphs": _grid(results, "graphs", ["dense", "packed"]),
        "drawn": _drawn(results),
        "threads": _threads(results),
        "losses": _table([*header, "over compiled stock", "share of copy bandwidth"], losses),
        "others": _table([*header, "share of stock's peak memory"], _others(results)),
        "targets": f"```\n{targets.render(targets.assess(results))}\n```",
    }


def draw(report: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    models = _models(report["results"], "auto", "tf32")
    figure = Figure((10, 3.4), layout="constrained")
    axes = figure.subplots()
    for mode, offset in zip(MODES, (-0.2, 0.2), strict=True):
        places = [index + offset for index in range(len(models))]
        bars = axes.bar(places, gains(models.values(), mode), 0.4, label=mode)
        axes.bar_label(bars, fmt="%.1f", fontsize=7)
    ticks = (0.5, 1, 2, 4, 8, 16, 32)
    axes.set_yscale("log")
    axes.set_yticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_xticks(range(len(models)), list(models), rotation=30, ha="right")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.minorticks_off()
    axes.legend(loc="upper left")
    title = "Speed-up over cuDNN in float32 (TF32): {card}, commit {commit}"
    axes.set_title(title.format(**report["setting"]))
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    report = json.loads(Path(sys.argv[1]).read_text())
    found = sections(report)
    fill(ROOT / "README.md", {"gpu": found.pop("gpu")})
    fill(PAGE, found)
    draw(report, PAGE.with_name("gpu-speed.png"))
