"""Run a job in its own process under a time limit, so that a crash or a hang loses nothing else.

A job is a generator of JSON records. Those it yielded before it died are kept.
"""

import contextlib
import faulthandler
import json
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

Record = dict[str, Any]
Job = Callable[[], Iterator[Record]]  # it must pickle

_LOG_TAIL = 4000
_GRACE = 10  # seconds


class Outcome(NamedTuple):
    records: list[Record]
    failure: str | None  # why the process did not finish cleanly
    log: str  # the end of what it printed

    @property
    def verdict(self) -> str:
        if any(record.get("passed") is False for record in self.records):
            return "failed"
        if self.failure:
            return "unfinished"
        return "skipped" if all("skipped" in record for record in self.records) else "passed"


def run_job(
    job: Job, limit: float, environment: Mapping[str, str] = {}, wrapper: Sequence[str] = ()
) -> Outcome:
    """Run it for at most `limit` seconds, under the command `wrapper` if given."""
    if limit <= 0 or getattr(sys, "frozen", False) or not sys.executable:
        return Outcome([], "it had no time, or no interpreter, to start", "")
    paths = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment}
    variables.pop("FASTGRU_BACKEND", None)
    command = [*wrapper, sys.executable, "-Pc", f"from {__name__} import serve; serve()"]
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
            request, results, log = (Path(directory, name) for name in ("job", "results", "log"))
            request.write_bytes(pickle.dumps((job, limit)))
            results.touch()
            failure = _run([*command, str(request), str(results)], variables, log, limit)
            *whole_lines, _ = results.read_text().split("\n")
            tail = log.read_text(errors="replace")[-_LOG_TAIL:]
    except OSError as error:
        return Outcome([], f"it could not start ({error})", "")
    return Outcome([json.loads(line) for line in whole_lines], failure, tail)


def attempt(label: Record, measure: Callable[..., Record], *arguments: object) -> Record:
    """One record of a job. An exception fails this record and lets the job go on."""
    try:
        return label | measure(*arguments)
    except Exception as error:
        if any(sign in str(error) for sign in ("out of memory", "OUT_OF_MEMORY", "ALLOC_FAILED")):
            return label | {"skipped": "out of memory"}
        cause = traceback.format_exception_only(error)[0].splitlines()[0]
        trace = traceback.format_exc()[-_LOG_TAIL:]
        return label | {"passed": False, "cause": cause, "exception": trace}


def serve() -> None:
    """The child's side."""
    job, limit = pickle.loads(Path(sys.argv[1]).read_bytes())
    faulthandler.dump_traceback_later(limit + _GRACE, exit=True)  # its parent may be gone by then
    with open(sys.argv[2], "a") as stream:
        for record in job():
            print(json.dumps(record), file=stream, flush=True)


def _run(command: list[str], variables: dict[str, str], log: Path, limit: float) -> str | None:
    with log.open("w") as stream:
        process = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream
        )
    try:
        return f"exit status {status}" if (status := process.wait(limit)) else None
    except subprocess.TimeoutExpired:
        return f"stopped after {limit:.0f} s"
    finally:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a stuck driver outlasts a kill
            process.wait(_GRACE)
