"""What all frozen modules share. In memory their only weights are the kernel's strips."""

from typing import Any, ClassVar

from torch import Tensor, nn

from fastgru.freezing import storage
from fastgru.freezing.storage import Slot, Stored


class FrozenWeights(nn.Module):
    live_prefixes: ClassVar[tuple[str, ...]]  # of the attributes that held the weights
    strips: list[Tensor]
    frozen_error: float | None = None  # what `freeze` measured, until weights or options change

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise TypeError("fastgru.freeze makes frozen modules")

    def _slots(self) -> list[Slot]:
        raise NotImplementedError

    def stored_matrices(self) -> list[Stored]:
        return [slot.unpack(own) for slot, own in zip(self._slots(), self.strips, strict=True)]

    def _refuse_live_weight(self, name: str) -> None:
        if name.startswith(self.live_prefixes):
            raise AttributeError(
                f"a frozen module has no {name}: change weights before freezing, and do not freeze "
                "a module if the model's own code reads them"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_live_weight(name)
        super().__setattr__(name, value)
        if name == "strips":
            self.frozen_error = None

    def __getattr__(self, name: str) -> Any:
        self._refuse_live_weight(name)
        return super().__getattr__(name)

    def _describe_choices(self) -> str:
        choices = ", ".join(
            f"{slot.suffix[1:] or 'weight'}: {str(strips.dtype).removeprefix('torch.')}"
            for slot, strips in zip(self._slots(), self.strips, strict=True)
        )
        error = "" if self.frozen_error is None else f", error={self.frozen_error:.2%}"
        return f"frozen=({choices}){error}"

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
        if any(f"{prefix}weight{slot.suffix}" in state_dict for slot in slots):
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
        return {**state, "strips": storage.save(self._slots(), self.strips, "")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)
        vars(self)["strips"] = storage.load(self._slots(), dict(state["strips"]), "")
