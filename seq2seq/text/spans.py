"""The pieces of a sentence that a translator may carry over, and the words between them."""

from typing import NamedTuple

import regex

from seq2seq.text import SLOTS, placeholders

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_LETTER = rf"[[\p{{L}}\p{{M}}]--[{_UNSPACED}]]"
_ALNUM = rf"[{_LETTER}\d]"
_EMOJI = rf"""
    (?: [\#*\d]\uFE0F?\u20E3 | [\p{{Extended_Pictographic}}\p{{RI}}{SLOTS}] )
    [\p{{Extended_Pictographic}}\p{{RI}}\p{{Emoji_Modifier}}\u200D\uFE0F\U000E0020-\U000E007F]*
"""
_ADDRESS_OR_IDENTIFIER = rf"""
      `[^`]{{1,200}}` | &\#?\w+; | [$@\#][A-Za-z_]\w*
    | (?:[a-z]+://|www\.|[A-Z]:\\|(?<!\S)~?/(?=\w)) [!-~]*[A-Za-z0-9/=_]
    | [A-Za-z0-9._+-]{{1,64}} @ [A-Za-z0-9-]+ (?:\.[A-Za-z0-9-]+)+
    | (?:[A-Za-z0-9._-]{{1,64}}/){{1,9}} [A-Za-z0-9_-]+ (?:\.[a-z][a-z0-9]*)+
    | (?<!\S) --[a-z][a-z0-9-]* | [A-Z] (?:\+\+|\#)
    | [A-Za-z0-9-]{{2,64}} (?:\.[a-z][a-z0-9-]+)+ (?:/[!-~]*[A-Za-z0-9/=_])? (?!{_LETTER})
    | {_ALNUM}{{0,64}} _ [{_ALNUM}_]*
    | (?: {_LETTER}+ | \p{{Lu}}+- | \d+\p{{Ll}}+(?=\d) ) \d {_ALNUM}* (?:[-.]\d+)*
    | \d+ \p{{Lu}} {_ALNUM}*
"""
_NUMBER = r"""
      (?:\+\d+\ )? \(\d+\) \ ? \d+ (?:-\d+)*
    | (?: (?<![\w.)]) [-+−±]? \p{Sc}? \.? )? \d+ (?:[.,:/-]\d+)* (?:[eE][-+]\d+)? [¼-¾⅐-⅞]?
    | [¼-¾⅐-⅞]
"""


def _compile(markup: str, count: str, value: str, number: str) -> regex.Pattern:
    word = rf"\p{{Lu}}{_LETTER}* (?:[-'’]\p{{Lu}}{_LETTER}*)+ | {_LETTER}+ | [{_UNSPACED}]"
    groups = {
        "ornament": f"{_EMOJI} | {markup}",
        "count": count,
        "code": f"{value} | {_ADDRESS_OR_IDENTIFIER}",
        "number": number,
        "word": word,
        "symbol": r"\p{S}",
    }
    pattern = "|".join(f"(?P<{name}>{group})" for name, group in groups.items())
    return regex.compile(pattern, regex.VERBOSE | regex.V1)


SPANS = _compile(
    placeholders.MARKUP,
    placeholders.COUNT,
    rf"{placeholders.VALUE} | %\d+",
    rf"(?:{_NUMBER}) (?:\s?\p{{Sc}}(?!\s?\d))?",
)
SPANS_OF_FORMAT_2 = _compile(
    r"</?[A-Za-z][^<>]{0,200}>",
    rf"%(?:\d\$|\(\w+\))?[-+\#0]?\d*(?:\.\d+)?l{{0,2}}[diuf](?!{_LETTER})",
    rf"%(?:\d\$|\(\w+\))?-?\d*[sr@x](?!{_LETTER}) | %\d+ | [$%]?\{{\{{?[^{{}}]{{0,60}}\}}\}}?",
    _NUMBER,
)
WORDS = regex.compile(rf"{_LETTER}+", regex.V1)
UNSPACED_LETTER = regex.compile(f"[{_UNSPACED}]")


class Span(NamedTuple):
    start: int
    end: int
    kind: str


def find_whole(text: str, target: str, taken: list[tuple[int, int]]) -> tuple[int, int] | None:
    """The first free place where `text` is not part of a longer word or number."""

    def runs_on(inside: str, outside: str) -> bool:
        digits = inside.isdigit() and outside.isdigit()
        return digits or bool(WORDS.fullmatch(inside + outside) and outside)

    start = target.find(text)
    while start >= 0:
        end = start + len(text)
        free = all(end <= left or right <= start for left, right in taken)
        before, after = target[start - 1 : start], target[end : end + 1]
        if free and not runs_on(text[0], before) and not runs_on(text[-1], after):
            return start, end
        start = target.find(text, start + 1)
    return None
