"""The syntax of what a program reads in a message: placeholders, escapes, tags and links.

The patterns are for the `regex` package in verbose mode.
"""

import regex

_ARGUMENT = r"(?:\d+\$ | \(\w+\) | <\w+>)"
_SIZE = r"(?:\d+ | \*(?:\d+\$)?)"
# printf up to its conversion: argument, flags, width, precision and length. Java's flags are
# among them. After a number, as in "50%off" and "5 % a year", the sign means per cent.
_PRINTF = rf"""
    (?: (?<!(?<!%)\b\d+)% | %(?=\w\b) ) {_ARGUMENT}? [-+\#0',(<]*
    (?: (?<!\d\ ?%)\ (?=[\d.]*l*[dif]\b) )? {_SIZE}? (?:\.{_SIZE}?)? (?:hh|ll|I32|I64|[hlLqjzt])?
"""
_VARIABLE = r"%[A-Za-z_]\w+%(?![A-Za-z%])"
_BRACES = r"\{[^{}]*+\}"
for _ in range(4):  # ICU nests a plural in a select, with two levels for each
    _BRACES = rf"\{{(?:[^{{}}]++|{_BRACES})*+\}}"

COUNT = rf"(?!{_VARIABLE}) {_PRINTF} [diufFeEgG]"
"""What a program replaces by a number."""
VALUE = rf"""
    {_VARIABLE} | %% | {_PRINTF} [A-Za-z@] | [$%\#]?{_BRACES} | \$\(\w+\)
    | (?<![^\s("'\[]) :[a-z_]\w+
"""
"""What it replaces by any text."""
_TAG = r"""
    </?(?: [A-Za-z][^<>]{0,200} | \d+/? )>
    | !?\[ (?=[^\[\]]*\]\() | \]\( (?:[^()]|\([^()]*\))*+ \)
"""
MARKUP = rf"""{_TAG} | \\(?: u\p{{AHex}}{{4}} | x\p{{AHex}}{{2}} | [0-7]{{1,3}} | [abefnrtv\\"] )"""
"""Tags, the two ends of a Markdown link, and escapes."""

PLACEHOLDER = regex.compile(f"{VALUE} | {MARKUP}", regex.VERBOSE)
_ORDERED = regex.compile(
    rf"(?!{_VARIABLE} | %{_ARGUMENT}) {_PRINTF} [A-Za-z@] | \{{(?:[:!][^{{}}]*)?\}} | {_TAG}",
    regex.VERBOSE,
)


def ordered(text: str) -> list[str]:
    """What must keep its order: arguments with no number or name, and tags, which must nest."""
    return [found for found in PLACEHOLDER.findall(text) if _ORDERED.fullmatch(found)]
