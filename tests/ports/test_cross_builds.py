"""The extension and the C library, built for Windows and macOS by `pip install`'s compiler."""

import os
import re
import shutil
import sys
from importlib.metadata import requires, version

from fastgru.backends import cpu
from tests.ports.conftest import ROOT, run

PYTHON = "{}.{}".format(*sys.version_info)
ON_TWO_THREADS = "(-2- or -2] or [2]) and not (linear_loss or alone)"
WINE = {
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d",  # NumPy needs more than Wine's C library
    "KMP_AFFINITY": "disabled",  # Intel's OpenMP would call a function that Wine lacks
    "OMP_NUM_THREADS": "2",
    "PYTHONPATH": "",
}


def python_for(platform, folder, *options):
    command = ["micromamba", "create", "-y", "-p", folder, "-c", "conda-forge"]
    run(*command, "--platform", platform, *options, f"python={PYTHON}")
    return folder


def build(folder, **settings):
    settings |= {"FASTGRU_ZIG": "ON", "CMAKE_BUILD_TYPE": "Release"}
    settings["CMAKE_SHARED_LINKER_FLAGS"] = "-s"  # like the extension, to share its libc++
    defines = [f"-D{name}={value}" for name, value in settings.items()]
    defines += [f"-DPython_EXECUTABLE={sys.executable}", "-GNinja"]
    run("cmake", "-S", ROOT / "csrc", "-B", folder, *defines)
    run("cmake", "--build", folder, "--target", "_cpu", "fastgru", "fastgru_shared")
    [extension] = folder.glob("_cpu.*")
    return extension


def link_c_test(folder, target):
    compiler = [
        sys.executable,
        "-m",
        "ziglang",
        "c++",
        "-target",
        target,
        "-std=c++20",
        "-O2",
        "-s",
    ]
    sources = [ROOT / "tests/c/c_test.cpp", folder / "c/libfastgru.a"]
    run(*compiler, f"-I{ROOT}/csrc/include", *sources, "-o", folder / "c_test.exe")
    return folder / "c_test.exe"


def test_the_windows_build_agrees_with_float64_under_wine(source, tmp_path):
    python = python_for("win-64", tmp_path / "python")
    library = python / f"libs/python{PYTHON.replace('.', '')}.lib"
    extension = build(
        tmp_path / "build",
        CMAKE_SYSTEM_NAME="Windows",
        FASTGRU_PROCESSOR="x86_64",
        Python_INCLUDE_DIR=python / "include",
        Python_LIBRARY=library,
    )
    shutil.copy(extension, source / "fastgru/_cpu.pyd")

    # Pip reads markers as on this system, where they would add CUDA's libraries and drop colorama.
    pip = [sys.executable, "-m", "pip", "install", "--no-compile", "--platform", "win_amd64"]
    pip += ["--only-binary", ":all:", "--target", python / "Lib/site-packages"]
    run(*pip, "--no-deps", f"torch=={version('torch').split('+')[0]}")
    needed = [each for each in requires("torch") if ";" not in each]
    run(*pip, *needed, "colorama", "hypothesis", "numpy", "platformdirs", "pytest", "tqdm")

    environment = os.environ | WINE | {"WINEPREFIX": str(tmp_path / "wine")}
    run("wine", "winecfg", "-v", "win10", env=environment)
    files = ("kernels", "threads", "frozen_kernels")
    tests = [f"tests/backends/cpu/test_{name}.py" for name in files]
    pytest = ["wine", python / "python.exe", "-m", "pytest", "-v", "-k", ON_TWO_THREADS, *tests]
    report = run(*pytest, cwd=source, env=environment)
    for name in cpu.extension.instruction_sets():
        assert re.search(rf"test_scan\[{name}-2-.* PASSED", report)

    c_test = link_c_test(tmp_path / "build", "x86_64-windows-gnu")
    assert run("wine", c_test, "50", env=environment) == "passed\n"
    load = "import ctypes; ctypes.CDLL('./libfastgru.dll').fastgru_gru_destroy(None)"
    run("wine", python / "python.exe", "-c", load, cwd=tmp_path / "build/c", env=environment)


def test_the_macos_build_links(tmp_path):
    python = python_for("osx-arm64", tmp_path / "python", "--no-deps")
    extension = build(
        tmp_path / "build",
        CMAKE_SYSTEM_NAME="Darwin",
        FASTGRU_PROCESSOR="arm64",
        Python_INCLUDE_DIR=python / f"include/python{PYTHON}",
        # On a Mac, Python's symbols stay open until the import. Here none may.
        CMAKE_CXX_STANDARD_LIBRARIES=python / f"lib/libpython{PYTHON}.dylib",
    )
    for path, symbol in {
        extension: b"_PyInit__cpu",
        tmp_path / "build/c/libfastgru.dylib": b"_fastgru_gru_run",
        link_c_test(tmp_path / "build", "aarch64-macos"): b"FASTGRU_MAX_ROWS",
    }.items():
        binary = path.read_bytes()
        assert binary.startswith(bytes.fromhex("cffaedfe0c000001"))  # Mach-O for 64-bit Arm
        assert symbol in binary
