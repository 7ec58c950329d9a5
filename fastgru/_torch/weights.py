"""Reads and removes a module's weights, and finds its hooks, through its private attributes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastgru._torch import in_transform


def flat_weights(gru: Any) -> list[Tensor]:
    """`nn.GRU`'s own check for replaced weights takes longer than a small step."""
    parameters, known = gru._parameters, gru._flat_weight_refs
    for index, name in enumerate(gru._flat_weights_names):
        last = known[index]
        if last is None or parameters.get(name, False) is not last():
            if in_transform():  # its update would ask cuDNN for the wrappers' addresses
                return [getattr(gru, name) for name in gru._flat_weights_names]
            gru._update_flat_weights()
            break
    return gru._flat_weights


def take_weights(
    module: Any, describe: Callable[[Any], Any], hook_types: Any, prefixes: tuple[str, ...]
) -> list[Tensor]:
    """Remove the module's weights and what computes them. Return them as a call would see them."""
    hooks = module._forward_pre_hooks
    computing = [key for key, hook in hooks.items() if isinstance(hook, hook_types)]
    for key in computing:
        hooks.pop(key)(module, None)
    weights, _ = describe(module)
    parametrized = module._modules.get("parametrizations") or {}
    module._buffers.update({name: getattr(module, name) for name in parametrized})
    module._modules.pop("parametrizations", None)
    for own in (module._parameters, module._buffers, vars(module)):
        for name in [name for name in own if name.startswith(prefixes)]:
            del own[name]
    if computing or parametrized:  # they bring hooks that look for their own keys
        module._state_dict_hooks.clear()
        module._load_state_dict_pre_hooks.clear()
    if isinstance(module, torch.nn.RNNBase):
        lists = ("_all_weights", "_flat_weights", "_flat_weights_names", "_flat_weight_refs")
        vars(module).update({name: [] for name in lists})
    return weights


def cell_weights(cell: Any) -> list[Any]:
    own = cell._parameters
    try:
        return [own["weight_ih"], own["weight_hh"], own["bias_ih"], own["bias_hh"]]
    except KeyError:  # pruned or parametrized; attribute access is slow, so it comes second
        return [cell.weight_ih, cell.weight_hh, cell.bias_ih, cell.bias_hh]


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)
