"""Runs the report's jobs, each in its own process, within the time that is left."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

from fastgru.checking.isolation import Outcome, Record, run_job

Results = dict[str, Record]  # by task


class Task(NamedTuple):
    name: str  # unique; a kernel's starts with "stage/precision/kernel"
    job: partial
    environment: Mapping[str, str] = {}
    wrapper: Sequence[str] = ()


def outcome(result: Record) -> Outcome:
    return Outcome(result["records"], result["failure"], result["log"])


def workers_for(cores: int, card_bytes: int) -> int:
    """How many jobs may run at once. Each compiles on one core, and may fill 5 GiB of the card."""
    return max(1, min(cores - 1, card_bytes // (5 << 30)))


class Runner:
    """On the CPU it rehearses, under Triton's interpreter."""

    def __init__(self, device: torch.device, results: Results, save: Callable[[], object]) -> None:
        self.device, self.results, self.save = device, results, save
        self.deadline = math.inf  # on the monotonic clock

    def run(self, tasks: Iterable[Task], together: bool = False, spare: float = 0) -> None:
        """End `spare` seconds before the deadline. Tasks that time nothing may run `together`."""
        workers, queue = 1, list(tasks)
        if together and self.device.type == "cuda":
            memory = torch.cuda.get_device_properties(self.device).total_memory
            workers = workers_for(len(os.sched_getaffinity(0)), memory)
        shared = {"TRITON_INTERPRET": str(int(self.device.type != "cuda"))}
        shared |= {"OMP_NUM_THREADS": "1"} if together else {}

        def run_one(task: Task, waiting: int) -> Record:
            start = time.monotonic()
            # A task may take twice its share of the time that is left, so a hang starves no other.
            limit = (self.deadline - spare - start) * min(1, 2 * workers / waiting)
            found = run_job(task.job, limit, {**shared, **task.environment}, task.wrapper)
            found = found._replace(log="") if found.verdict == "passed" else found
            return found._asdict() | {"seconds": time.monotonic() - start}

        with ThreadPoolExecutor(workers) as pool:
            results = pool.map(run_one, queue, range(len(queue), 0, -1))
            for task, result in zip(queue, results, strict=True):
                self.results[task.name] = result
                verdict = outcome(result).verdict
                print(f"{task.name}: {verdict} ({result['seconds']:.0f} s)", flush=True)
                self.save()
