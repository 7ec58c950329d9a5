"""Importing the package, and its commands."""

import os
import subprocess
import sys

import pytest

from fastgru.__main__ import main


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True
    )


def test_import_is_light_and_touches_no_gpu():
    result = python(
        "import sys, torch; before = set(sys.modules); import fastgru\n"
        "fastgru.GRU(2, 3)(torch.ones(4, 2))[0].sum().backward()\n"
        "heavy = {'triton', 'cuda', 'torch._dynamo', 'sympy'} & (set(sys.modules) - before)\n"
        "print(heavy, torch.cuda.is_initialized())"
    )
    assert result.stdout == "set() False\n", result.stderr


def test_it_runs_without_the_extension_and_without_triton():
    result = python(
        "import sys; sys.modules['triton'] = sys.modules['fastgru._cpu'] = None\n"
        "import torch, fastgru.__main__\n"
        "print(fastgru.GRU(2, 3)(torch.ones(4, 2))[0].shape); fastgru.__main__.main(['info'])"
    )
    assert "torch.Size([4, 3])" in result.stdout, result.stderr
    assert "the C++ extension is not available" in result.stdout


def test_the_environment_names_a_backend():
    code = "import torch, fastgru; print(fastgru.explain(fastgru.GRU(2, 3), torch.ones(4, 2))[0])"
    assert python(code, FASTGRU_BACKEND="torch").stdout == "torch\n"
    assert "FASTGRU_BACKEND must be one of" in python(code, FASTGRU_BACKEND="gpu").stderr


def test_info(capsys):
    assert main(["info"]) == 0
    assert "CPU: C++ kernel" in capsys.readouterr().out


def test_bench(capsys):
    sizes = ["--steps", "3", "--batch", "2", "--hidden", "64", "--seconds", "0.01"]
    assert main(["bench", *sizes, "--ragged", "--bidirectional", "--device", "cpu"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "cpu, float32, kernel: cpu"
    assert [line.split()[0] for line in lines[3:5]] == ["inference", "training"]
    errors = {line.split()[0]: float(line.split()[1]) for line in lines[-4:]}
    assert list(errors) == ["float32", "bfloat16", "float16", "int8"]
    assert errors["float32"] < 1e-5 < errors["float16"] < errors["bfloat16"] < errors["int8"] < 2e-2


@pytest.mark.parametrize("option", [["--steps", "0"], ["--batch", "many"], ["--device", "abacus"]])
def test_bench_names_a_bad_option(capsys, option):
    with pytest.raises(SystemExit):
        main(["bench", *option])
    assert f"{option[1]} is not" in capsys.readouterr().err
