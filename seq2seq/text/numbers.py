"""How a side of a corpus writes numbers: 1,500 is fifteen hundred in English and 1.5 in French."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Self

_SPACES = " \u00a0\u202f\u2009"
_OTHER_MARK = {".": ",", ",": "."}
_NUMBER = re.compile(rf"(?:\d{{1,3}}(?:[{_SPACES}]\d{{3}}(?!\d))+|\d+)(?:[.,]\d+)*")
_GROUPED = re.compile(r"[1-9]\d{0,2}(\D)(?:\d{2,3}\1)*\d{3}")
_FRACTION = re.compile(r"\d+([.,])\d+")
_IP_ADDRESS = re.compile(r"\d{1,3}(?:\.\d{1,3}){3}")


class Notation(NamedTuple):
    decimal: str = ""
    """Empty if the corpus does not show it."""
    thousands: str = ""

    @classmethod
    def learn(cls, texts: Iterable[str]) -> Self:
        decimal, thousands = Counter[str](), Counter[str]()
        for number in (number for text in texts for number in _NUMBER.findall(text)):
            if (grouped := _GROUPED.fullmatch(number)) and not _IP_ADDRESS.fullmatch(number):
                thousands[grouped[1]] += 1
                decimal.update(_OTHER_MARK.get(grouped[1], ""))
            elif fraction := _FRACTION.fullmatch(number):
                decimal[fraction[1]] += 1
        mark = max(decimal, key=decimal.__getitem__, default="")
        del thousands[mark]
        return cls(mark, max(thousands, key=thousands.__getitem__, default=""))

    def read(self, number: str) -> tuple[str, str] | None:
        """The digits before and after the decimal mark. None for a date, a version or the like."""
        whole, _, fraction = number.partition(self.decimal or "\0")
        grouped = _GROUPED.fullmatch(whole) and not _IP_ADDRESS.fullmatch(whole)
        if (grouped or whole.isdigit()) and (fraction.isdigit() or not fraction):
            return re.sub(r"\D", "", whole), fraction
        return None

    def values(self, text: str) -> Counter[object]:
        return Counter(self.read(number) or number for number in _NUMBER.findall(text))

    def rewrite(self, text: str, target: "Notation") -> str:
        """`text` with its numbers as `target` writes them."""

        def rewritten(match: re.Match[str]) -> str:
            value = self.read(match[0])
            if not value or {*match[0]}.isdisjoint(".,"):
                return match[0]
            whole, fraction = value
            if not match[0].startswith(whole):
                whole = re.sub(r"\B(?=(?:\d{3})+$)", target.thousands, whole)
            return whole + target.decimal * bool(fraction) + fraction

        known = self.decimal and target.decimal and self.decimal != target.decimal
        return _NUMBER.sub(rewritten, text) if known else text


def depends_on_notation(text: str) -> bool:
    """Whether `text` has a number that the two decimal marks give different values."""
    return Notation(".").values(text) != Notation(",").values(text)
