"""Generated corpora."""

import datetime
import random

from seq2seq.text import Pair

_MONTHS = "January February March April May June July August September October November December"
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_DATE_FORMS = [
    "{month} {day}, {year}",
    "{day} {month} {year}",
    "{weekday}, {month} {day}, {year}",
    "{weekday:.3} {day} {month:.3} {year}",
    "{day:02}.{number:02}.{year}",
    "{number}/{day}/{year}",
    "{day:02}-{month:.3}-{year}",
]
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"


def dates(count: int) -> list[Pair]:
    """Different days from 1900 to 2049, in seven spellings, to ISO form."""
    generator, pairs = random.Random(0), []
    for offset in generator.sample(range(150 * 365), count):
        date = datetime.date(1900, 1, 1) + datetime.timedelta(offset)
        text = generator.choice(_DATE_FORMS).format(
            day=date.day,
            number=date.month,
            year=date.year,
            month=_MONTHS.split()[date.month - 1],
            weekday=_WEEKDAYS.split()[date.weekday()],
        )
        pairs.append((text, date.isoformat()))
    return pairs


def _in_words(number: int) -> list[str]:
    for size, name in ((1000, "thousand"), (100, "hundred")):
        if number >= size:
            return [*_in_words(number // size), name, *_in_words(number % size)]
    if number >= 20:
        return [_TENS.split()[number // 10 - 2], *_in_words(number % 10)]
    return [_UNITS.split()[number]] if number else []


def numbers(count: int) -> list[Pair]:
    """Different numbers below 10,000, from digits to English words."""
    return [
        (str(n), " ".join(_in_words(n))) for n in random.Random(0).sample(range(1, 10_000), count)
    ]
