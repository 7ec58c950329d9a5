"""The frozen linear layer."""

import torch
from torch import Tensor, nn

from fastgru import dispatch
from fastgru.backends import cpu
from fastgru.backends.torch import frozen
from fastgru.freezing.base import FrozenWeights
from fastgru.freezing.storage import Slot
from fastgru.gru.arguments import FrozenSizes, check_frozen, refuse_gradients


class FrozenLinear(FrozenWeights, nn.Linear):
    live_prefixes = ("weight", "bias")

    def forward(self, input: Tensor) -> Tensor:
        if check_frozen(input, None, FrozenSizes(self.in_features, self.out_features)):
            input = input.float()  # under autocast
        if torch.is_grad_enabled():
            refuse_gradients((input,))
        return run_linear(input, self.strips[0], self.out_features)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, {self._describe_choices()}"

    def _slots(self) -> list[Slot]:
        return [Slot("", self.out_features, self.in_features, gates=1)]


def run_linear(x: Tensor, strips: Tensor, outputs: int) -> Tensor:
    if dispatch.choose_frozen_linear(x) == "torch":
        return frozen.linear(x, strips, outputs)
    if torch.compiler.is_compiling():
        return torch.ops.fastgru.frozen_linear(x, strips, outputs)
    return _on_kernel(x, strips, outputs)


def _on_kernel(x: Tensor, strips: Tensor, outputs: int) -> Tensor:
    if not x.numel():
        return _new_output(x, strips, outputs)
    if x.dim() == 2:  # reshaping twice takes longer than a small layer
        return cpu.linear(x, strips, outputs)
    return cpu.linear(x.reshape(-1, x.shape[-1]), strips, outputs).view(*x.shape[:-1], outputs)


def _new_output(x: Tensor, strips: Tensor, outputs: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], outputs)


torch.library.custom_op("fastgru::frozen_linear", _on_kernel, mutates_args=()).register_fake(
    _new_output
)
