"""The frozen GRU and cell."""

from typing import Any

from torch import Tensor
from torch.nn.modules import rnn
from torch.nn.utils.rnn import PackedSequence

from fastgru.freezing.base import FrozenWeights
from fastgru.freezing.storage import Slot
from fastgru.gru.arguments import FrozenSizes, Options, per_step_of
from fastgru.gru.layout import Lengths
from fastgru.gru.run import run
from fastgru.modules import GRU, GRUCell, step_of


class Frozen(FrozenWeights):
    """What the frozen GRU and cell share."""

    live_prefixes = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
    input_size: int
    hidden_size: int
    frozen_options: Options

    def _update_options(self) -> None:
        """They are kept, since collecting them takes a tenth of a small step."""
        sizes = FrozenSizes(self.input_size, self.hidden_size)
        options = Options(bias=False, cell=True, frozen=sizes, **step_of(self)._asdict())
        if isinstance(self, rnn.GRU):
            options = options._replace(
                cell=False,
                layers=self.num_layers,
                bidirectional=self.bidirectional,
                batch_first=self.batch_first,
            )
        vars(self)["frozen_options"] = options

    def __setattr__(self, name: str, value: Any) -> None:
        step = step_of(self)
        super().__setattr__(name, value)
        if step_of(self) != step:
            self.frozen_error = None
        self._update_options()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._describe_choices()}"

    def _slots(self) -> list[Slot]:
        options, hidden, slots = self.frozen_options, self.hidden_size, []
        for layer in range(options.layers):
            inputs = (1 + options.bidirectional) * hidden if layer else self.input_size
            for direction in ("", "_reverse")[: 1 + options.bidirectional]:
                place = "" if options.cell else f"_l{layer}{direction}"
                slots += [Slot(f"_ih{place}", hidden, inputs), Slot(f"_hh{place}", hidden, hidden)]
        return slots

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()
        del state["frozen_options"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._update_options()  # the slots follow from these
        super().__setstate__(state)


def describe_frozen(module: Frozen) -> tuple[list[Tensor], Options]:
    return module.strips, module.frozen_options


class FrozenGRU(Frozen, GRU):
    def forward(  # type: ignore[override]
        self,
        input: Tensor | PackedSequence,
        hx: Tensor | None = None,
        *,
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
        decay: Tensor | None = None,
        hold: Tensor | None = None,
    ) -> tuple[Tensor | PackedSequence, Tensor]:
        per_step = per_step_of(input, reset, decay, hold)
        return run(input, hx, self.strips, self.frozen_options, lengths, per_step)

    def flatten_parameters(self) -> None:
        """There are none, but many models call this."""


class FrozenGRUCell(Frozen, GRUCell):
    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return run(input, hx, self.strips, self.frozen_options, None, None)[0]
