"""The report's parts. Each can run alone on a machine with cold caches, and ends in time."""

import shutil
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_report import cases, checks, losses, programs, speed
from benchmarks.gpu_report.runner import Results, Runner, Task, outcome
from fastgru.backends.registry import KERNELS
from fastgru.dispatch import table
from fastgru.tuning import measuring
from fastgru.tuning.workloads import Case

TIMED_PRECISIONS = ("tf32", "float16", "bfloat16")
PARTS = ("essential", *TIMED_PRECISIONS, "drawn", "extras", "host", "sanitize")
SECONDS = 510  # for a part's jobs, which leaves half a minute of nine to start and to stop
TIMING_SECONDS = 120  # of those, kept from checking and compiling for a part's last timings

_SHARES = 14  # into which long work is cut, for a machine of 16 cores
_REPEATS = 1000
_TINY = Case(2, 2, 4, 4, name="AUGRU")


class Parts:
    """With `small`, the same steps at sizes that Triton's interpreter can take."""

    def __init__(
        self, runner: Runner, kernels: Sequence[str], table_path: Path, seed: int, small: bool
    ) -> None:
        self.runner, self.kernels, self.table_path, self.seed = runner, kernels, table_path, seed
        self.device, self.small = runner.device, small
        self.seconds = 0.001 if small else 0.1

    def run(self, part: str) -> None:
        print(f"== {part}", flush=True)
        self.runner.deadline = time.monotonic() + SECONDS
        if part in TIMED_PRECISIONS:
            self._time(part)
        else:
            getattr(self, f"_{part}")()

    def _essential(self) -> None:
        classes = [11] if self.small else [200, 201, 32_000, 256_000]
        precisions = ["float32", "float16"] + ([] if self.small else ["bfloat16"])
        accuracy = partial(losses.check_losses, self.device, precisions, classes, not self.small)
        training = ["--epochs", "2", "--hidden", "8"] if self.small else ["--epochs", "5"]
        defaults = [kernel for kernel in self.kernels if KERNELS[kernel].proven]
        # With no table of the user's, as after an installation.
        models = self._both_ways("models", "models-graphs", "tf32", cases.MODELS, tables="none")
        tasks = [
            Task("translator", partial(programs.train_translator, self.device, training)),
            *self._tests(),
            *self._kernel_checks(["float16"] if self.small else list(table.DTYPES), defaults),
            Task("loss/accuracy", accuracy),
            Task("loss/bad-target", partial(losses.check_bad_target, self.device)),
            *self._compiling(models[0]),
        ]
        self.runner.run(tasks, together=True, spare=TIMING_SECONDS)
        self.runner.run(models)

    def _tests(self) -> list[Task]:
        files = programs.TEST_FILES[-1:] if self.small else programs.TEST_FILES
        shares = 1 if self.small else _SHARES
        return [
            Task(f"tests/{share}", partial(programs.run_tests, files, share, shares))
            for share in range(shares)
        ]

    def _kernel_checks(self, precisions: Sequence[str], kernels: Sequence[str]) -> list[Task]:
        more = (checks.REHEARSAL_CASES, 1) if self.small else (checks.CASES, _REPEATS)
        return [Task("primitives", partial(checks.check_primitives, self.device))] + [
            self._of_kernel("check", checks.check_kernel, precision, kernel, *more)
            for precision in precisions
            for kernel in kernels
        ]

    def _time(self, precision: str) -> None:
        results, shapes = self.runner.results, self._sized(cases.FOR_TABLE)
        unchecked = [each for each in self.kernels if f"check/{precision}/{each}" not in results]
        checking = self._kernel_checks([precision], unchecked)
        timing = {}
        for kernel in self.kernels:
            name = f"time/{precision}/{kernel}"
            timing[kernel] = self._timing(name, speed.as_called, precision, shapes, kernel)
            checking += [
                self._of_kernel("shapes", measuring.check_kernel, precision, kernel, share, share=i)
                for i, share in enumerate(_shares(shapes, 3))
            ]
            checking += self._compiling(timing[kernel], 3)
        self.runner.run(checking, together=True, spare=2 * TIMING_SECONDS)
        checked = {each: outcome(results[f"check/{precision}/{each}"]) for each in self.kernels}
        sound = [kernel for kernel, found in checked.items() if found.verdict == "passed"]
        self.runner.run([timing[kernel] for kernel in sound], spare=TIMING_SECONDS)
        table_of(results, self.table_path, self.device).write()
        published = self._both_ways("auto", "graphs", precision, cases.PUBLISHED, tables="report")
        self.runner.run(self._compiling(published[0]), together=True, spare=TIMING_SECONDS - 30)
        self.runner.run(published)

    def _drawn(self) -> None:
        shapes = cases.drawn(self.seed)
        ways = [self._both_ways("untuned", "untuned-graphs", "tf32", shapes, tables="none")]
        if any(name.startswith("time/tf32/") for name in self.runner.results):
            ways.append(self._both_ways("drawn", "drawn-graphs", "tf32", shapes, tables="report"))
        self._compile_and_time([eager for eager, *_ in ways], [t for way in ways for t in way])

    def _extras(self) -> None:
        sizes = [(8192, cases.LOSS_CLASSES), (262_144, 200), (2048, 256_000), (64, 1000)]
        sizes = [(2, 11)] if self.small else sizes
        recurrent = [
            self._timing("options", speed.beside_loop, "tf32", cases.WITH_OPTIONS),
            self._timing("lstm", speed.beside_lstm, "float16", [cases.LSTM]),
            *(
                self._timing(f"large/{precision}", speed.graphed, precision, shapes, "grid")
                for precision, shapes in cases.LARGE.items()
            ),
        ]
        others = [
            Task("loss-speed", partial(losses.time_losses, self.device, sizes, 5 * self.seconds)),
            Task("other-speed", partial(losses.time_others, self.device, 5 * self.seconds)),
        ]
        self._compile_and_time(recurrent, recurrent + others)

    def _host(self) -> None:
        counts = [1] if self.small else [1, 2, 4, 8, 16]
        models, epochs = self._sized(cases.MODELS), 1 if self.small else 100
        tasks = [
            Task("first-use", partial(checks.check_first_use, self.device)),
            self._timing("launches", speed.host_cost, "float16", [cases.SHORT]),
            Task("recipe", partial(programs.time_recipe, self.device, epochs)),
            Task("threads", partial(speed.time_threads, models, counts, self.seconds)),
        ]
        self.runner.run(tasks)

    def _sanitize(self) -> None:
        name = "compute-sanitizer"
        program = shutil.which(name) or shutil.which(name, path="/usr/local/cuda/bin")
        if program is None:
            print(f"{name} is not installed, so that target stays unmeasured")
            return
        tasks, shapes = [], self._sized(cases.SANITIZED)
        pool = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # the allocator's pool would hide overruns
        for tool in ("memcheck", "racecheck", "synccheck"):
            under_tool = [
                self._of_kernel(tool, checks.exercise_kernel, precision, kernel, shapes)
                for precision in (["float16"] if self.small else ["float16", "tf32"])
                for kernel in self.kernels
            ]
            under_tool.append(Task(f"{tool}/loss", partial(losses.exercise_loss, self.device)))
            wrapper = [program, "--tool", tool, "--error-exitcode", "86"]
            wrapper += ["--report-api-errors", "no"]  # libraries probe the driver as they start
            tasks += [task._replace(wrapper=wrapper, environment=pool) for task in under_tool]
        self.runner.run(tasks, together=True)

    def _sized(self, shapes: Sequence[Case]) -> Sequence[Case]:
        return [_TINY] if self.small else shapes

    def _of_kernel(
        self,
        stage: str,
        job: Callable[..., Any],
        precision: str,
        kernel: str,
        *more: object,
        share: int | None = None,
    ) -> Task:
        name = f"{stage}/{precision}/{kernel}" + ("" if share is None else f"/{share}")
        return Task(name, partial(job, kernel, precision, self.device, *more))

    def _timing(
        self,
        name: str,
        measure: speed.Measure,
        precision: str,
        shapes: Sequence[Case],
        kernel: str = "auto",
        tables: speed.Tables = "report",
    ) -> Task:
        given = (measure, kernel, precision, self.device, tables, self.table_path.parent)
        job = partial(speed.time_cases, *given, cases=self._sized(shapes), seconds=self.seconds)
        return Task(name, job)

    def _compiling(self, timing: Task, shares: int = _SHARES) -> list[Task]:
        """Brief runs of a timing's cases, side by side, after which it finds all compiled."""
        return [
            Task(f"compile/{index}/{timing.name}", partial(timing.job, cases=share, seconds=0))
            for index, share in enumerate(_shares(timing.job.keywords["cases"], shares))
        ]

    def _compile_and_time(self, to_compile: Sequence[Task], to_time: Sequence[Task]) -> None:
        compiling = [task for timing in to_compile for task in self._compiling(timing)]
        self.runner.run(compiling, together=True, spare=2 * TIMING_SECONDS)
        self.runner.run(to_time)

    def _both_ways(
        self, eager: str, graphed: str, precision: str, shapes: Sequence[Case], tables: speed.Tables
    ) -> list[Task]:
        """Packed input is captured apart and last, as a failed capture can spoil a process."""
        dense, packed = ([each for each in shapes if each.form == f] for f in ("dense", "packed"))
        timing = partial(self._timing, precision=precision, tables=tables)
        return [
            timing(f"{eager}/{precision}/auto", speed.eager, shapes=shapes),
            timing(f"{graphed}/{precision}/auto", speed.graphed, shapes=dense),
            timing(f"{graphed}/{precision}/auto/packed", speed.graphed, shapes=packed),
        ]


def table_of(results: Results, path: Path, device: torch.device) -> table.Table:
    """From all results so far. A kernel fails if any job found fault with it."""
    measured = table.Table(path, {}, {})
    outcomes = {name: outcome(result) for name, result in results.items()}
    for name in [name for name in outcomes if name.startswith("check/")]:
        own = _, precision, kernel = name.split("/")
        found = [each for other, each in outcomes.items() if other.split("/")[1:3] == own[1:]]
        if KERNELS[kernel].backend == "cuda":
            found.append(outcomes["primitives"])
        measuring.enter(measured, kernel, precision, device, [outcomes[name], *found])
    return measured


def _shares(shapes: Sequence[Case], count: int) -> list[Sequence[Case]]:
    """Shapes of one hidden size stay together, as they share their binaries."""
    hiddens = sorted({case.hidden for case in shapes})
    shares = [[case for case in shapes if case.hidden in hiddens[i::count]] for i in range(count)]
    return [share for share in shares if share]
