"""No argument makes the extension leave its tensors, and it gives back what it takes."""

import ctypes
import gc
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastgru
from fastgru.backends import cpu
from fastgru.backends.cpu.strips import Stored
from fastgru.backends.interface import Gradients, Layout, Multipliers
from fastgru.backends.loss_interface import Targets

SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")


def editable(record):
    return SimpleNamespace(**record._asdict())


def valid_calls():
    """For each function of the extension: its arguments, with the weights spread out."""
    new = torch.randn
    x, output, state, saved = new(4, 3, 5), new(4, 3, 6), new(2, 3, 6), new(13 * 72)
    weights = [new(shape) for features in (5, 6) for shape in ((18, features), (18, 6), 18, 18)]
    gru = cpu.extension.Gru(layers=2, directions=1, hidden=6, reset_after=False, relu=True)
    factors = [new(2, 4, 3, 1, 6), new(2, 4, 3, 1, 6), new(2, 3, 6), new(1, 4, 3, 6)]
    rows = Layout(lengths=torch.tensor([4, 0, 2]), reset=torch.zeros(4, 3).bool())
    layout = [editable(rows), editable(Multipliers(*factors)), saved]
    grads = [new(4, 3, 5), new(2, 3, 6), [new(3, *w.shape) for w in weights]]
    grads = editable(Gradients(*grads, new(2, 4, 3, 1, 6), new(2, 4, 3, 1, 6)))
    classes = 6 - torch.arange(6).view(2, 3)
    targets = editable(Targets(classes, torch.tensor([3, 1]), new(7), -100, 0.1, "none"))
    layer = [new(6, 4), new(7, 4), new(7)]
    return {
        "stack_forward": [gru, x, state, weights, *layout, output, new(2, 3, 6)],
        "stack_backward": [gru, x, weights, *layout, output, state, grads, 3],
        "linear": [new(4, 5), cpu.pack(Stored(new(17, 5), new(17)), 1), new(4, 17)],
        "pack": [new(18, 5), new(18), new(18), cpu.pack(Stored(new(18, 5), new(18)))],
        "loss_forward": [new(6, 7), targets, new(20), new(6)],
        "loss_backward": [new(6, 7), targets, new(20), new(6), new(6, 7)],
        "linear_loss": [*layer, targets, new(6), new(6), *map(torch.empty_like, layer)],
    }


def tensors_in(holder):
    """Yields (holder, key, tensor) for each tensor among nested arguments."""
    holder = vars(holder) if isinstance(holder, SimpleNamespace) else holder
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, torch.Tensor):
            yield holder, key, value
        elif isinstance(value, list | SimpleNamespace):
            yield from tensors_in(value)


def freed(tensor, offset=0):
    tensor = tensor.new_zeros(offset + tensor.numel())[offset:].view_as(tensor)
    tensor.untyped_storage().resize_(0)
    return tensor


DAMAGE = {
    "shorter": lambda t: t[:-1].clone() if len(t) > 2 else t[:0],
    "narrower": lambda t: t[..., :-1].clone(),
    "another axis": lambda t: t[None, None],
    "scalar": lambda t: t.flatten()[0].clone(),
    "bytes": lambda t: t.to(torch.int8),
    "meta": lambda t: t.to("meta"),
    "sparse": lambda t: t.to_sparse(),
    "freed": freed,
    "a view of freed storage": lambda t: freed(t, 200),
    "no tensor": lambda t: t.tolist(),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("function", valid_calls())
def test_any_damaged_tensor_is_refused(function, damage):
    arguments, call = valid_calls()[function], getattr(cpu.extension, function)
    threads = [3] if function == "pack" else [2]  # `pack` takes the gates there
    call(*arguments, *threads)
    for holder, key, tensor in tensors_in(arguments):
        if damage == "another axis" and tensor.dtype is torch.bool:  # `reset` may have any shape
            continue
        holder[key] = DAMAGE[damage](tensor)
        with pytest.raises((RuntimeError, ValueError, IndexError, BufferError)):
            call(*arguments, *threads)
        holder[key] = tensor


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(-2, 5) | st.sampled_from([2**62, -(2**63)]), min_size=1, max_size=4))
def test_packed_lengths_are_right_or_refused(lengths):
    weights, output = [torch.zeros(6, 3), torch.zeros(6, 2)], torch.ones(5, 2)
    arguments = (cpu.extension.Gru(1, 1, 2), torch.ones(5, 3), None, weights)
    arguments += (
        Layout(lengths=torch.tensor(lengths)),
        None,
        None,
        output,
        None,
        1,
    )
    if sum(lengths) == 5 and min(lengths) >= 0 and lengths == sorted(lengths, reverse=True):
        cpu.extension.stack_forward(*arguments)
        assert not output.any()
    else:
        with pytest.raises(RuntimeError, match="lengths"):
            cpu.extension.stack_forward(*arguments)


def test_an_expanded_result_is_refused():
    *arguments, out = valid_calls()["loss_backward"]
    with pytest.raises(RuntimeError, match="not contiguous"):
        cpu.extension.loss_backward(*arguments, torch.ones(1).expand_as(out), 1)


@pytest.mark.skipif(SANITIZED, reason="AddressSanitizer ends the process instead")
def test_a_failed_allocation_is_an_exception():
    module = fastgru.GRU(1, 1).requires_grad_(False)
    module.weight_ih_l0.data = torch.zeros(1).expand(
        3, 2**42
    )  # packs to more than can be addressed
    with pytest.raises(RuntimeError, match="not enough memory"):
        module(torch.zeros(1).expand(1, 1, 2**42))


class Heap(ctypes.Structure):
    _fields_ = (("counters", ctypes.c_size_t * 10),)


@pytest.mark.skipif(SANITIZED or sys.platform != "linux", reason="reads glibc's counters")
def test_ten_thousand_calls_leak_nothing():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Heap
    module, x = fastgru.GRU(3, 5), torch.randn(2, 4, 3, requires_grad=True)
    target = torch.zeros(2, 4).long()

    def in_use_after(calls):
        for _ in range(calls):
            output, _ = module(x, lengths=[2, 0, 1, 2])
            fastgru.masked_cross_entropy(output, target).backward()
            fastgru.linear_cross_entropy(x, module.weight_ih_l0, target).backward()
        gc.collect()
        # Torch looks attributes up by fresh strings, of which CPython keeps up to 4,096 by address.
        sys._clear_type_cache()
        counters = mallinfo().counters
        return counters[4] + counters[7], sys.getallocatedblocks()  # mapped and heap bytes

    before, after = in_use_after(200), in_use_after(10_000)
    assert after[0] - before[0] < 10_000 * 8
    assert after[1] - before[1] < 100
