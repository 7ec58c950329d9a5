"""A GRU call that our module, `nn.GRU` and a float64 `nn.GRU` can each run on the same numbers."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import fastgru
from fastgru.backends.interface import Call
from fastgru.backends.registry import KERNELS
from fastgru.dispatch import gpu
from fastgru.dispatch.table import DTYPES


class Case(NamedTuple):
    steps: int
    batch: int
    input_size: int
    hidden: int
    directions: int = 1
    form: str = "dense"  # or packed, padded (with `lengths=`) or reset
    layers: int = 1
    bias: bool = True
    state: bool = False  # h0 is given, and the loss depends on h_n
    name: str = ""

    def call(self, precision: str, device: torch.device) -> Call:
        """In training, as a table describes it."""
        ragged, tf32 = self.form in ("packed", "padded"), precision == "tf32"
        call = Call(device, DTYPES[precision], *self[:5], ragged, training=True, tf32=tf32)
        return call._replace(layers=self.layers, bias=self.bias)


@contextlib.contextmanager
def running(kernel: str, precision: str) -> Iterator[None]:
    """Force a kernel (or `auto`) and set cuDNN's TF32 flag. Time `nn.GRU` inside this too."""
    flags: Any = torch.backends.cudnn.rnn
    previous, flags.fp32_precision = flags.fp32_precision, "tf32" if precision == "tf32" else "ieee"
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, flags, "fp32_precision", previous)
        if kernel != "auto":
            stack.enter_context(fastgru.backend(KERNELS[kernel].backend))
            stack.enter_context(gpu.force_kernel(kernel))
        yield


def _flattened(module: nn.GRU) -> nn.GRU:
    """cuDNN takes bfloat16, but PyTorch leaves such weights apart and copies them at each call."""
    dtypes = torch.backends.cudnn.CUDNN_TENSOR_DTYPES
    known = torch.bfloat16 in dtypes
    on_cudnn = module.weight_hh_l0.is_cuda and torch.backends.cudnn.enabled
    if on_cudnn and (torch.backends.cudnn.version() or 0) >= 91300:  # the first that does
        dtypes.add(torch.bfloat16)
    try:
        module.flatten_parameters()
    finally:
        if not known:
            dtypes.discard(torch.bfloat16)
    return module


class Workload:
    """A module with its arguments and incoming gradients. Starts as `nn.GRU`; see `variant`."""

    def __init__(self, case: Case, dtype: torch.dtype, device: torch.device) -> None:
        torch.manual_seed(0)
        steps, batch, width = case.steps, case.batch, case.directions * case.hidden
        place: dict[str, Any] = {"dtype": dtype, "device": device}
        self.case = case
        sizes = (case.input_size, case.hidden, case.layers, case.bias)
        self.module = _flattened(nn.GRU(*sizes, bidirectional=case.directions == 2, **place))
        self.lengths = torch.randint(1, steps + 1, (batch,))
        self.lengths[batch // 2] = steps
        self.device_lengths = self.lengths.to(device)
        self.reset = torch.rand(steps, batch, device=device) < 0.3
        self.x = torch.randn(steps, batch, case.input_size, **place)
        self.packing: list[Any] = []
        if case.form == "packed":
            self.x, *self.packing = pack_padded_sequence(self.x, self.lengths, enforce_sorted=False)
        elif case.form == "padded":
            self.x[torch.arange(steps, device=device)[:, None] >= self.device_lengths] = torch.nan
        self.incoming = [torch.randn(*self.x.shape[:-1], width, **place)]
        self.h0 = None
        if case.state:
            self.h0 = torch.randn(case.layers * case.directions, batch, case.hidden, **place)
            self.incoming.append(torch.randn_like(self.h0))
            self.h0.requires_grad_()
        self.x.requires_grad_()

    def variant(self, ours: bool = False, dtype: torch.dtype | None = None) -> "Workload":
        """The same numbers on our module, or in another dtype."""
        other, dtype = copy.copy(self), dtype or self.x.dtype
        other.module = _flattened(copy.deepcopy(self.module).to(dtype))
        if ours:
            fastgru.convert(other.module)
        other.x = self.x.detach().to(dtype).requires_grad_()
        other.h0 = None if self.h0 is None else self.h0.detach().to(dtype).requires_grad_()
        other.incoming = [grad.to(dtype) for grad in self.incoming]
        return other

    def infer(self) -> list[Tensor]:
        # In training mode cuDNN would also save for backward. `eval` takes microseconds.
        vars(self.module)["training"] = False
        with torch.no_grad():
            return self._forward()

    def train(self) -> list[Tensor]:
        """The output and h_n, then every gradient."""
        vars(self.module)["training"] = True
        results = self._forward()
        leaves = [self.x, *self.module.parameters(), *([] if self.h0 is None else [self.h0])]
        grads = torch.autograd.grad(results[: len(self.incoming)], leaves, self.incoming)
        return [*(result.detach() for result in results), *grads]

    def explain(self) -> str:
        x = PackedSequence(self.x, *self.packing) if self.packing else self.x
        route = fastgru.explain(self.module, x, self.h0)
        return route.kernel or route.backend

    def _forward(self) -> list[Tensor]:
        module, x, form = self.module, self.x, self.case.form
        if form == "dense":
            return list(module(x, self.h0))
        if form == "packed":
            packed, h_n = module(PackedSequence(x, *self.packing), self.h0)
            return [packed.data, h_n]
        if isinstance(module, fastgru.GRU):
            if form == "padded":
                return list(module(x, self.h0, lengths=self.device_lengths))
            return list(module(x, self.h0, reset=self.reset))
        if form == "padded":
            packed, h_n = module(pack_padded_sequence(x, self.lengths, False, False), self.h0)
            return [pad_packed_sequence(packed)[0], h_n]
        outputs, state = [], self.h0
        for frame, cleared in zip(x, self.reset, strict=True):
            state = None if state is None else state.masked_fill(cleared[:, None], 0)
            output, state = module(frame[None], state)
            outputs.append(output)
        assert state is not None
        return [torch.cat(outputs), state]
