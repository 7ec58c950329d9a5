"""One training step, run directly or replayed as a CUDA graph."""

import copy
from collections import Counter
from collections.abc import Callable

import torch
from torch import nn

from seq2seq.batches import Batch
from seq2seq.training.optimiser import Optimiser

_WARM_UP_STEPS = 3


class Step:
    """Trains on a batch, and adds its loss and live tokens to totals on the model's device."""

    def __init__(
        self,
        model: nn.Module,
        optimiser: Optimiser,
        label_smoothing: float = 0.0,
        mixed_precision: bool = False,
    ) -> None:
        self.model, self.optimiser = model, optimiser
        self.label_smoothing, self.mixed_precision = label_smoothing, mixed_precision
        self.device = optimiser.weights[0].device
        self.totals = torch.zeros(2, device=self.device)
        self._loss, self._tokens = self.totals

    def __call__(self, batch: Batch) -> None:
        if self.mixed_precision:
            with torch.autocast(self.device.type, torch.bfloat16):
                loss = self.model(batch, self.label_smoothing)
        else:
            loss = self.model(batch, self.label_smoothing)
        loss.backward()
        self.optimiser.step()
        self._loss.add_(loss.detach())
        self._tokens.add_(batch.target_lengths.sum())


def with_fresh_leaves(model: nn.Module) -> nn.Module:
    """A model that trains the same memory through new parameters.

    An output that the caller still holds ties the old ones to its stream, which fails a capture.
    """
    leaves = {id(old): nn.Parameter(old.detach(), old.requires_grad) for old in model.parameters()}
    return copy.deepcopy(model, leaves)


class GraphedStep(Step):
    """Captures one graph for each shape of batch, so an epoch's short last batch has its own.

    The warm-up steps are real ones. Capturing runs nothing, so its batch is then replayed.
    PyTorch advances the generator at each replay, which keeps dropout fresh.
    """

    def __init__(self, model: nn.Module, optimiser: Optimiser) -> None:
        super().__init__(model, optimiser)
        self._stream = torch.cuda.Stream(self.device)
        self._seen: Counter[tuple[int, ...]] = Counter()
        self._graphs: dict[tuple[int, ...], tuple[Batch, Callable[[], None]]] = {}

    def __call__(self, batch: Batch) -> None:
        shape = (*batch.source.shape, *batch.target.shape)
        self._seen[shape] += 1
        with torch.cuda.device(self.device):
            if self._seen[shape] <= _WARM_UP_STEPS:
                self._warm_up(batch)
                return
            if shape not in self._graphs:
                self._graphs[shape] = self._capture(batch)
            inputs, replay = self._graphs[shape]
            for fixed, fresh in zip(inputs, batch, strict=True):
                fixed.copy_(fresh)
            replay()

    def _warm_up(self, batch: Batch) -> None:
        """Compile kernels and create workspaces, on the stream that will capture."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            super().__call__(batch)
        torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, batch: Batch) -> tuple[Batch, Callable[[], None]]:
        inputs = Batch(*(tensor.clone() for tensor in batch))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            super().__call__(inputs)
        return inputs, graph.replay
