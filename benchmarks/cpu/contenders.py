"""One shape as a call of each GRU that a user could pick on a CPU, on the same numbers."""

import functools
import io
import itertools
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import fastgru
from benchmarks.lengths import draw_lengths, pack
from benchmarks.shapes import Shape
from fastgru.tuning.workloads import Workload

Call = Callable[[], Any]
_DRAWS = 200  # more batches than a timing has calls


def workload(shape: Shape, ours: bool, dtype: torch.dtype = torch.float32) -> Workload:
    case = shape.case()._replace(state=True)
    return Workload(case, dtype, torch.device("cpu")).variant(ours)


def _in_turn(calls: list[Call]) -> Call:
    turns = itertools.cycle(calls)
    return calls[0] if len(calls) == 1 else lambda: next(turns)()


def _lengths(work: Workload) -> Tensor:
    """Those of each call: the workload's own, and then the same draws for all contenders."""
    torch.manual_seed(1)
    drawn = draw_lengths(_DRAWS, work.case.steps, work.case.batch)
    drawn[:, 0] = work.case.steps  # an export has a fixed number of steps
    return torch.cat([work.lengths[None], drawn])


def _batches(work: Workload) -> list[tuple[Tensor | PackedSequence, Tensor]]:
    """Each call's input, and the gradient of its output."""
    if not work.packing:
        return [(work.x, work.incoming[0])]
    most = work.case.steps * work.case.batch
    x, incoming = (torch.randn(most, t.shape[1], dtype=t.dtype) for t in (work.x, work.incoming[0]))
    return [(PackedSequence(work.x, *work.packing), work.incoming[0])] + [
        (PackedSequence(x[:positions].requires_grad_(), *packing), incoming[:positions])
        for positions, packing in pack(_lengths(work)[1:], x.device)
    ]


def inference(work: Workload, module: nn.Module | None = None) -> Call:
    """To be called without gradients."""
    module = work.module.eval() if module is None else module
    return _in_turn([partial(module, x, work.h0) for x, _ in _batches(work)])


def training(work: Workload) -> Call:
    module, leaves = work.module.train(), [work.h0, *work.module.parameters()]

    def call(x: Tensor | PackedSequence, incoming: Tensor) -> tuple[Tensor, ...]:
        output, h_n = module(x, work.h0)
        output, x = (output.data, x.data) if work.packing else (output, x)
        return torch.autograd.grad((output, h_n), [x, *leaves], (incoming, work.incoming[1]))

    return _in_turn([partial(call, *batch) for batch in _batches(work)])


def frozen(work: Workload, dtype: torch.dtype) -> Call:
    return inference(work, fastgru.freeze(work.module, dtype))


def quantize_dynamic(work: Workload) -> Call:
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        model = torch.ao.quantization.quantize_dynamic(nn.Sequential(work.module), {nn.GRU})
    return inference(work, model[0])


@functools.lru_cache(maxsize=1)
def _exact_state(shape: Shape) -> Tensor:
    with torch.no_grad():
        return inference(workload(shape, ours=False))()[1]


def state_error(shape: Shape, work: Workload, results: Any, exported: bool) -> float:
    """The relative error of the h_n of a contender's first call, against `nn.GRU` in float32."""
    expected = _exact_state(shape)
    if shape.ragged and exported:  # their rows are sorted by length
        expected = expected[:, work.packing[1]]
    return float((torch.as_tensor(results[1]) - expected).norm() / expected.norm())


class _Padded(nn.Module):
    """The form in which ragged input exports: the lengths become an input of ONNX's GRU."""

    def __init__(self, gru: nn.GRU) -> None:
        super().__init__()
        self.gru = gru

    def forward(self, x: Tensor, h0: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        output, h_n = self.gru(pack_padded_sequence(x, lengths), h0)
        return pad_packed_sequence(output)[0], h_n


def _exported(work: Workload) -> tuple[bytes, list[dict[str, Any]]]:
    """The model, and the inputs of each call."""
    module: nn.Module = work.module
    inputs: dict[str, Any] = {"x": work.x, "h0": work.h0}
    if work.packing:  # sorted ahead of time, which spares the graph its own sort
        x, lengths = pad_packed_sequence(PackedSequence(work.x, work.packing[0]))
        h0 = inputs["h0"][:, work.packing[1]]
        module, inputs = _Padded(work.module), {"x": x, "h0": h0, "lengths": lengths}
    model = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (*inputs.values(),), model, input_names=[*inputs], dynamo=False)
    feed = {name: tensor.detach().numpy() for name, tensor in inputs.items()}
    if not work.packing:
        return model.getvalue(), [feed]
    ordered = _lengths(work).sort(descending=True).values.numpy()
    return model.getvalue(), [feed | {"lengths": lengths} for lengths in ordered]


def onnx_runtime(work: Workload) -> Call:
    import onnxruntime

    model, feeds = _exported(work)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model, options)
    return _in_turn([partial(session.run, None, feed) for feed in feeds])


def open_vino(work: Workload) -> Call:
    import openvino

    model, feeds = _exported(work)
    core = openvino.Core()
    options = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # pinning would stay on this thread for the next contender
    }
    request = core.compile_model(core.read_model(model), "CPU", options).create_infer_request()
    infer = partial(request.infer, share_inputs=True, share_outputs=True)
    return _in_turn([partial(infer, feed) for feed in feeds])
