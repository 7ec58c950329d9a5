"""The corpus reader: sentence pairs from a table or two parallel files, and what it left out."""

import random
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from seq2seq.messages import InputError
from seq2seq.text import MAX_CHARACTERS, tables
from seq2seq.text.lines import read_lines
from seq2seq.text.tables import Row

Pair = tuple[str, str]

_TITLE_LINES = 10
_LINE_NUMBERS_SHOWN = 10


@dataclass(frozen=True)
class Layout:
    """How to read a corpus. What is None is worked out from the file."""

    columns: tuple[str, str] | None = None
    header: bool | None = None
    delimiter: str | None = None
    encoding: str = "utf-8"


@dataclass
class Corpus:
    name: str
    pairs: list[Pair] = field(default_factory=list)
    skipped: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """Line numbers by reason."""

    def summary(self) -> str:
        report = [f"{self.name}: {len(self.pairs):,} pairs"]
        for reason, lines in self.skipped.items():
            shown = ", ".join(map(str, lines[:_LINE_NUMBERS_SHOWN]))
            more = ", ..." if len(lines) > _LINE_NUMBERS_SHOWN else ""
            noun = "lines" if len(lines) > 1 else "line"
            report.append(f"  skipped {len(lines):,}, {reason}: {noun} {shown}{more}")
        return "\n".join(report)


def read_corpus(files: Sequence[str | Path], layout: Layout | None = None) -> Corpus:
    """Read one table, or a source file and a target file. Zero pairs is an error."""
    layout = layout or Layout()
    paths = [Path(file) for file in files]
    corpus = Corpus(" and ".join(map(str, paths)))
    if len(paths) > 2:
        raise InputError(f"a corpus is one file or two, not {corpus.name}")
    quoted = False
    if len(paths) == 2:
        rows = _parallel_rows(paths, layout.encoding)
    else:
        quoted = paths[0].suffix.lower() == ".csv" or layout.delimiter in ("comma", "semicolon")
        rows = _table_rows(paths[0], layout, quoted)

    sample = list(islice(rows, tables.SAMPLE_ROWS))
    width, _ = tables.usual_width(sample)
    header_line, names = _find_header(sample, width, layout, quoted)
    body = [row for row in sample if row[0] > header_line]
    source, target = _choose_columns(names, body, layout, corpus.name)
    width, last = max(width, len(names)), max(source, target)

    for line, cells in chain(sample, rows):
        pair = (clean(cells[source]), clean(cells[target])) if len(cells) > last else None
        if not (pair and pair[0]) and not "".join(cells).strip():
            reason = "blank"
        elif line <= header_line:
            reason = "header" if line == header_line else "title"
        elif pair is None:
            reason = "too few columns"
        elif not (pair[0] and pair[1]):
            reason = "one side is blank"
        elif quoted and "".join(cells[width:]).strip():
            reason = "more cells than the other rows (an unquoted delimiter?)"
        elif len(pair[0]) > MAX_CHARACTERS or len(pair[1]) > MAX_CHARACTERS:
            reason = f"longer than {MAX_CHARACTERS:,} characters"
        else:
            corpus.pairs.append(pair)
            continue
        corpus.skipped[reason].append(line)

    if not corpus.pairs:
        raise InputError(
            f"no sentence pairs in {corpus.summary()}\nA corpus is a text file with a tab between "
            "the sides (see --delimiter and --columns), a .csv file, or two parallel files"
        )
    return corpus


def clean(sentence: str) -> str:
    # A tab or LF gets here from a parallel file or a quoted cell, and would break a row of output.
    sentence = sentence.strip().replace("\r\n", " ").replace("\n", " ").replace("\t", " ")
    return unicodedata.normalize("NFC", sentence)


def _parallel_rows(paths: list[Path], encoding: str) -> Iterator[Row]:
    sources, targets = (read_lines(path, encoding) for path in paths)
    common = min(len(sources), len(targets))
    if any(line.strip() for line in sources[common:] + targets[common:]):
        raise InputError(
            f"{paths[0]} has {len(sources):,} lines but {paths[1]} has {len(targets):,}: "
            "parallel files need one line each for every pair"
        )
    return enumerate(zip(sources, targets, strict=False), 1)


def _table_rows(path: Path, layout: Layout, quoted: bool) -> Iterator[Row]:
    lines = read_lines(path, layout.encoding)
    delimiter = tables.DELIMITERS.get(layout.delimiter or "")
    if quoted and lines and lines[0].strip() in ("sep=,", "sep=;"):  # Excel's own hint
        delimiter, lines[0] = delimiter or lines[0].strip()[-1], ""
    if not (quoted or delimiter) and tables.every_cell_is_quoted(lines):
        raise InputError(
            f"every cell of {path} is in quotes, which tab-separated text would keep: rename it to "
            ".csv to remove them, or give --delimiter tab to keep them"
        )
    delimiter = delimiter or (tables.csv_delimiter(lines, path) if quoted else "\t")
    return tables.split_rows(lines, delimiter, quoted, path)


def _find_header(sample: list[Row], width: int, layout: Layout, quoted: bool) -> Row:
    """The row that names the columns, or line 0. Only titles may stand above it."""
    if layout.header is False:
        return 0, []
    candidates = [(line, cells) for line, cells in sample if sum(map(_filled, cells)) > 1]
    wanted = {column.casefold() for column in layout.columns or () if not column.isdecimal()}
    for index, (line, cells) in enumerate(candidates[:_TITLE_LINES]):
        names = [clean(cell).casefold() for cell in cells]
        if len({names[column] for column in tables.named_columns(names)}) > 1:
            return line, names
        if wanted and wanted <= set(names):
            return line, names
        if len(cells) == width and layout.header:
            return line, names
        # In a CSV file, a title with a comma in it has the look of a pair.
        if len(cells) == width and (index or not quoted):
            break
    return 0, []


def _filled(cell: str) -> bool:
    return bool(cell.strip())


def _choose_columns(
    names: Sequence[str], body: list[Row], layout: Layout, file: str
) -> tuple[int, int]:
    if layout.columns:
        source, target = (_column_index(column, names, file) for column in layout.columns)
        if source == target:
            raise InputError(f"--columns names column {source + 1} twice")
        return source, target
    advice = "say which two columns hold source and target, as in --columns 2,3"
    named = tables.named_columns(names)
    if (len(named) > 1 and named[:2] != [0, 1]) or list(names[:2]) == ["target", "source"]:
        raise InputError(f"{file} has the columns {', '.join(names)}: {advice}")
    wide = [cells for _, cells in body if sum(map(_filled, cells[2:]))]
    for column in (0, 1) if 2 * len(wide) > len(body) else ():
        wordless = sum(not any(map(str.isalpha, cells[column])) for cells in wide)
        if 2 * wordless > len(wide):
            raise InputError(f"column {column + 1} of {file} holds no sentences: {advice}")
    return 0, 1


def _column_index(column: str, names: Sequence[str], file: str) -> int:
    if column.isdecimal() and int(column) > 0:
        return int(column) - 1
    if column.casefold() not in names:
        raise InputError(
            f"{file} has no column {column!r}: give a header's name or a number from 1"
        )
    return names.index(column.casefold())


def references_by_source(pairs: Sequence[Pair]) -> dict[str, list[str]]:
    references = defaultdict(list)
    for source, target in pairs:
        references[source].append(target)
    return references


def hold_out(pairs: Sequence[Pair], most: int, seed: int) -> tuple[list[Pair], list[Pair]]:
    """Split off the pairs of one source sentence in twenty, and of `most` sentences at most.

    Many sources have several translations, so a split by row would leak.
    """
    keys = [" ".join(source.casefold().split()) for source, _ in pairs]
    distinct = list(dict.fromkeys(keys))
    held = set(random.Random(seed).sample(distinct, min(most, len(distinct) // 20)))
    return (
        [pair for pair, key in zip(pairs, keys, strict=True) if key not in held],
        [pair for pair, key in zip(pairs, keys, strict=True) if key in held],
    )
