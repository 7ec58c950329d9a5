"""Builds the one library that stands in for all of NVIDIA's under a CUDA wheel of PyTorch.

python tests/card/build.py CARD

CARD/site holds the wheels, and CARD/headers those of the CUDA runtime, which must stay off
Python's path or PyTorch would load the real runtime. The library goes to CARD/lib.
"""

import re
import subprocess
import sys
from pathlib import Path

DRIVER = "libcuda.so.1"


def output_of(*command):
    return subprocess.check_output(command, text=True)


def build(card):
    include, lib = card / "headers/nvidia/cu13/include", card / "lib"
    binaries = list(card.glob("site/torch/lib/*.so"))
    needed = re.findall(r"\[(lib(?:cu|nccl|nv)(?!rtc).*)]", output_of("readelf", "-d", *binaries))
    imports = re.findall(
        r"(?m) U (_*cu[A-Za-z]\w+|p?nccl\w+|(?!_ZN4c10)\w*nvshmem\w+)(?:@(\S+))?$",
        output_of("nm", "--dynamic", "--undefined-only", *binaries),
    )
    # Triton links to the driver later. The header renames many functions to their latest version.
    declared = output_of("g++", "-E", include / "cuda.h")
    functions = {name for name, _ in imports} | set(re.findall(r"CUresult +(cu\w+)\(", declared))

    # A function that libraries/ does not define does nothing, and reports success.
    lib.mkdir(exist_ok=True)
    stubs, versions = lib / "stubs.cpp", lib / "versions.map"
    stub = 'extern "C" int stub() { return 0; }\n'
    alias = 'extern "C" int {}() __attribute__((weak, alias("stub")));\n'
    stubs.write_text(stub + "".join(map(alias.format, sorted(functions))))
    # The loader wants each version to exist, and then accepts a symbol that has none.
    versions.write_text("".join(f"{name} {{}};\n" for name in {v for _, v in imports if v}))

    # PyTorch refuses a cuDNN that is older than the one it was built with.
    (metadata,) = card.glob("site/torch-*/METADATA")
    cudnn = re.search(r"nvidia-cudnn\S*==(\d+)\.(\d+)\.(\d+)", metadata.read_text()).groups()
    flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-Wall", f"-isystem{include}"]
    flags += ["-DCUDNN_VERSION={}{:0>2}{:0>2}".format(*cudnn)]
    flags += [f"-Wl,-soname,{DRIVER},--version-script={versions},-Bsymbolic"]
    sources = Path(__file__).with_name("libraries").glob("*.cpp")
    subprocess.run(["g++", *flags, *sources, stubs, "-o", lib / DRIVER], check=True)
    for name in {*needed, "libcuda.so"} - {DRIVER}:
        (lib / name).unlink(missing_ok=True)
        (lib / name).symlink_to(DRIVER)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
