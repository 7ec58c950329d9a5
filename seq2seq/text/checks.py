"""The one check after search: what a translation has lost of its source. Each loss is a note."""

from collections.abc import Collection, Sequence

from seq2seq.text.numbers import Notation
from seq2seq.text.placeholders import PLACEHOLDER, ordered
from seq2seq.text.spans import SPANS

NUMBER_LOST = "has a number that its translation lacks"
PLACEHOLDER_LOST = "has other placeholders or tags than its translation"
ORDER_LOST = "has placeholders or tags that the model put in another order"
APPENDED = "has text that the model did not place, and that was added at the end"
LOSSES = frozenset({NUMBER_LOST, PLACEHOLDER_LOST, ORDER_LOST, APPENDED})
"""The notes that another hypothesis may avoid."""


def losses(
    source: str, output: str, kinds: Collection[str], notations: Sequence[Notation]
) -> tuple[str, ...]:
    """`kinds` says which of "number" and "code" to check. `notations` are those of both sides."""
    found = []
    if "number" in kinds and any(map(str.isdigit, source)):
        ours, theirs = notations
        if ours.values(without_code(source)) - theirs.values(without_code(output)):
            found.append(NUMBER_LOST)
    if "code" in kinds:
        if sorted(PLACEHOLDER.findall(source)) != sorted(PLACEHOLDER.findall(output)):
            found.append(PLACEHOLDER_LOST)
        elif ordered(source) != ordered(output):
            found.append(ORDER_LOST)
    return tuple(found)


def without_code(text: str) -> str:
    """The digits in an address, an identifier or a placeholder are no number."""
    return SPANS.sub(lambda span: span[0] if span.lastgroup in ("number", "word") else "_", text)
