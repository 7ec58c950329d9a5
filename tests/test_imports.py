"""Imports point down: no part of the package imports one that is built on it."""

import ast
from pathlib import Path

import fastgru

PACKAGE = Path(fastgru.__file__).parent
# From the bottom up. A part may import those on earlier lines.
LAYERS = """
    _torch _snapshots caches backends backends.interface backends.sizes
    backends.loss_interface
    backends.cpu
    backends.torch
    backends.gpu
    backends.triton backends.cuda
    backends.registry
    checking
    dispatch
    gru
    loss modules functional patching
    conversion
    freezing quantization
    explanation
    __init__
    tuning
    cli
    __main__
"""
HEIGHTS = {part: height for height, line in enumerate(LAYERS.splitlines()) for part in line.split()}


def part_of(names):
    prefixes = (".".join(names[:count]) for count in (2, 1))
    return next((prefix for prefix in prefixes if prefix in HEIGHTS), "__init__")


def imports_of(path):
    """Also those inside functions, and those for the type checker."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def test_imports_point_down():
    upward = set()
    for path in PACKAGE.rglob("*.py"):
        names = path.relative_to(PACKAGE).with_suffix("").parts
        own = part_of(names)
        assert own != "__init__" or names == (own,), f"{path} has no layer"
        used = {part_of(names[1:]) for names in imports_of(path) if names[0] == "fastgru"}
        upward |= {(own, part) for part in used - {own} if HEIGHTS[part] >= HEIGHTS[own]}
    assert not upward
