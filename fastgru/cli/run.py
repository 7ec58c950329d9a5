"""`python -m fastgru run`: starts a program so that each of its Python processes is patched."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path


def run(program: list[str]) -> int:
    """`program` is all that would follow `python`, or a command with its arguments."""
    if program[:1] in ([], ["-h"], ["--help"]):
        summary = "run any program with its GRUs on our kernels"
        parser = argparse.ArgumentParser("python -m fastgru run", description=summary)
        parser.add_argument("program", nargs="+", help="script.py, -m module or a command; ARGS")
        parser.parse_args(program)  # prints the usage and exits
    command = _command(program)
    paths = filter(None, [str(Path(__file__).parent / "startup"), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    environment["FASTGRU_COUNTS"] = counts = _counts_file()
    environment.pop("FASTGRU_REPORTER", None)  # the first Python process claims this role
    if os.name == "posix":  # the program takes this process over, and with it all signals
        os.execve(command[0], command, environment)
    with subprocess.Popen(command, env=environment) as child:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the console sends it to the child itself
    Path(counts).unlink(missing_ok=True)
    return child.returncode


def _command(program: list[str]) -> list[str]:
    """What Python can run is Python's. A command of this environment comes before the PATH's."""
    first, *arguments = program
    is_program = os.path.dirname(first) and not first.endswith(".py") and shutil.which(first)
    is_script = os.path.isfile(first) and not is_program
    if first.startswith("-") or is_script or Path(first, "__main__.py").is_file():
        return [sys.executable, *program]
    found = shutil.which(first, path=sysconfig.get_path("scripts")) or shutil.which(first)
    return [found, *arguments] if found else [sys.executable, *program]


def _counts_file() -> str:
    """The path of a new file, in which all processes of the program count their calls.

    On Linux only a descriptor of this process holds the file, so it is gone however the program
    ends. Elsewhere the report removes it.
    """
    descriptor, path = tempfile.mkstemp(prefix="fastgru-counts-")
    if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):
        import fcntl

        os.unlink(path)
        # This copy survives exec, and does not take the place of a closed standard stream.
        inherited = fcntl.fcntl(descriptor, fcntl.F_DUPFD, 3)
        path = f"{os.path.realpath('/proc/self')}/fd/{inherited}"
    os.close(descriptor)
    return path
