"""A line as sentences, and their translations as one line."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, pairwise

import langcodes
import regex
from sentencex import segment

from seq2seq.text.header import language_tag
from seq2seq.text.placeholders import PLACEHOLDER

_TAKE_NO_SPACE = ("。", "！", "？", "」", "』", "\n")
_CLOSERS, _OPENERS = r"""(?:["'”’»)\]]|</\w+>)*""", r"""(?:["'“„‘«(\[¿¡]|<\w+>)*"""
_POSSIBLE_END = regex.compile(
    rf"(?P<last>[\w.]{{0,20}}[.!?…]){_CLOSERS}\s+(?={_OPENERS}(?P<next>\p{{Lu}}\w{{0,20}}))"
    r"|[。！？](?=\w)"
)
_NO_ABBREVIATIONS = ("me.", "OK.", "ok.")  # the splitter reads them as Maine and Oklahoma
_FULL_STOP = regex.compile(r"(?<![^\s(\"“„«])(\w{1,20})\.(?=\s|$)")
_SPACE = regex.compile(r"\s")
_NUMBER = "0"  # stands for all numbers of one or two digits, which may be ordinals
_ENDS_FOR_EACH_DOUBT = 10


def splitter_language(code: str) -> str:
    """The splitter's name for a language, such as "de" for "deu" or "de-DE"; "" if unknown."""
    return (tag := language_tag(code)) and (langcodes.get(tag).language or "")


def _key(word: str) -> str:
    return _NUMBER if word.isdigit() and len(word) <= 2 else word


def _in_doubt(key: str) -> bool:
    """Ordinals and initials take a full stop, and are followed by a capital as often as not."""
    return key == _NUMBER or (len(key) == 1 and key.isupper())


def learn_full_stops(sentences: list[str]) -> dict[str, bool]:
    """False for the corpus's abbreviations, and True for doubtful words that end its sentences."""
    inner, final = Counter[str](), Counter[str]()
    for sentence in sentences:
        for stop in _FULL_STOP.finditer(sentence):
            (final if stop.end() == len(sentence) else inner)[_key(stop[1])] += 1
    bare = Counter(word for sentence in sentences for word in sentence.split() if word in inner)
    # A row may hold two sentences, but the word between them is also seen with no full stop.
    abbreviations = (key for key in inner if inner[key] > 1 + final[key] + bare[key])
    ends = (k for k in final if _in_doubt(k) and final[k] > _ENDS_FOR_EACH_DOUBT * inner[k])
    return dict.fromkeys(abbreviations, False) | dict.fromkeys(ends, True)


def split_sentences(line: str, language: str, full_stops: Mapping[str, bool]) -> list[str]:
    """`language` selects the splitter's abbreviations, and `full_stops` overrules it."""
    language = splitter_language(language) or "en"
    parts: list[str] = []
    for part in segment(language, _SPACE.sub(" ", line)):  # it crashes on a no-break space
        parts.append(parts.pop() + part if parts and part.startswith("</") else part)
    pieces = [piece for part in parts for piece in _split_within(part, language)]
    protected = {at for match in PLACEHOLDER.finditer(line) for at in range(*match.span())[1:]}
    ends = zip(accumulate(map(len, pieces)), pairwise(pieces), strict=False)
    cuts = [
        at for at, around in ends if at not in protected and _ends_sentence(*around, full_stops)
    ]
    sentences = (line[start:end].strip() for start, end in pairwise([0, *cuts, len(line)]))
    return list(filter(None, sentences))


def _ends_sentence(before: str, after: str, full_stops: Mapping[str, bool]) -> bool:
    if not (stop := _FULL_STOP.search("".join(before.split()[-1:]))):
        return True
    key = _key(stop[1])
    # A short word before a number is most often an abbreviation, as in "vol. 7".
    return full_stops.get(key, not (_in_doubt(key) or (len(key) <= 4 and after[:1].isdigit())))


def _split_within(text: str, language: str) -> Iterator[str]:
    """The splitter keeps quotations and brackets whole, so ask it about each end without them."""
    start = 0
    for end in _POSSIBLE_END.finditer(text):
        last = end["last"]
        certain = last is None or last in _NO_ABBREVIATIONS or last.endswith("…")
        if certain or len(segment(language, f"a {last} {end['next']} a")) > 1:
            yield text[start : end.end()]
            start = end.end()
    yield text[start:]


def join_sentences(sentences: Iterable[str]) -> str:
    spaced = (text if text.endswith(_TAKE_NO_SPACE) else text + " " for text in sentences if text)
    return "".join(spaced).removesuffix(" ").replace(" \n", "\n")
