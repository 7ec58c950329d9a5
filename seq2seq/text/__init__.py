"""From files to sentence pairs, and from sentences to token numbers. Nothing here needs torch."""

import re
import unicodedata

Pair = tuple[str, str]

# Token numbers that every tokeniser reserves, in the textbook's order.
UNK, PAD, BOS, EOS = range(4)
RESERVED = ("<unk>", "<pad>", "<bos>", "<eos>")

# Stand-ins for copied text: Unicode keeps these code points for a program's internal use.
NAME_SLOTS, NUMBER_SLOTS = "\ufdd0\ufdd1\ufdd2\ufdd3", "\ufdd4\ufdd5\ufdd6\ufdd7"
OFFER_SLOTS = "\ufdd8\ufdd9\ufdda\ufddb\ufddc\ufddd"
SLOTS = NAME_SLOTS + NUMBER_SLOTS + OFFER_SLOTS

MAX_SENTENCE = 2000
"""The most characters that a model reads at once."""
MAX_PARAGRAPH = 20_000
"""The most characters in a line that is translated sentence by sentence."""

_NO_TEXT = re.compile("[\0\ud800-\udfff]")
_LONG_RUN = re.compile(r"([^\w\s]{32})")


def clean(sentence: str) -> str:
    # A tab or LF gets here from a parallel file or a quoted cell, and would break a row of output.
    sentence = sentence.strip().replace("\r\n", " ").replace("\n", " ").replace("\t", " ")
    if unicodedata.is_normalized("NFC", sentence):
        return sentence
    # Ordering a run of combining marks takes quadratic time. No language has runs this long.
    return "".join(unicodedata.normalize("NFC", part) for part in _LONG_RUN.split(sentence))


def is_text(text: str) -> bool:
    """False for NUL, and for half a surrogate pair, which JSON and Python can both spell."""
    return not _NO_TEXT.search(text)


def sample(items: list, most: int = 1000) -> list:
    """Evenly spaced items, since corpora are often sorted."""
    return items[:: -(-len(items) // most) or 1]
