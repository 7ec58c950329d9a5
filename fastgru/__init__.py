"""A faster drop-in for `torch.nn.GRU`, and fused cross-entropy losses."""

import sys

# `python -m fastgru run` imports this package before it hands its process over to the program. It
# must not load torch, whose OpenMP may pin the process to one core. sys.argv[0] is "-m" until then.
if sys.argv[:2] != ["-m", "run"] or sys.orig_argv[-len(sys.argv)] not in ("fastgru", "-mfastgru"):
    from fastgru import functional, quantization  # noqa: F401 - it registers our classes
    from fastgru.conversion import convert, revert
    from fastgru.dispatch import backend
    from fastgru.explanation import explain
    from fastgru.freezing import export_c, freeze
    from fastgru.loss.linear import linear_cross_entropy
    from fastgru.loss.masked import masked_cross_entropy
    from fastgru.modules import GRU, GRUCell
    from fastgru.patching import patch, unpatch

__all__ = [
    "GRU",
    "GRUCell",
    "backend",
    "convert",
    "explain",
    "export_c",
    "freeze",
    "functional",
    "linear_cross_entropy",
    "masked_cross_entropy",
    "patch",
    "revert",
    "unpatch",
]
