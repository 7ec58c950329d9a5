"""Which columns of a table are the source and which the target, whatever its format."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress, count

from seq2seq.messages import InputError
from seq2seq.text import clean, sample
from seq2seq.text.header import Name, find_header, read_name, read_names
from seq2seq.text.tables import Layout, Table, column_parts, usual_width

Side = tuple[int, ...]
"""Columns whose texts are joined."""

_MOST_EXAMINED = 30  # columns, where the names do not settle the sides
_TWO_WORDS = re.compile(r"[^\W\d]{2}\W? [^\W\d]{2}")
_DOTTED_KEY = re.compile(r"[A-Za-z][A-Za-z0-9-]*([_.][A-Za-z0-9-]+)+")
_WORD_OR_SENTENCE = re.compile(r"\s|^[^\W\d_]+([-'’][^\W\d_]+)*\W*$|[^\x00-\x7f]")
_CREDIT = re.compile(r"\bCC[- ]?(BY|0)|©|\(c\) |attribution|https?:|\.(org|com)\b", re.I)
_SENTENCE_ENDS = (".", "!", "?", "。")


def joined(cells: Sequence[str], side: Side) -> str:
    if len(side) == 1:
        return cells[side[0]]
    return " ".join(filter(None, (cells[column].strip() for column in side)))


class Columns:
    """The columns of a table: their names, and what the rows below the header hold."""

    def __init__(self, table: Table, layout: Layout, file: str) -> None:
        width, _ = usual_width(sample(table.rows))
        stated = table.names and (0, table.names)
        self.header_line, self.header = stated or find_header(table.rows, width, layout, file)
        self.file, self.table, self.width = file, table, max(width, len(self.header))
        self.titles, self.names = list(map(clean, self.header)), read_names(self.header)
        if table.of_languages:
            self.names = {c: read_name(title) or Name() for c, title in enumerate(self.titles)}
        self.rows = rows = [row for row in table.rows if row[0] > self.header_line]
        self.filled_together = {tuple(compress(count(), map(str.strip, row))) for _, row in rows}
        self.filled = {column for row in self.filled_together if len(row) > 1 for column in row}
        self.used = sorted(self.filled | set(compress(count(), self.titles)))[:_MOST_EXAMINED]
        full = (tuple(map(str.strip, cells)) for _, cells in sample(rows) if len(cells) >= width)
        self.sample = list(dict.fromkeys(full))
        self.wide = _most([sum(map(bool, cells)) > 2 for cells in self.sample])

    def label(self, side: Sequence[int], joiner: str = "+") -> str:
        titles = {column: f" ({title:.60})" for column, title in enumerate(self.titles) if title}
        return joiner.join(f"{column + 1}{titles.get(column, '')}" for column in side)

    def find(self, side: str) -> Side:
        """The columns that one side of --columns names."""
        return tuple(column for part in column_parts(side) for column in self._find(part))

    def has(self, sides: Sequence[str]) -> bool:
        try:
            return all(max(self.find(side)) < self.width for side in sides)
        except InputError:
            return False

    def check_formats(self, side: Side) -> None:
        for column, (line, cell) in self.table.formatted.items():
            if column in side and line > self.header_line:
                raise InputError(f"in {self.file}, {cell}: save it as CSV, to read what it shows")

    def _find(self, part: str) -> list[int]:
        if part.isdecimal() and len(part) < 10 and int(part) > 0:
            return [int(part) - 1]
        # The last name of a nested field will do, and so will a language for its regions.
        titles, name = list(enumerate(map(str.casefold, self.titles))), part.casefold()
        exact = {c for c, title in titles if title == name}
        exact = exact or {c for c, title in titles if title.endswith(f".{name}")}
        language = (read_name(part) or Name()).language
        alike = {c for c, name in self.names.items() if language and language in name.tags()}
        for found in (exact | alike, exact):
            if found and self._never_together(found):
                return sorted(found)
        raise self._refusal(f"has {'more than one' if exact or alike else 'no'} column {part!r}")

    def choose(self) -> tuple[Side, Side]:
        """Source and target, if the names and the content leave only one reading."""
        named = self._by_names()
        source, target = named or zip(self.used[:2] if self.used[1:] else (0, 1))
        could_be_source = not self.names or source[0] in self.names
        for column in sorted({*self.used} - {*source, *target}):
            if could_be_source and self._tells_sources_apart(column, source, target):
                first, second = source[0] + 1, target[0] + 1
                raise InputError(
                    f"in {self.file}, sources repeat in column {self.label(source)} with different "
                    f"targets, and {self.label([column])} tells them apart: join it with --columns "
                    f"{first}+{column + 1},{second}, or ignore it with --columns {first},{second}"
                )
        if not named:
            self._check_first_two(*source, *target)
        for column, other in ((source[0], target[0]), (target[0], source[0])):
            if self._numbers_rows(column, other) and not self.names.get(column, Name()).role:
                raise self._refusal(f"has a column {column + 1} that holds row numbers")
        return source, target

    def _by_names(self) -> tuple[Side, Side] | None:
        groups = defaultdict(list)
        for column, name in self.names.items():
            # "id" is also the code of Indonesian.
            is_id = self.titles[column].lower() == "id"
            unfit = self._flaw(column) or (is_id and self.wide and not self._holds_phrases(column))
            if column in self.filled and (self.table.of_languages or not unfit):
                groups[name.role, name.tags()[0] or name.role or column].append(column)
        sides: list[Side] = []
        for group in groups.values():  # en-US and en-GB are one side, unless a row has both
            sides += [tuple(group)] if self._never_together(set(group)) else zip(group)
        if len(sides) < 2:
            return None
        if len(sides) > 2 or self._has_unnamed_side([self.names[side[0]] for side in sides]):
            raise self._refusal("has more than two columns that could be a side")
        sides.sort(key=lambda side: ("source", "", "target").index(self.names[side[0]].role))
        return sides[0], sides[1]

    def _has_unnamed_side(self, sides: list[Name]) -> bool:
        texts = [c for c in self.used if c not in self.names and self._values(c)]
        texts = [column for column in texts if not self._flaw(column)]
        if any(name.role for name in sides):  # beside "src", "mt" is hardly Maltese
            return bool(texts) and any(name.is_code for name in sides)
        # A first column of text may be a language whose name is unknown, such as "Hanzi".
        return self.used[0] in texts and not self._could_be_keys(self.used[0])

    def _check_first_two(self, first: int, second: int) -> None:
        others = [column for column in self.used[2:] if column in self.filled]
        empty = [c for c, name in self.names.items() if name.role and c not in self.filled]
        if self.filled and empty:
            raise self._refusal(f"has nothing in column {self.label(empty, ' or ')}")
        for column in (first, second):
            if flaw := self._flaw(column):
                raise self._refusal(f"has a column {column + 1} that holds {flaw}, no sentences")
        # Without a header, further columns are credits, unless they fit better than the first two.
        doubtful = self.titles or self._is_sparse(second) or len(self.used) == _MOST_EXAMINED
        if doubtful and not all(map(self._flaw, others)):
            raise self._refusal("has more than two columns that could be a side")
        phrases = [self._holds_phrases(column) for column in (first, second, *others[:1])]
        if self.wide and self._could_be_keys(first) and phrases == [False, True, True]:
            raise self._refusal(f"has sentences in two later columns, but not in {first + 1}")

    def _could_be_keys(self, column: int) -> bool:
        # Unspaced scripts have no word breaks, and a glossary's sides are as short as each other.
        return _most([v.isascii() and not v.endswith(_SENTENCE_ENDS) for v in self._values(column)])

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self.file} {cause}. Its columns are {self.label(self.used, ', ')}: name source and "
            "target with --columns, by number or name, as in --columns 2,3"
        )

    def _never_together(self, columns: set[int]) -> bool:
        return len(columns) == 1 or all(len(columns & {*row}) < 2 for row in self.filled_together)

    def _values(self, column: int) -> list[str]:
        return [cells[column] for cells in self.sample if column < len(cells) and cells[column]]

    def _is_sparse(self, column: int) -> bool:
        return 2 * len(self._values(column)) < len(self.sample)

    def _holds_phrases(self, column: int) -> bool:
        phrases = {value for value in self._values(column) if _TWO_WORDS.search(value)}
        return 2 * len(phrases) > len(self.sample)

    def _flaw(self, column: int) -> str | None:
        """Why a column is no side. Beside further columns less will do: those may be the side."""
        values, wide = self._values(column), self.wide
        distinct = set(values)
        if len(distinct) == 1 and len(values) >= (2 if wide else 10):
            return "one value"
        few = 1 < len(distinct) <= min(50, len(values) // (2 if wide else 10))
        # Some sentences have many translations.
        if few and _most([" " not in v and not v.endswith(_SENTENCE_ENDS) for v in distinct]):
            return "a few labels"
        if wide:
            keys = _most([not _WORD_OR_SENTENCE.search(value[:100]) for value in distinct])
        else:  # numbers and dates can be what is translated
            stems = {value.rstrip("0123456789") for value in distinct}
            keys = len(stems) == 1 and min(stems).strip("-_").isidentifier()
            keys |= _most([bool(_DOTTED_KEY.fullmatch(value[:100])) for value in distinct])
        return "keys" if keys and (wide or len(distinct) > 3) else None

    def _numbers_rows(self, column: int, other: int) -> bool:
        """Numbers beside sentences are no side, but numbers beside their spelling are."""
        values, texts = self._values(column), self._values(other)
        numbers = [int(v.rstrip(".)")) for v in values if re.fullmatch(r"\d{1,18}[.)]?", v)]
        words = {word for text in texts for word in text.split() if word.isalpha()}
        varied = numbers == sorted(numbers) and len(words) > 1.5 * len(texts) > 3
        sentences = varied or _most([text.endswith(_SENTENCE_ENDS) for text in texts])
        return sentences and 2 * len(numbers) > len(values)

    def _tells_sources_apart(self, column: int, source: Side, target: Side) -> bool:
        """Tags do, and come from a small set. Credits and keys differ too, but explain nothing."""
        values = self._values(column)
        is_credit = _most([bool(_CREDIT.search(value)) for value in values])
        if is_credit or len(set(values)) > 0.9 * len(values) or self._is_sparse(column):
            return False
        earlier: dict[str, Sequence[str]] = {}
        differs, last = [], max(column, *source, *target)
        for cells in (cells for _, cells in self.rows if len(cells) > last):
            other = earlier.setdefault(joined(cells, source), cells)
            if joined(other, target).strip() != joined(cells, target).strip():
                differs.append(other[column].strip() != cells[column].strip())
        return sum(differs) > 0.9 * len(differs)


def _most(flags: list[bool]) -> bool:
    return 2 * sum(flags) > len(flags)
