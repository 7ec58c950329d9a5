"""Gives each of fastgru's kernels an empty body, in a process that `card.rehearsing` has started.

The card runs nothing anyway, and hundreds of real compilations would take many minutes. Each binary
is stamped with what was asked for, so that a listener still tells them apart.
"""

import functools
import hashlib

_PADDING = slice(9, 16)  # of an ELF file's header


def _stamped(cubin, *request):
    stamp = hashlib.blake2s(repr(request).encode(), digest_size=7).digest()
    return cubin[: _PADDING.start] + stamp + cubin[_PADDING.stop :]


def in_triton(triton):
    compile_ = triton.compile

    @functools.cache
    def emptied(function):
        copy = triton.jit(function.fn)
        copy._unsafe_update_src(f"def {function.__name__}({', '.join(function.arg_names)}): pass")
        return copy

    def compile_empty(source, target, options):
        if not source.fn.__module__.startswith("fastgru."):
            return compile_(source, target, options)
        constants = dict.fromkeys(source.constants, 0)
        empty = triton.compiler.ASTSource(emptied(source.fn), source.signature, constants)
        cooperative = options.get("launch_cooperative_grid", False)
        binary = compile_(empty, target, {"launch_cooperative_grid": cooperative})
        binary.kernel = _stamped(binary.kernel, source.hash(), target, options)
        return binary

    triton.compile = compile_empty


def in_nvrtc(compiler):
    real = compiler.cubin

    @functools.cache
    def empty(entry, arch):
        from cuda.bindings import nvrtc

        words = len(getattr(compiler.arguments, entry.split("_")[-1].upper()).fields)
        code = f'struct A {{ long words[{words}]; }}; extern "C" __global__ void {entry}(A) {{}}'
        _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"empty.cu", 0, [], [])
        nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_%d" % arch])
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)

    def cubin(variant, arch):
        if variant.source == "probes":
            return real(variant, arch)
        return _stamped(empty(variant.entry, arch), variant.source, variant.macros)

    compiler.cubin = cubin
