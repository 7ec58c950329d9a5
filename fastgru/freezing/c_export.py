"""`export_c`: a frozen model's weights as a C header, for the library of `fastgru.h`."""

import math
import os
import re
import textwrap
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.modules import rnn

from fastgru._torch.weights import has_forward_hooks
from fastgru.freezing.linear import FrozenLinear
from fastgru.freezing.modules import Frozen, FrozenGRU, FrozenGRUCell
from fastgru.freezing.storage import Stored

FORMAT = 1  # which `fastgru_find` checks
_FORWARDS = (FrozenGRU.forward, FrozenGRUCell.forward, FrozenLinear.forward)


def export_c(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the GRUs, cells and frozen linear layers of a frozen model as one C header.

    `model.h` defines `model_weights`, in which `fastgru_find` looks up a module by its name in
    `model.named_modules()`. What the model's `forward` does between its modules is not exported.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"export_c takes a torch.nn.Module, got {type(model).__name__}")
    variable = re.sub(r"\W|^(?=\d)", "_", Path(path).stem, flags=re.ASCII) + "_weights"
    specs: dict[nn.Module, str] = {}  # a module with two names is written once
    definitions, entries = [], []
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Frozen | FrozenLinear):
            if has_forward_hooks(module) or getattr(module.forward, "__func__", 0) not in _FORWARDS:
                raise TypeError(
                    f"{name or 'this module'} has a forward or forward hooks of its own, which C "
                    "would not run: export a plain module with its weights, and write the rest in C"
                )
            if module not in specs:
                specs[module] = f"{variable}_{len(specs)}"
                definitions += _definitions(module, specs[module])
            fields = "&{}, NULL" if isinstance(module, Frozen) else "NULL, &{}"
            entries.append(f"{{{_string(name)}, {fields.format(specs[module])}}}")
        elif isinstance(module, rnn.GRU | rnn.GRUCell):
            raise TypeError(
                f"{name or 'this GRU'} is not frozen: export what fastgru.freeze returns"
            )
    if not entries:
        raise ValueError(f"this {type(model).__name__} holds no frozen GRU or linear layer")
    modules = f"{variable}_modules"
    parts = [
        f"/* Written by fastgru.export_c, in format {FORMAT}. */\n#pragma once",
        '#include <math.h>\n\n#include "fastgru.h"',
        *definitions,
        _table("fastgru_module", modules, entries),
        f"static const fastgru_model {variable} = {{{FORMAT}, {len(entries)}, {modules}}};",
    ]
    Path(path).write_text("\n\n".join(parts) + "\n", encoding="ascii")


def _definitions(module: Frozen | FrozenLinear, spec: str) -> list[str]:
    """The arrays of a module, and then its spec."""
    parts, matrices = [], []
    for index, stored in enumerate(module.stored_matrices()):
        arrays = []
        for field, tensor in zip(Stored._fields, stored, strict=True):
            arrays.append("NULL" if tensor is None else f"{spec}_{field}_{index}")
            parts += [] if tensor is None else [_array(arrays[-1], tensor)]
        dtype = str(stored.weight.dtype).replace("torch.", "fastgru_").upper()
        matrices.append(f"{{{', '.join(arrays)}, {dtype}, 0}}")
    if isinstance(module, FrozenLinear):
        fields = f"{module.in_features}, {module.out_features}, {matrices[0]}"
        return [*parts, f"static const fastgru_linear_spec {spec} = {{{fields}}};"]
    options = module.frozen_options
    flags = options.bidirectional, not options.reset_after, options.activation == "relu"
    fields = (
        f"{module.input_size}, {module.hidden_size}, {options.layers}, {spec}_matrices, "
        f"{', '.join('true' if flag else 'false' for flag in flags)}, "
        f"{_float(torch.tensor(float(options.zoneout), dtype=torch.float32).item())}"
    )
    table = _table("fastgru_matrix", f"{spec}_matrices", matrices)
    return [*parts, table, f"static const fastgru_gru_spec {spec} = {{{fields}}};"]


def _table(c_type: str, name: str, rows: list[str]) -> str:
    return f"static const {c_type} {name}[] = {{\n" + textwrap.indent(",\n".join(rows), "  ") + "};"


def _array(name: str, tensor: Tensor) -> str:
    if not tensor.numel():
        raise ValueError("a layer without inputs cannot be exported to C")
    c_type = {4: "float", 2: "uint16_t", 1: "int8_t"}[tensor.itemsize]
    values = (tensor.view(torch.uint16) if tensor.itemsize == 2 else tensor).flatten().tolist()
    literal, per_line = (_float if tensor.itemsize == 4 else str), 24 // tensor.itemsize
    lines = [
        ",".join(map(literal, values[first : first + per_line]))
        for first in range(0, len(values), per_line)
    ]
    return _table(c_type, name, lines)


def _float(value: float) -> str:
    if math.isfinite(value):
        return f"{value:.8e}f"  # nine digits identify a float32
    return str(value).upper().replace("INF", "INFINITY")


def _string(name: str) -> str:
    """A C string. Any byte that could mean something to a compiler is an octal escape."""
    if "\0" in name:
        raise ValueError(f"a C string cannot hold the name {name!r}; rename that module")
    text = name.encode(errors="surrogatepass")
    return '"' + re.sub(rb"[^\w. -]", lambda found: b"\\%03o" % ord(found[0]), text).decode() + '"'
