"""The corpus reader: sentence pairs from a table or two parallel files, and what it left out."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from seq2seq.messages import InputError
from seq2seq.text import MAX_SENTENCE, Pair, clean, files, is_text, tables
from seq2seq.text.columns import Columns, joined
from seq2seq.text.formats import READERS
from seq2seq.text.tables import Layout, Table

Pairs = str | Path | Iterable[Pair]
"""A corpus file, or the pairs themselves."""

_LINE_NUMBERS_SHOWN = 10
_PAIRS_SHOWN = 3


@dataclass
class Corpus:
    name: str
    pairs: list[Pair] = field(default_factory=list)
    skipped: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    """Line numbers by reason."""
    sides: str = ""
    """Which columns were taken, in words."""
    columns: tuple[str, str] | None = None
    """The --columns that it was read with, which a model remembers."""
    lines: dict[str, int] = field(default_factory=dict)
    """The first line that has each source."""
    language: str = ""
    """The source's, if the file names it."""

    def __iter__(self) -> Iterator[Pair]:
        return iter(self.pairs)

    def summary(self) -> str:
        report = [f"{self.name}: {len(self.pairs):,} pairs{self.sides}"]
        for reason, lines in self.skipped.items():
            shown = ", ".join(map(str, lines[:_LINE_NUMBERS_SHOWN]))
            more = ", ..." if len(lines) > _LINE_NUMBERS_SHOWN else ""
            noun = "lines" if len(lines) > 1 else "line"
            report.append(f"  skipped {len(lines):,}, {reason}: {noun} {shown}{more}")
        return "\n".join(report)

    def first_pairs(self) -> str:
        return "\n".join(f"  {source} => {target}" for source, target in self.pairs[:_PAIRS_SHOWN])


def read_corpus(
    paths: str | Path | Sequence[str | Path],
    layout: Layout | None = None,
    longest: int = MAX_SENTENCE,
    remembered: tuple[str, str] | None = None,
) -> Corpus:
    """Read one table, or a source file and a target file. Zero pairs is an error.

    `remembered` is a model's --columns, taken if the layout names none and the table has them.
    """
    paths = [paths] if isinstance(paths, str | Path) else paths
    layout, name = layout or Layout(), " and ".join(map(str, paths))
    if len(paths) not in (1, 2):
        raise InputError(f"a corpus is one file or two, not {name}")
    if layout.columns and len(layout.columns) != 2:
        raise InputError("--columns takes a source and a target, as in 2,1 or 1+3,2")
    remembered = remembered if len(paths) == 1 else None
    table, columns = read_table(paths, replace(layout, columns=layout.columns or remembered))
    given = layout.columns or (remembered if remembered and columns.has(remembered) else None)
    source, target = map(columns.find, given) if given else columns.choose()
    if len({*source, *target}) < len(source + target):
        raise InputError("--columns names a column twice")
    columns.check_formats(source + target)
    corpus = Corpus(name)
    if len(paths) == 1:
        corpus.columns = given
        corpus.language = named.language if (named := columns.names.get(source[0])) else ""
        corpus.sides = f", from column {columns.label(source)} to {columns.label(target)}"
    last, previous, seen = max(source + target), 0, set[Pair]()
    for line, cells in table.rows:
        if line <= columns.header_line and "".join(cells).strip():
            corpus.skipped["header" if line == columns.header_line else "title"].append(line)
        elif columns.header_line and cells == columns.header:
            corpus.skipped["header"].append(line)
        elif table.even and "".join(cells[columns.width :]).strip():
            corpus.skipped["more cells than the other rows (an unquoted delimiter?)"].append(line)
        elif len(cells) <= last:
            corpus.skipped["too few columns" if "".join(cells).strip() else "blank"].append(line)
        else:
            pair = joined(cells, source), joined(cells, target)
            if line != previous:  # the rows of one TMX unit may differ in other columns alone
                previous, seen = line, set()
            if pair not in seen:
                seen.add(pair)
                _add(corpus, line, *pair, longest)
    return _filled(corpus)


def as_corpus(
    pairs: Pairs, longest: int = MAX_SENTENCE, remembered: tuple[str, str] | None = None
) -> Corpus:
    """What Python passes, under the same rules as a file's rows."""
    if isinstance(pairs, str | Path):
        return read_corpus([pairs], None, longest, remembered)
    corpus = Corpus("the given pairs", columns=pairs.columns if isinstance(pairs, Corpus) else None)
    for number, pair in enumerate(pairs, 1):
        _add(corpus, number, *checked_pair(pair), longest)
    if isinstance(pairs, Corpus):
        corpus.language = pairs.language
        corpus.lines = {source: pairs.lines.get(source, n) for source, n in corpus.lines.items()}
    return _filled(corpus)


def checked_pair(pair: Pair) -> Pair:
    if not isinstance(pair, tuple | list) or [isinstance(side, str) for side in pair] != [True] * 2:
        raise TypeError(f"a pair is two strings, not {pair!r:.100}")
    return pair


def _add(corpus: Corpus, line: int, source: str, target: str, longest: int) -> None:
    source, target = clean(source), clean(target)
    if len(source) > longest or len(target) > longest:
        reason = f"longer than {longest:,} characters"
    elif not is_text(source + target):
        reason = "NUL or half a character (if the file is UTF-16, give --encoding)"
    elif not (source and target):
        reason = "one side is blank" if source or target else "blank"
    else:
        corpus.lines.setdefault(source, line)
        return corpus.pairs.append((source, target))
    corpus.skipped[reason].append(line)


def _filled(corpus: Corpus) -> Corpus:
    if not corpus.pairs:
        raise InputError(
            f"no sentence pairs in {corpus.summary()}\nA corpus is a text file with a tab between "
            "the sides (see --delimiter and --columns), a .csv, .json, .jsonl, .tmx or .xlsx "
            "file, or two parallel files"
        )
    return corpus


def read_table(paths: Sequence[str | Path], layout: Layout) -> tuple[Table, Columns]:
    if len(paths) == 2:
        table = _parallel_table(Path(paths[0]), Path(paths[1]), layout.encoding)
    else:
        budget = files.Budget(path := Path(paths[0]))
        stream, suffix = files.unpacked(path, budget)
        with stream:
            if suffix in READERS:
                table = READERS[suffix](stream, budget, layout)
            else:
                lines = files.read_lines(stream, str(path), layout.encoding)
                table = tables.delimited(lines, budget, suffix == ".csv", layout)
    return table, Columns(table, layout, " and ".join(map(str, paths)))


def _parallel_table(source: Path, target: Path, encoding: str) -> Table:
    sources, targets = _sentences(source, encoding), _sentences(target, encoding)
    common = min(len(sources), len(targets))
    if any(line.strip() for line in sources[common:] + targets[common:]):
        raise InputError(
            f"{source} has {len(sources):,} lines but {target} has {len(targets):,}: "
            "parallel files need one line each for every pair"
        )
    return Table([(line + 1, [sources[line], targets[line]]) for line in range(common)])


def _sentences(path: Path, encoding: str) -> list[str]:
    stream, suffix = files.unpacked(path, files.Budget(path))
    with stream:
        lines = [] if suffix in READERS else files.read_lines(stream, str(path), encoding)
    if suffix in READERS or tables.is_table(lines, suffix):
        raise InputError(
            f"{path} is a table, but two files stand for source and target, a sentence a line. "
            "To train on two corpora, join them into one file"
        )
    return lines


def references_by_source(pairs: Iterable[Pair]) -> dict[str, list[str]]:
    references = defaultdict(list)
    for source, target in pairs:
        references[source].append(target)
    return references


def hold_out(pairs: Sequence[Pair], most: int, seed: int) -> tuple[list[Pair], list[Pair]]:
    """Split off the pairs of one source sentence in twenty, and of `most` sentences at most.

    Many sources have several translations, so a split by row would leak. A pair that repeats
    far more than the others is a frequent word or phrase, which the model must not miss.
    """
    keys = [" ".join(source.casefold().split()) for source, _ in pairs]
    distinct = list(dict.fromkeys(keys))
    held = set(random.Random(seed).sample(distinct, min(most, len(distinct) // 20)))
    repeats = Counter(zip(keys, (target for _, target in pairs), strict=True))
    usual = median(repeats.values())
    held -= {key for (key, _), count in repeats.items() if count > 2 * usual}
    return (
        [pair for pair, key in zip(pairs, keys, strict=True) if key not in held],
        [pair for pair, key in zip(pairs, keys, strict=True) if key in held],
    )
