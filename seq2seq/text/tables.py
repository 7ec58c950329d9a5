"""Rows of a tab-separated or CSV file, and the row that names their columns."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice
from pathlib import Path

from seq2seq.messages import InputError

Row = tuple[int, Sequence[str]]
"""A line number and the cells that start on that line."""

DELIMITERS = {"tab": "\t", "comma": ",", "semicolon": ";"}
SAMPLE_ROWS = 1000

# What may follow a column's name: "en-US", "zh_Hans", "English (UK)", "source text".
_QUALIFIER = re.compile(r"([-_]\w{2,4}|\s*\(.*\)|[-_ ](text|sentence|phrase|word|language)s?|:)+$")


def split_rows(lines: list[str], delimiter: str, quoted: bool, path: Path) -> Iterator[Row]:
    if not quoted:
        yield from enumerate((line.split(delimiter) for line in lines), 1)
        return
    reader = csv.reader(
        (line + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: not valid CSV ({error}). Put quotes around a cell that holds "
            "a quote or a line break, and double each quote inside it"
        ) from None


def every_cell_is_quoted(lines: list[str]) -> bool:
    rows = [line.strip() for line in lines[:SAMPLE_ROWS] if "\t" in line.strip()]
    return len(rows) > 3 and all(row[0] == row[-1] == '"' and '"\t"' in row for row in rows)


def usual_width(rows: Sequence[Row]) -> tuple[int, int]:
    """The commonest number of cells among rows with two or more, and how many rows have it."""
    widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
    return max(widths.items(), key=lambda item: (item[1], -item[0]), default=(0, 0))


def csv_delimiter(lines: list[str], path: Path) -> str:
    """The delimiter that splits most rows alike."""
    support, errors = {}, []
    for name, delimiter in DELIMITERS.items():
        rows: list[Row] = []
        try:
            for row in islice(split_rows(lines, delimiter, True, path), SAMPLE_ROWS):
                rows.append(row)
        except InputError as error:
            errors.append(error)
        support[name] = usual_width(rows)[1]
    best, second, _ = sorted(support, key=support.__getitem__, reverse=True)
    if not support[best]:
        if errors:
            raise errors[0]
    elif support[best] == support[second]:
        raise InputError(f"{path} could be split at {best}s or at {second}s: give --delimiter")
    return DELIMITERS[best]


@cache
def _column_names() -> frozenset[str]:
    names = Path(__file__).parents[1] / "data" / "column_names.txt"
    return frozenset(names.read_text(encoding="utf-8").casefold().split())


def named_columns(cells: Sequence[str]) -> list[int]:
    """Which cells are a language's name or code, or a word like `source`."""
    names = [_QUALIFIER.sub("", cell.strip(' "#\r').casefold()) for cell in cells]
    return [column for column, name in enumerate(names) if name in _column_names()]
