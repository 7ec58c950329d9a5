"""Which row of a table names its columns, and what the names say."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from seq2seq.messages import InputError, note
from seq2seq.text import clean
from seq2seq.text.tables import Layout, Row, column_parts

try:
    import langcodes
except ModuleNotFoundError:  # the textbook's part runs without the extra
    langcodes = None  # type: ignore[assignment]

_TITLE_ROWS, _LONGEST_NAME = 10, 40
_ROLES = {
    "source": "source src original input instruction question prompt front lemma msgid quelle "
    "origen 原文",
    "target": "target tgt trg reference ref hypothesis hyp prediction translation translated "
    "output answer completion back form msgstr cible traduction ziel übersetzung destino "
    "traducción 译文",
}
_ROLE_OF = {word: role for role, words in _ROLES.items() for word in words.split()}
_FILLER = re.compile(r"(text|sentence|phrase|word|term|language|string|segment|content)s?")
_STOCK_HEADER = re.compile(r"text,label|word,pronunciation|(column|sentence|text)[ _]?1,\1[ _]?2")


class Name(NamedTuple):
    """What a header's cell says: "source" or "target", a language's tag, both, or just "text"."""

    role: str = ""
    language: str = ""
    is_code: bool = False
    """Most short words are also some language's code."""

    def tags(self) -> list[str]:
        """The tags that cover this language. The first is the language and its script alone."""
        if not self.language:
            return [""]
        full = langcodes.get(self.language).maximize()
        return [f"{full.language}-{full.script}", self.language, *full.broader_tags()]


@lru_cache(4096)
def language_tag(text: str) -> str:
    """The standard spelling of a language tag, or "" if `text` is none."""
    return langcodes.standardize_tag(text, macro=True) if langcodes.tag_is_valid(text) else ""


def _could_be_name(cell: str) -> bool:
    return 0 < len(cell) <= _LONGEST_NAME and not cell.endswith((".", "!", "?", "。"))


@lru_cache(4096)
def read_name(cell: str) -> Name | None:
    if not _could_be_name(cell := cell.strip(' "#:\r')):
        return None
    words = re.split(r"[\s_/.-]", re.sub("(?<=[a-z])(?=[A-Z])", " ", cell).casefold())
    role = next((_ROLE_OF[key] for word in words if (key := word.strip("()")) in _ROLE_OF), "")
    words = " ".join(words).partition("(")[0].split()
    rest = [word for word in words if word not in _ROLE_OF and not _FILLER.fullmatch(word)]
    if not rest or not langcodes:
        return Name(role) if words and not rest else None
    if tag := language_tag(cell if rest == words else "-".join(rest)):  # as in text_en
        return Name(role, tag, cell.isalpha() and rest == words)
    try:
        return Name(role, str(langcodes.find(" ".join(rest)))) if len(rest) <= 2 else None
    except (LookupError, ValueError):  # lummi_sentence names a column, if no known language
        return Name() if "_" in cell and rest != words and not role else None


def read_names(cells: Sequence[str]) -> dict[int, Name]:
    """The cells that are names, by column, if there are at least two that differ."""
    names = {column: name for column, cell in enumerate(cells) if (name := read_name(cell))}
    # "Yes" and "oui" are both codes of languages that next to nobody writes.
    common = {column: name for column, name in names.items() if _is_common(name.language)}
    if len(common) > 1 or not any(name.language == "en" for name in common.values()):
        names = common
    return names if len({name[:2] for name in names.values()}) > 1 else {}


def _is_common(tag: str) -> bool:
    language = tag.partition("-")[0]
    return len(language) in (0, 2) or langcodes.Language.make(language).speaking_population() > 0


def find_header(rows: list[Row], width: int, layout: Layout, file: str) -> Row:
    """The row that names the columns, or line 0. Only titles stand above it."""
    if layout.header is False:
        return 0, []
    parts = [part for side in layout.columns or () for part in column_parts(side)]
    wanted = {part.casefold() for part in parts if not part.isdecimal()}
    head = [row for row in rows[:1000] if sum(bool(cell.strip()) for cell in row[1]) > 1]
    first_full = next((line for line, cells in head if len(cells) >= width), 0)
    above_phrases = 2 * sum(" " in "".join(map(str.strip, c[:2])) for _, c in head) > len(head)
    top = head[:_TITLE_ROWS]
    for line, cells in top:
        titles = [clean(cell).casefold() for cell in cells]
        start = ",".join([*filter(None, titles)][:2])  # pandas leaves its index unnamed
        stock = _STOCK_HEADER.fullmatch(start) or (start == "0,1" and above_phrases)
        if (wanted and wanted <= set(titles)) or (stock and line == first_full):
            return line, cells
        names, others = read_names(cells), [other for _, other in top if other != cells]
        # A name that other rows repeat is a label of each pair.
        if not names or any(row[c : c + 1] == cells[c : c + 1] for row in others for c in names):
            continue
        certain = any(not name.is_code or name.language == "en" for name in names.values())
        certain |= above_phrases and not any(cells[column].istitle() for column in names)
        on_top = line <= first_full
        if (certain and on_top) or ((certain or on_top) and layout.header):
            return line, cells
        if certain or on_top:
            raise InputError(
                f"{file}, line {line} ({', '.join(map(clean, cells))}) may name the columns or "
                "be a pair: give --header or --no-header"
            )
    line, cells = next((row for row in head if row[0] == first_full), (0, []))
    if layout.header:
        return line, cells
    if sum(_could_be_name(cell.strip()) for cell in cells) > 1 and not langcodes:
        note(f"{file}, line {line} is read as a pair: language names need the extra 'translate'")
    return 0, []
