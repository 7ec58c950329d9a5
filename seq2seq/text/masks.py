"""A sentence with slots in place of some of its spans, and the way back."""

from collections import Counter
from typing import NamedTuple

import regex

from seq2seq.text import NAME_SLOTS, NUMBER_SLOTS, OFFER_SLOTS, SLOTS
from seq2seq.text.checks import APPENDED, ORDER_LOST
from seq2seq.text.placeholders import ordered
from seq2seq.text.spans import Span

_SLOT = regex.compile(f"([{SLOTS}])")
_FINAL_MARKS = regex.compile(r"(?r)[\s.!?。！？]*$")
_SLOTS_OF_KIND = {"number": NUMBER_SLOTS, "offer": OFFER_SLOTS}


class Masked(NamedTuple):
    text: str
    """Empty if there is nothing to translate."""
    copies: list[tuple[str, str]]
    """Each slot and its text. With more spans than slots, a slot comes several times."""
    before: str = ""
    after: str = ""
    caveats: tuple[str, ...] = ()
    """What is in doubt, whatever the model says."""

    def restore(self, translation: str, keep_order: bool = True) -> tuple[str, tuple[str, ...]]:
        """The translation with its slots filled, and notes on what had to be repaired."""
        if not self.copies:
            return self.before + translation + self.after, ()
        owed = list(self.copies)

        def fill(slot: str) -> str:
            index = next((i for i, copy in enumerate(owed) if copy[0] == slot), None)
            return "" if index is None else owed.pop(index)[1]

        end = _FINAL_MARKS.search(translation).start()
        parts = _SLOT.split(translation[:end])
        parts[1::2] = map(fill, parts[1::2])
        notes = []
        # What the model did not place goes at the end rather than missing.
        for slot, copy in owed:
            if slot not in OFFER_SLOTS:
                parts[-1] += " " * any(parts)
                parts += [copy, ""]
                notes = [APPENDED]
        # A wrong sentence does less harm than arguments of the wrong type, which crash a program.
        places = [i for i in range(1, len(parts), 2) if keep_order and ordered(parts[i])]
        for place, copy in zip(places, (c for _, c in self.copies if ordered(c)), strict=False):
            notes += [ORDER_LOST] * (parts[place] != copy)
            parts[place] = copy
        return self.before + "".join(parts) + translation[end:] + self.after, tuple(notes)


def with_slots(
    sentence: str, spans: list[Span], start: int, end: int, first: int = 0
) -> tuple[str, list[tuple[str, str]]]:
    """`sentence[start:end]` with slots, which count from `first`, and each slot with its text."""
    parts, copies, used = [], [], Counter[str]()
    for span in spans:
        slots = _SLOTS_OF_KIND.get(span.kind, NAME_SLOTS)
        slot, text = slots[(first + used[slots]) % len(slots)], sentence[span.start : span.end]
        used[slots] += 1
        parts += [sentence[start : span.start], f"{slot} {text}" if span.kind == "offer" else slot]
        copies.append((slot, text))
        start = span.end
    return "".join(parts) + sentence[start:end], copies
