"""Gradient clipping and AdamW in one pass of PyTorch's fused kernel."""

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

_SMALL_MODEL = 1_000_000  # below this many weights, a call for each tensor outweighs the arithmetic


class Optimiser:
    """AdamW on `gradient / divisor`, clipped to norm 1. A step never waits for a GPU."""

    def __init__(
        self, model: nn.Module, divisor: float, beta2: float = 0.999, weight_decay: float = 0.0
    ) -> None:
        self.divisor, self.beta2, self.weight_decay = divisor, beta2, weight_decay
        self.parameters = [weight for weight in model.parameters() if weight.requires_grad]
        self.weights = [weight.detach() for weight in self.parameters]
        first = self.weights[0]
        total = sum(weight.numel() for weight in self.weights)
        self.flat = first.is_cpu and total < _SMALL_MODEL
        if self.flat:
            self.weights = [nn.utils.parameters_to_vector(self.weights)]
            nn.utils.vector_to_parameters(self.weights[0], self.parameters)
        self.moments = first.new_zeros(2, total)
        self.means, self.squares = (self._like_weights(moment) for moment in self.moments)
        self.steps = torch.zeros(len(self.weights), device=first.device)
        self.step_of_each = list(self.steps)
        # A CUDA graph freezes a Python number, but reads a tensor afresh at each replay.
        self.rate: float | Tensor = torch.zeros((), device=first.device) if first.is_cuda else 0.0

    def _like_weights(self, vector: Tensor) -> list[Tensor]:
        parts = vector.split([weight.numel() for weight in self.weights])
        return [part.view_as(weight) for part, weight in zip(parts, self.weights, strict=True)]

    def set_rate(self, rate: float) -> None:
        self.rate = self.rate.fill_(rate) if isinstance(self.rate, Tensor) else rate

    def step(self) -> None:
        """Use up the parameters' gradients."""
        gradients = []
        for parameter in self.parameters:
            gradient, parameter.grad = parameter.grad, None
            gradients.append(torch.zeros_like(parameter) if gradient is None else gradient)
        if self.flat:
            gradients = [torch.cat([gradient.ravel() for gradient in gradients])]
            norm = torch.linalg.vector_norm(gradients[0])
        else:
            norm = nn.utils.get_total_norm(gradients)
        # The function, since the class costs a second to import and much Python at each step.
        adam(
            self.weights,
            gradients,
            self.means,
            self.squares,
            [],
            self.step_of_each,
            fused=True,
            grad_scale=norm.float().clamp_min_(self.divisor),
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=0.9,
            beta2=self.beta2,
            lr=self.rate,
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )

    def state(self) -> dict[str, Tensor]:
        return {"moments": self.moments, "steps": self.steps[0]}

    def load_state(self, state: dict[str, Tensor]) -> None:
        self.moments.copy_(state["moments"])
        self.steps.copy_(state["steps"])
