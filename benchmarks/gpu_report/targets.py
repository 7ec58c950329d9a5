"""The GPU targets, and where the report's results stand against each."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping

from benchmarks.gpu_report.cases import LARGE, LOSS_CLASSES
from benchmarks.gpu_report.parts import TIMED_PRECISIONS
from benchmarks.gpu_report.runner import Results, outcome
from fastgru.checking.isolation import Record
from fastgru.tuning.measuring import MODES

_FIRST_USE_SECONDS = 2
_MEAN = statistics.geometric_mean


def assess(results: Results) -> list[Record]:
    """One row a target. `met` is None unless all that the target covers was measured."""
    rows = list(_models(results))
    rows += [row for precision in TIMED_PRECISIONS for row in _published(results, precision)]
    rows += [*_large(results), *_drawn(results), *_losses(results), *_others(results)]
    for title, stages in (
        ("accuracy, identical bits, no waiting, graphs", ("primitives", "check", "shapes", "loss")),
        ("the first-use check", ("first-use",)),
        ("seq2seq train", ("translator",)),
        ("the test suite", ("tests",)),
        ("compute-sanitizer", ("memcheck", "racecheck", "synccheck")),
    ):
        found = [outcome(each) for name, each in results.items() if name.split("/")[0] in stages]
        passes = [each.verdict == "passed" for each in found if each.verdict != "skipped"]
        rows.append(_row(f"{title}: share of jobs that passed", statistics.mean, passes, 1, True))
    return rows


def render(rows: list[Record]) -> str:
    states = {True: "met", False: "MISSED", None: "unmeasured"}
    lines = []
    for row in rows:
        value = "-" if row["measured"] is None else f"{row['measured']:.2f}"
        lines.append(f"{states[row['met']]:<11}{value:>7} of {row['least']:<5}{row['target']}")
    return "\n".join(lines)


def records(results: Results, name: str, key: str) -> list[Record]:
    return [record for record in results.get(name, {}).get("records", []) if key in record]


def gain(cost: Mapping[str, float]) -> float:
    return cost["stock"] / cost["ours"]


def gains(timed: Iterable[Record], *modes: str) -> list[float]:
    return [gain(record[mode]) for record in timed for mode in modes or MODES]


def model_stage(results: Results, stage: str, precision: str) -> str:
    """Where the model shapes' times are: the first part's, or else among the published shapes."""
    first = {"auto": "models", "graphs": "models-graphs"}[stage]
    return first if f"{first}/{precision}/auto" in results else stage


def _models(results: Results) -> Iterator[Record]:
    name = f"{model_stage(results, 'auto', 'tf32')}/tf32/auto"
    models = [record for record in records(results, name, "training") if record["case"]["name"]]
    whole = _is_whole(results, name)
    for mode, least in zip(MODES, (5, 4), strict=True):
        title = f"tf32 {mode} over cuDNN, mean of the model shapes"
        yield _row(title, _MEAN, gains(models, mode), least, whole)


def _published(results: Results, precision: str) -> Iterator[Record]:
    name = f"auto/{precision}/auto"
    timed, whole = records(results, name, "training"), _is_whole(results, name)
    for mode in MODES:
        yield _row(f"{precision} {mode} over cuDNN, mean", _MEAN, gains(timed, mode), 2, whole)
    yield _row(f"{precision}, mean of both modes", _MEAN, gains(timed), 3, whole)
    yield _row(f"{precision}, worst shape", min, gains(timed), 0.95, whole)
    memory = gains(records(results, name, "peak_bytes"), "peak_bytes")
    yield _row(f"{precision}, cuDNN's peak memory over ours, worst shape", min, memory, 1, whole)
    name = f"time/{precision}/cluster"
    for hidden, least in () if precision == "tf32" else ((256, 4), (512, 3)):
        wanted = [[256, batch, hidden, hidden, 1, "dense"] for batch in (16, 64)]
        timed = [
            r for r in records(results, name, "training") if [*r["case"].values()][:6] in wanted
        ]
        title = f"{precision} training, cluster kernel, hidden {hidden}, batch 16 and 64"
        yield _row(title, min, gains(timed, "training"), least, len(timed) == len(wanted))


def _large(results: Results) -> Iterator[Record]:
    """`grid` was the best kernel at these sizes before there was one for the whole card."""
    for precision, shapes in LARGE.items():
        names = (f"graphs/{precision}/auto", f"large/{precision}")
        ratios = _ratios(results, *names)
        sizes = " and ".join(map(str, sorted({case.hidden for case in shapes})))
        title = f"under graphs, {precision} at hidden {sizes} over the grid kernel, worst"
        yield _row(title, min, ratios, 2, len(ratios) == len(MODES) * len(shapes))
    title = "under graphs, float16 at hidden 768 over nn.LSTM, worse mode"
    timed = records(results, "lstm", "training")
    yield _row(title, min, gains(timed), 2, _is_whole(results, "lstm"))


def _drawn(results: Results) -> Iterator[Record]:
    for way, suffix in (("with the host", ""), ("under graphs", "-graphs")):
        tuned, untuned = (f"{stage}{suffix}/tf32/auto" for stage in ("drawn", "untuned"))
        title, whole = f"{way}, drawn shapes with no table", _is_whole(results, untuned)
        ratios = _ratios(results, untuned, tuned)
        both = _is_whole(results, tuned, untuned)
        yield _row(f"{title}, mean share of the tuned speed", _MEAN, ratios, 0.9, both)
        timed = records(results, untuned, "training")
        timed += records(results, f"{untuned}/packed", "training")
        yield _row(f"{title}, worst over cuDNN", min, gains(timed), 0.95, whole)


def _losses(results: Results) -> Iterator[Record]:
    every, whole = records(results, "loss-speed", "seconds"), _is_whole(results, "loss-speed")
    timed = [record for record in every if record["classes"] == LOSS_CLASSES]
    for rival, least in (("stock", 2.5), ("compiled", 1)):
        ratios = [record["seconds"][rival] / record["seconds"]["ours"] for record in timed]
        yield _row(f"the loss over {rival} F.cross_entropy", min, ratios, least, whole)
    shares = [record["share_of_copy_bandwidth"] for record in timed]
    yield _row("the loss's share of copy bandwidth", min, shares, 0.8, whole)
    every += records(results, "other-speed", "seconds")
    whole &= _is_whole(results, "other-speed")
    yield _row("the losses and the cell, worst call", min, gains(every, "seconds"), 0.95, whole)


def _others(results: Results) -> Iterator[Record]:
    timed = gains(records(results, "options", "training"), "training")
    title = "training with step options over their loops, mean"
    yield _row(title, _MEAN, timed, 20, _is_whole(results, "options"))
    speeds = [record["tokens_a_second"] for record in records(results, "recipe", "tokens_a_second")]
    ratios = [speed["fastgru"] / speed["stock"] for speed in speeds]
    yield _row("the recipe over the stock loop", min, ratios, 10, True)
    waits = [_FIRST_USE_SECONDS / r["seconds"] for r in records(results, "first-use", "seconds")]
    title = f"{_FIRST_USE_SECONDS} s over the longest first-use check"
    yield _row(title, min, waits, 1, _is_whole(results, "first-use"))


def _ratios(results: Results, name: str, rival: str) -> list[float]:
    """How many times faster one task was than another, on the cases of both."""
    return [
        other[mode]["ours"] / record[mode]["ours"]
        for record in records(results, name, "training")
        for other in records(results, rival, "training")
        if record["case"] == other["case"]
        for mode in MODES
    ]


def _is_whole(results: Results, *names: str) -> bool:
    """Whether the tasks ran to their end, and measured every case."""
    found = [outcome(results[name]) for name in names if name in results]
    skipped = any("skipped" in record for each in found for record in each.records)
    return [each.verdict for each in found] == ["passed"] * len(names) and not skipped


def _row(
    target: str, summary: Callable[..., float], values: list, least: float, whole: bool
) -> Record:
    measured = summary(values) if values else None
    met = measured >= least if measured is not None and whole else None
    return {"target": target, "measured": measured, "least": least, "met": met}
