"""Programs under `python -m fastgru run`."""

import ast
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import fastgru

ROOT = Path(fastgru.__file__).parents[1]
NO_CALLS = "fastgru: the program called no nn.GRU or nn.GRUCell\n"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
PROGRAM = """
import os, sys
assert "torch" not in sys.modules
import multiprocessing
import {first}
import torch

def work():
    torch.nn.GRUCell(2, 3)(torch.ones(1, 2))

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.nn.GRU(2, 3).double()(torch.ones(4, 1, 2).double())
    work()
    for method in {methods}:
        worker = multiprocessing.get_context(method).Process(target=work)
        worker.start()
        worker.join()
    print(sys.argv[1:], os.path.basename(sys.argv[0]), sys.path[0] == os.getcwd(), input())
    sys.exit(3)
"""


def run(*arguments, folder, before=(), launcher=("-m", "fastgru", "run"), **variables):
    return subprocess.run(
        [*before, sys.executable, *launcher, *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(folder), **variables},
        input="typed",
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("start", "first", "methods"),
    [(["program.py"], "torch", ["spawn", "fork"]), (["-m", "program"], "fastgru", [])],
)
def test_run_gives_a_program_what_it_would_have_had(tmp_path, start, first, methods):
    (tmp_path / "program.py").write_text(PROGRAM.format(first=first, methods=methods))
    result = run(*start, "-m", "--help", "--", "a b", folder=tmp_path)
    assert result.stdout == "['-m', '--help', '--', 'a b'] program.py True typed\n", result.stderr
    assert result.returncode == 3
    assert set(result.stderr.splitlines()) == {
        "fastgru: 3 GRU calls on cpu" if methods else "fastgru: 1 GRU call on cpu",
        "fastgru: 1 GRU call on PyTorch, since no kernel computes in torch.float64",
    }


@on_linux
@pytest.mark.parametrize(
    ("ending", "status", "report"),
    [
        ("pass", 0, NO_CALLS),
        ("os.execv(sys.executable, [sys.executable, '-c', ''])", 0, NO_CALLS),
        ("os._exit(4)", 4, ""),
        ("os.kill(os.getpid(), 15)", -signal.SIGTERM, ""),
        ("os.kill(os.getpid(), 9)", -9, ""),
    ],
)
def test_run_ends_as_the_program_does_and_leaves_nothing(tmp_path, ending, status, report):
    result = run("-u", "-c", f"import os, sys; {ending}", folder=tmp_path)
    assert (result.returncode, result.stderr, os.listdir(tmp_path)) == (status, report, [])


@on_linux
@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_the_program_has_all_cores(tmp_path, binding):
    result = run("-c", "import os; print(os.sched_getaffinity(0))", folder=tmp_path, **binding)
    assert ast.literal_eval(result.stdout) == os.sched_getaffinity(0)


def test_nothing_is_imported_before_the_program(tmp_path):
    for name in ("random", "argparse"):
        (tmp_path / f"{name}.py").write_text("print('its own')")
    code = "import sys, random; print(*sys.modules)"
    found, expected = (
        run("-c", code, folder=tmp_path, **how).stdout for how in ({}, {"launcher": ()})
    )
    assert found.startswith("its own\n") and "argparse" not in found
    assert set(found.split()) ^ set(expected.split()) <= {"_fastgru_hook", "atexit"}


def test_another_package_with_a_run_command_gets_all_of_fastgru(tmp_path):
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/__init__.py").write_text("from fastgru import GRU")
    (tmp_path / "tool/__main__.py").write_text("from tool import GRU; print(GRU.__name__)")
    assert run(folder=tmp_path, launcher=("-m", "tool", "run")).stdout == "GRU\n"


def test_an_old_python_keeps_its_own_sitecustomize(tmp_path):
    """This Python stands in for one, since few machines have another."""
    startup = ROOT / "fastgru/cli/startup"
    ast.parse((startup / "sitecustomize.py").read_text(), feature_version=(3, 4))
    (tmp_path / "sitecustomize.py").write_text("print('its own')")
    code = (
        "import site, sys; sys.version_info = (3, 8); finders = sys.meta_path[:];"
        "site.execsitecustomize(); print(finders == sys.meta_path)"
    )
    path = os.pathsep.join(map(str, (startup, tmp_path)))
    result = run("-S", "-c", code, folder=tmp_path, launcher=(), PYTHONPATH=path)
    assert (result.stdout, result.stderr) == ("its own\nTrue\n", "")


@on_linux
@pytest.mark.parametrize("file", ["fastgru/notes.txt", "fastgru.py", "fastgru/patching.py"])
def test_a_python_without_a_working_fastgru_runs_unpatched(tmp_path, file):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "code/fastgru").mkdir(parents=True)
    (tmp_path / "code" / file).write_text("import a_missing_dependency")
    (tmp_path / "code/torch.py").write_text("")
    (tmp_path / "code/child.py").write_text(
        f"import sys; sys.path.remove({str(ROOT)!r}); import torch; print('ran')"
    )
    code = "import subprocess; subprocess.run(['other/bin/python', 'code/child.py'])"
    result = run("-c", code, folder=tmp_path)
    assert result.stdout == "ran\n" and "other/bin/python was not patched" in result.stderr


@on_linux
@pytest.mark.parametrize(
    ("redirection", "code"),
    [
        ("2>&-", "assert sys.stderr is None"),
        ("", "sys.stderr.close(); sys.stderr = None"),
        ("", "os.close(2); os.dup(1)"),
        ("", "os.closerange(3, 99); os.dup(1); os.dup(1)"),
    ],
)
def test_no_report_goes_to_a_closed_or_reused_descriptor(tmp_path, redirection, code):
    shell = ("sh", "-c", f'exec "$@" {redirection}', "sh")
    result = run("-c", f"import os, sys; {code}", folder=tmp_path, before=shell)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_run_pytest(tmp_path):
    (tmp_path / "pytest").mkdir()  # a folder that Python cannot run does not hide the command
    (tmp_path / "test_it.py").write_text(
        "import torch\ndef test_it(): torch.nn.GRUCell(2, 3)(torch.ones(1, 2))"
    )
    result = run("pytest", "-q", folder=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "1 passed" in result.stdout and result.stderr == "fastgru: 1 GRU call on cpu\n"


@on_linux
def test_a_command_on_the_path_runs_unless_a_script_has_its_name(tmp_path):
    command = tmp_path / "bin/train"
    command.parent.mkdir()
    command.write_text(f"#!{sys.executable}\nimport sys; print(sys.argv[1:]); sys.exit(3)")
    command.chmod(0o755)
    result = run("train", "-h", "a b", folder=tmp_path, PATH=str(command.parent))
    assert (result.returncode, result.stdout, result.stderr) == (3, "['-h', 'a b']\n", NO_CALLS)
    (tmp_path / "train").write_text("print('the script')")
    assert run("train", folder=tmp_path, PATH=str(command.parent)).stdout == "the script\n"


@on_linux
def test_a_program_may_be_named_by_its_path(tmp_path):
    (tmp_path / "train.sh").write_text("#!/bin/sh\necho from the shell")
    (tmp_path / "train.sh").chmod(0o755)
    assert run("./train.sh", folder=tmp_path).stdout == "from the shell\n"
    result = run(sys.executable, "-c", "print(1)", folder=tmp_path)
    assert (result.stdout, result.stderr) == ("1\n", NO_CALLS)
