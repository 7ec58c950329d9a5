"""What a run has done so far, and how that is saved to and restored from its folder."""

import csv
import io
from dataclasses import asdict, dataclass, field
from typing import Self

from torch import Tensor, nn

from seq2seq.folder import Folder, read_tensors, reading, write_atomically, write_tensors
from seq2seq.training.loop import Position
from seq2seq.training.optimiser import Optimiser


@dataclass
class Record:
    data: str
    """A digest of the training and validation pairs."""
    epochs: int | None
    minutes: float | None
    position: Position = field(default_factory=Position)
    history: list[dict[str, float]] = field(default_factory=list)

    @classmethod
    def load(cls, folder: Folder) -> tuple[Self, dict[str, Tensor]]:
        tensors, facts = read_tensors(folder.checkpoint)
        with reading(folder.checkpoint):
            position = Position(**facts.pop("position"))
            return cls(position=position, **facts), tensors

    def best(self) -> dict[str, float]:
        return max(self.history, key=lambda row: (row["valid_bleu"], -row["valid_loss"]))

    def save(self, folder: Folder, model: nn.Module, optimiser: Optimiser) -> None:
        """Write the model if it is the best yet, and the checkpoint last.

        After a crash in between, the older checkpoint leads to the same model again.
        """
        weights = model.state_dict()
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise FloatingPointError("the weights are no longer finite: try a lower learning rate")
        if self.history:
            is_best = self.position.batch == 0 and self.best() is self.history[-1]
        else:
            is_best = self.position.batch > 0  # better than no model at all
        if is_best:
            write_tensors(folder.model, weights, {})
        if self.history:
            write_atomically(folder.metrics, self._metrics().encode())
        write_tensors(folder.checkpoint, weights | optimiser.state(), asdict(self))

    def _metrics(self) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(self.history[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows({name: round(row[name], 4) for name in row} for row in self.history)
        return text.getvalue()
