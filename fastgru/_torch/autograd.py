"""What our autograd functions need of PyTorch's private names."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _functorch, _is_tracing
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._functorch.utils import enable_single_level_autograd_function

from fastgru._torch import PLAIN, in_transform, transforms_active

retains_graph = torch._C._autograd._get_current_graph_task_keep_graph  # in this backward pass
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_Held = TypeVar("_Held")


class Context(Protocol[_Held]):
    """Autograd's `ctx`, with what a function keeps on it besides tensors."""

    held: _Held
    needs_input_grad: tuple[bool, ...]
    next_functions: tuple[tuple[torch.autograd.graph.Node | None, int], ...]
    saved_tensors: tuple[Tensor, ...]
    save_for_backward: Callable[..., None]
    set_materialize_grads: Callable[[bool], None]
    mark_non_differentiable: Callable[..., None]


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its care for function transforms, which takes microseconds."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def flat_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for flat arguments and new results, under `grad` and `vmap`.

    For each call under `grad`, PyTorch makes a class and walks pytrees, which takes several times
    as long as a small GRU.
    """

    def below(inputs: Sequence[object], recording: bool) -> Sequence[object]:
        if not transforms_active():
            return function.forward(*inputs)
        grad = retrieve_current_functorch_interpreter()
        level = grad.level()
        unwrapped = _on_tensors(_functorch._unwrap_for_grad, inputs, level)
        with torch.set_grad_enabled(recording), grad.lower():
            results = apply(*unwrapped)
        return _on_tensors(_functorch._wrap_for_grad, results, level)

    class OneLevel(torch.autograd.function._SingleLevelFunction):
        @staticmethod
        def forward(ctx: object, *inputs: object) -> object:
            results = below(inputs, recording=True)
            function.setup_context(ctx, inputs, results)
            return results

        backward = function.backward

    def apply(*inputs: object) -> Sequence[object]:
        if (top := _functorch.peek_interpreter_stack()) is None:
            inputs = _on_tensors(_functorch.unwrap_if_dead, inputs)
        elif top.key() == _functorch.TransformType.Grad:
            inputs = _on_tensors(_functorch.CGradInterpreterPtr(top).lift, inputs)
        else:
            return function.apply(*inputs)
        if not is_grad_enabled():
            return below(inputs, recording=False)
        with enable_single_level_autograd_function():
            return OneLevel.apply(*inputs)  # type: ignore[attr-defined]

    return apply


def _on_tensors(
    function: Callable[..., Tensor], values: Iterable[object], *arguments: object
) -> tuple[object, ...]:
    return tuple([function(v, *arguments) if isinstance(v, Tensor) else v for v in values])


def saved_under_transforms(ctx: Context[_Held]) -> list[Tensor]:
    """`ctx.saved_tensors`, without the wrappers of transforms that have ended since."""
    return [t if t is None else _functorch.unwrap_if_dead(t) for t in ctx.saved_tensors]


def alias(tensor: Tensor) -> Tensor:
    """The same memory and gradient, in a tensor that is no view and does not hold the original."""
    return torch.ops.aten._unsafe_view(tensor, tensor.shape)


def hooks_saved_tensors() -> bool:
    """Whether a checkpoint or another hook takes what autograd saves."""
    return _saved_tensor_hooks(True) is not None


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """Numbers that change when the tensors are edited in place."""
    return [tensor._version for tensor in tensors]


def is_awaited(node: torch.autograd.graph.Node | None) -> bool:
    """Whether this backward pass has a use for a gradient that is sent to an autograd node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf that `autograd.grad` was asked about
        return True


def needs_reference(grads: Iterable[Tensor | None]) -> bool:
    """Whether this backward pass is itself differentiated, batched or otherwise beyond a kernel."""
    if is_grad_enabled() or in_transform() or _is_tracing():
        return True
    for grad in grads:
        if grad is not None and (
            type(grad) not in PLAIN
            or grad.is_neg()
            or grad._is_zerotensor()
            or not torch._C._has_storage(grad)
        ):
            return True
    return False
