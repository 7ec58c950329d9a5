"""A call's arguments as records, and their checks, which raise `nn.GRU`'s exception types."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from fastgru import _torch
from fastgru.backends.interface import KERNEL_DTYPES, Call

Input = Tensor | PackedSequence
ACTIVATIONS = ("tanh", "relu")


class FrozenSizes(NamedTuple):
    """What the shapes of frozen weights do not tell."""

    input_size: int
    hidden: int


class Options(NamedTuple):
    """What a module fixes for all its calls."""

    bias: bool
    layers: int = 1
    dropout: float = 0.0
    training: bool = False
    bidirectional: bool = False
    batch_first: bool = False
    recurrent_dropout: float = 0.0
    zoneout: float = 0.0
    reset_after: bool = True
    activation: str = "tanh"
    cell: bool = False
    frozen: FrozenSizes | None = None


# Its fields as a plain tuple, which is quicker to make, and enough to find a kept plan.
OptionValues = tuple[Any, ...]
BATCH_FIRST, CELL = map(Options._fields.index, ("batch_first", "cell"))
_STOCK_CELLS = (Options(bias=False, cell=True), Options(bias=True, cell=True))


class PerStep(NamedTuple):
    """The tensors that a caller may give for each step, shaped like the input."""

    reset: Tensor | None = None
    decay: Tensor | None = None
    hold: Tensor | None = None


def needs_stock_class(tool: str) -> TypeError:
    return TypeError(
        f"{tool} knows only PyTorch's GRU classes. Call fastgru.revert(model) first, or keep "
        "nn.GRU in the model and speed it up with fastgru.patch()."
    )


def cell_options(weights: int, reset_after: bool, activation: str) -> OptionValues:
    if reset_after and activation == "tanh":
        return _STOCK_CELLS[1 if weights > 2 else 0]
    return Options(weights > 2, reset_after=reset_after, activation=activation, cell=True)


def per_step_of(
    input: Input, reset: Input | None, decay: Input | None, hold: Input | None
) -> PerStep | None:
    if reset is None and decay is None and hold is None:
        return None
    return PerStep(
        reset=_data_of(reset, "reset", input),
        decay=_data_of(decay, "decay", input),
        hold=_data_of(hold, "hold", input),
    )


def _data_of(given: Input | None, name: str, input: Input) -> Tensor | None:
    if not isinstance(given, PackedSequence):
        return given
    message = f"{name} must be packed by the lengths that the input is packed by"
    if not isinstance(input, PackedSequence):
        raise ValueError(message)
    pairs = [(given.batch_sizes, input.batch_sizes)]
    if given.sorted_indices is not input.sorted_indices:
        pairs.append((_row_order(given), _row_order(input)))
    for own, wanted in pairs:
        readable = _torch.readable(own) is not None and _torch.readable(wanted) is not None
        if own.shape != wanted.shape or (readable and not own.equal(wanted)):
            raise ValueError(message)
        if not readable:
            _torch.assert_later(own.to(wanted.device) == wanted, message)
    return given.data


def _row_order(packed: PackedSequence) -> Tensor:
    if packed.sorted_indices is not None:
        return packed.sorted_indices
    return torch.arange(int(packed.batch_sizes[0]), device=packed.data.device)


def check_options(options: Options) -> None:
    for name in ("dropout", "recurrent_dropout", "zoneout"):
        value = getattr(options, name)
        if isinstance(value, str) or value is None or not 0 <= value <= 1:
            raise ValueError(f"{name} must be a probability between 0 and 1, got {value!r}")
    if options.reset_after not in (True, False):
        raise ValueError(f"reset_after must be True or False, got {options.reset_after!r}")
    if options.activation not in ACTIVATIONS:
        raise ValueError(f"activation must be 'tanh' or 'relu', got {options.activation!r}")


def dense_sizes(x: Tensor, options: Options) -> tuple[int, int]:
    """The steps and rows of input that is not packed."""
    rank, shape = x.dim(), x.shape
    if options.cell:
        if rank != 2 and rank != 1:
            raise ValueError(f"GRUCell: Expected input to be 1D or 2D, got {rank}D instead")
        return 1, shape[0] if rank == 2 else 1
    if rank == 2:
        return shape[0], 1
    if rank != 3:
        raise ValueError(f"GRU: Expected input to be 2D or 3D, got {rank}D instead")
    return (shape[1], shape[0]) if options.batch_first else (shape[0], shape[1])


def check_weights(weights: Sequence[Tensor], call: Call) -> None:
    count = call.weights_per_direction
    if len(weights) != call.weight_count:
        raise RuntimeError(
            f"expected {count} weights for each of {call.layers} layers and {call.directions} "
            f"directions, got {len(weights)}"
        )
    for index, (weight, shape) in enumerate(zip(weights, call.weight_shapes, strict=True)):
        if weight.shape != shape:
            name = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[index % count]
            raise RuntimeError(
                f"{name} of layer {index // (count * call.directions)} has shape "
                f"{list(weight.shape)}, but an input size of {call.input_size} and a hidden size "
                f"of {call.hidden} need {list(shape)}"
            )


def check_frozen(x: Tensor, hx: Tensor | None, sizes: FrozenSizes) -> "Autocast | None":
    """Stands for the checks against live weights. Autocast's tensors are taken as float32."""
    given = (x,) if hx is None else (x, hx)
    if devices := [tensor.device for tensor in given if tensor.device.type != "cpu"]:
        raise RuntimeError(
            f"a frozen module runs on the CPU alone, but a tensor is on {devices[0]}"
        )
    if x.shape[-1] != sizes.input_size:
        raise RuntimeError(
            f"the input has {x.shape[-1]} features, but the module takes {sizes.input_size}"
        )
    if autocast_dtypes(x, hx, ()):
        return Autocast(torch.float32, torch.float32, torch.float32)
    if dtypes := [tensor.dtype for tensor in given if tensor.dtype is not torch.float32]:
        raise ValueError(f"a frozen module takes its input and state in float32, got {dtypes[0]}")
    return None


def refuse_gradients(tensors: Sequence[Tensor | None]) -> None:
    wanted = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    if wanted or _torch.obstacle(tensors) == _torch.BEYOND_FIRST_ORDER:
        raise RuntimeError(
            "a frozen module has no gradients, but this call needs one; run it under "
            "torch.no_grad() or torch.inference_mode(), or detach its input"
        )


def check_state(hx: Tensor, expected: tuple[int, ...], is_cell: bool) -> None:
    if is_cell and hx.dim() not in (1, 2):
        raise ValueError(f"GRUCell: Expected hidden to be 1D or 2D, got {hx.dim()}D instead")
    if hx.shape != expected:
        raise RuntimeError(f"Expected hidden size {expected}, got {list(hx.shape)}")


def check_per_step(per_step: PerStep, x: Tensor, hidden: int, bidirectional: bool) -> None:
    for name, tensor in zip(PerStep._fields, per_step, strict=True):
        if tensor is None:
            continue
        is_flag, kind = name == "reset", tensor.dtype if isinstance(tensor, Tensor) else None
        if bidirectional and name != "hold":
            raise ValueError(f"{name} cannot be used with a bidirectional GRU")
        if kind is not torch.bool and (is_flag or kind is None or not kind.is_floating_point):
            wanted = "bool" if is_flag else "floating-point or bool"
            raise TypeError(f"{name} must be a {wanted} tensor, got {kind or type(tensor)}")
        leading = x.shape[:-1]
        if tensor.shape != leading and (is_flag or tensor.shape != (*leading, hidden)):
            also = "" if is_flag else f", or have a last axis of {hidden} too"
            raise ValueError(
                f"{name} must be shaped like the input without its last axis, "
                f"{list(leading)}{also}; got {list(tensor.shape)}"
            )
        if not is_flag and tensor.device != x.device:
            raise RuntimeError(f"the input is on {x.device}, but {name} is on {tensor.device}")


def check_alike(x: Tensor, others: Sequence[Tensor], check_dtype: bool = True) -> None:
    """Raise unless all share the input's device and dtype. PyTorch checks tensor subclasses."""
    for tensor in others:
        if type(tensor) not in _torch.PLAIN:
            continue
        if tensor.device != x.device:
            raise RuntimeError(
                f"the input is on {x.device}, but a weight or the state is on {tensor.device}"
            )
        if tensor.dtype is not x.dtype and check_dtype:
            raise RuntimeError(
                f"the input is {x.dtype}, but a weight or the state is {tensor.dtype}"
            )


class Autocast(NamedTuple):
    operands: torch.dtype
    products: torch.dtype  # a kernel's may round their operands to it
    results: torch.dtype


def autocast_dtypes(x: Tensor, state: Tensor | None, weights: Sequence[Tensor]) -> Autocast | None:
    """None unless autocast applies to these tensors."""
    kind = x.device.type
    if not _torch.any_autocast():
        return None
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        return None
    dtypes = {tensor.dtype for tensor in (x, state, *weights) if tensor is not None}
    if not dtypes.issubset(KERNEL_DTYPES):
        return None
    low = torch.get_autocast_dtype(kind)
    if kind != "cpu":
        return Autocast(low, low, low)
    # On a CPU `nn.GRU` lowers only its products, so the state decides the dtype of the results.
    result = torch.promote_types(low, (x if state is None else state).dtype)
    return Autocast(x.dtype if len(dtypes) == 1 else torch.float32, low, result)
