"""`fastgru.h` through ctypes."""

import ctypes
from ctypes import byref, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p

import torch


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


Status = struct(code=c_int, message=c_char_p)
Matrix = struct(weight=c_void_p, bias=c_void_p, scale=c_void_p, dtype=c_int, round_to=c_int)
LinearSpec = struct(inputs=c_int64, outputs=c_int64, matrix=Matrix)
Module = struct(name=c_char_p, gru=c_void_p, linear=c_void_p)
Workspace = struct(data=c_void_p, bytes=c_size_t)
PerStep = struct(
    reset=c_void_p, decay=c_void_p, hold=c_void_p, decay_per_unit=c_bool, hold_per_unit=c_bool
)


def address(tensor):
    return c_void_p(None if tensor is None else tensor.data_ptr())


class Library:
    def __init__(self, path):
        self.shared = ctypes.CDLL(str(path))

    def call(self, name, *arguments):
        function = getattr(self.shared, f"fastgru_{name}")
        function.restype = Status
        status = function(*arguments)
        assert status.code == 0, status.message

    def find(self, model, name):
        self.call("find", model, name.encode(), byref(module := Module()))
        return module

    def run(self, kind, spec, bounds, *arguments):
        """Create a GRU or a linear layer, run it once, and destroy it."""
        self.call(f"{kind}_create", spec, byref(layer := c_void_p()))
        self.call(f"{kind}_workspace_bytes", layer, *bounds, byref(size := c_size_t()))
        memory = torch.empty(size.value, dtype=torch.uint8)
        self.call(f"{kind}_run", layer, *arguments, Workspace(address(memory), size))
        getattr(self.shared, f"fastgru_{kind}_destroy")(layer)

    def gru(self, spec, x, state, width, reset=None, decay=None, hold=None):
        shape = [c_int64(size) for size in x.shape[:2]]
        state, output = state.clone(), x.new_empty(*x.shape[:2], width)
        per_unit = [factor is not None and factor.dim() == 3 for factor in (decay, hold)]
        per_step = PerStep(*map(address, (reset, decay, hold)), *per_unit)
        arrays = map(address, (x, state, output))
        self.run(
            "gru",
            c_void_p(spec),
            shape,
            *shape,
            *arrays,
            byref(per_step) if any(bytes(per_step)) else None,
        )
        return output, state

    def linear(self, spec, x, outputs):
        output = x.new_empty(len(x), outputs)
        self.run("linear", c_void_p(spec), (), c_int64(len(x)), address(x), address(output))
        return output
