"""Rehearses the GPU report on a simulated H100, and estimates each part's time with cold caches.

tests/card/python -m tests.card.report_budget --out FOLDER [the report's other options]

The estimate counts the jobs' starts and compilations, and apart from them the host's time as
measured here. It knows nothing of the time that the card itself takes.
"""

import functools
import heapq
import json
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

from benchmarks.gpu_report import __main__ as report
from benchmarks.gpu_report import parts, programs, runner
from fastgru.checking.isolation import Outcome
from tests import card

WORKERS = runner.workers_for(cores=16, card_bytes=79 << 30)
START_SECONDS = 6  # of Python, PyTorch and a CUDA context on an H100's host
COMPILE_SECONDS = 1.5  # for one binary: about three times the mean on a Zen 3 core
PRELOADED = ["__main__", "pytest", "triton", "torch._dynamo"]


class Job(NamedTuple):
    processes: int
    binaries: set[int]
    host_seconds: float


def _in_fork(job, environment):
    os.environ.update(environment)
    with card.listening("load") as loads:
        records = json.loads(json.dumps(list(job())))
    processes = len({os.getpid()} | {load.process for load in loads})
    return records, Job(processes, {load.binary for load in loads}, time.process_time())


class Rehearsal:
    """Keeps a part's stages: the jobs that start together, and how many run at once."""

    def __init__(self):
        self.context = multiprocessing.get_context("forkserver")  # it imports PyTorch only once
        self.context.set_forkserver_preload(PRELOADED)

    def run_part(self, run, owner, part):
        self.stages = []
        run(owner, part)
        jobs = [job for some, _ in self.stages for job in some]
        estimate = {
            "part": part,
            "jobs": len(jobs),
            "binaries": len(set().union(*(job.binaries for job in jobs))),
            "seconds": seconds(self.stages, with_host=False),
            "with the host": seconds(self.stages, with_host=True),
        }
        print(json.dumps(estimate), flush=True)

    def run_stage(self, run, owner, tasks, together=False, spare=0):
        self.stages.append(([], WORKERS if together else 1))
        run(owner, tasks, False, spare)

    def run_job(self, job, limit, environment, wrapper):
        if job.func in (programs.train_translator, programs.time_recipe):
            return Outcome([{"skipped": "it needs the card's numbers"}], None, "")
        with ProcessPoolExecutor(1, self.context) as pool:
            records, cost = pool.submit(_in_fork, job, environment).result()
        self.stages[-1][0].append(cost)
        for record in records:  # only an exception or a test can fail where no number is computed
            if "passed" in record and not record.keys() & {"exception", "status"}:
                record["passed"] = True
        return Outcome(records, None, "")


def seconds(stages, with_host):
    """When each stage ends. Jobs that may overlap are each charged for the binaries they share."""
    compiled, ends = set(), [0]
    for jobs, workers in stages:
        free_at = [ends[-1]] * workers
        for job in jobs:
            cost = START_SECONDS * job.processes + COMPILE_SECONDS * len(job.binaries - compiled)
            heapq.heapreplace(free_at, free_at[0] + cost + job.host_seconds * with_host)
            compiled |= job.binaries if workers == 1 else set()
        compiled = compiled.union(*(job.binaries for job in jobs))
        ends.append(max(free_at))
    return [round(end) for end in ends[1:]]


def main():
    rehearsal = Rehearsal()
    run_part = functools.partial(rehearsal.run_part, parts.Parts.run)
    run_stage = functools.partial(rehearsal.run_stage, runner.Runner.run)
    with (
        card.rehearsing(),
        card.only(card.H100),
        mock.patch.object(parts.Parts, "run", lambda *given: run_part(*given)),
        mock.patch.object(runner.Runner, "run", lambda *given, **named: run_stage(*given, **named)),
        mock.patch.object(runner, "run_job", rehearsal.run_job),
        mock.patch.object(parts, "_REPEATS", 1),
        mock.patch.object(parts.shutil, "which", lambda name: name),
    ):
        return report.main(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
