"""The frozen GRU and cell."""

from typing import Any, NoReturn

from torch import Tensor, nn
from torch.nn.modules import rnn
from torch.nn.utils.rnn import PackedSequence

from fastgru.freezing import storage
from fastgru.freezing.storage import Slot
from fastgru.gru.arguments import FrozenSizes, Options, per_step_of
from fastgru.gru.layout import Lengths
from fastgru.gru.run import run
from fastgru.modules import GRU, GRUCell, step_of

WEIGHT_PREFIXES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def _refuse_live_weight(name: str) -> None:
    if name.startswith(WEIGHT_PREFIXES):
        raise AttributeError(
            f"a frozen GRU has no {name}: change weights before freezing, and do not freeze a "
            "module whose own code reads them"
        )


class Frozen(nn.Module):
    """What the frozen GRU and cell share. In memory their only weights are the kernel's strips."""

    input_size: int
    hidden_size: int
    strips: list[Tensor]
    frozen_options: Options
    frozen_error: float | None = None  # what `freeze` measured, until weights or options change

    def __init__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("fastgru.freeze makes frozen modules")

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
        _refuse_live_weight(name)
        step = step_of(self)
        super().__setattr__(name, value)
        if name == "strips" or step_of(self) != step:
            self.frozen_error = None
        self._update_options()

    def __getattr__(self, name: str) -> Any:
        _refuse_live_weight(name)
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        choices = ", ".join(
            f"{slot.name}: {str(strips.dtype).removeprefix('torch.')}"
            for slot, strips in zip(self._slots(), self.strips, strict=True)
        )
        error = "" if self.frozen_error is None else f", error={self.frozen_error:.2%}"
        return f"{super().extra_repr()}, frozen=({choices}){error}"

    def _slots(self) -> list[Slot]:
        options, hidden, slots = self.frozen_options, self.hidden_size, []
        for layer in range(options.layers):
            inputs = (1 + options.bidirectional) * hidden if layer else self.input_size
            for direction in ("", "_reverse")[: 1 + options.bidirectional]:
                suffix = "" if options.cell else f"_l{layer}{direction}"
                slots += [Slot(f"ih{suffix}", hidden, inputs), Slot(f"hh{suffix}", hidden, hidden)]
        return slots

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(storage.save(self._slots(), self.strips, prefix))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        slots = self._slots()
        if any(f"{prefix}weight_{slot.name}" in state_dict for slot in slots):
            error_msgs.append("these weights are not frozen; load them before calling freeze")
            return
        if not any(key.startswith(f"{prefix}frozen_") for key in state_dict):
            missing_keys += storage.save(slots, self.strips, prefix)
        else:
            try:
                self.strips = storage.load(slots, state_dict, prefix)
            except ValueError as error:
                error_msgs.append(str(error))
                return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def __getstate__(self) -> dict[str, object]:
        state = nn.Module.__getstate__(self)
        del state["frozen_options"]
        return {**state, "strips": storage.save(self._slots(), self.strips, "")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        self._update_options()
        vars(self)["strips"] = storage.load(self._slots(), dict(state["strips"]), "")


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
