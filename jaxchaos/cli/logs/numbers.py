"""Parsing numbers with either decimal mark, and with thousands separators."""

import math
import re
from collections.abc import Sequence

from jaxchaos.cli.logs.columns import CellParser, ColumnParser

DECIMAL_MARKS = {"point": ".", "comma": ","}

_BOOLEANS = {"true": 1.0, "false": 0.0, "on": 1.0, "off": 0.0}
_GROUP_SEPARATORS = " '\u00a0\u2009\u202f\u2019"  # Spaces and apostrophes.


def make_number_parser(decimal_mark: str) -> CellParser:
    """Return a parser for `decimal_mark`, for which the other mark separates groups of 3 digits."""
    other_mark = ".,".replace(decimal_mark, "")
    separators = _GROUP_SEPARATORS + other_mark
    grouped_digits = rf"[1-9]\d{{0,2}}(?:[{separators}]\d{{3}})+"
    pattern = re.compile(
        rf"[-+\u2212]?(?:\d*(?:[{decimal_mark}]\d*)?(?:[eEdD][-+\u2212]?\d+)?"
        rf"|{grouped_digits}(?:[{decimal_mark}]\d*)?)"
    )
    plain_pattern = re.compile(rf"-?\d+(?:[{decimal_mark}]\d*)?(?:[eE][-+]?\d+)?", re.ASCII)
    replacements = {decimal_mark: ".", "\u2212": "-", "d": "e", "D": "e"}
    translation = str.maketrans(dict.fromkeys(separators, "") | replacements)

    def parse_formatted_number(text: str) -> float:
        if pattern.fullmatch(text):
            return float(text.translate(translation))
        if text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
        raise ValueError(text)

    def parse_number(text: str) -> float:
        if plain_pattern.fullmatch(text):  # The usual case, which is several times faster.
            value = float(text.replace(decimal_mark, "."))
        else:
            value = parse_formatted_number(text)
        if not math.isfinite(value):
            raise ValueError(text)
        return value

    return parse_number


def select_decimal_mark(
    column: ColumnParser, all_columns: Sequence[ColumnParser], delimiter: str | None
) -> str:
    """Return the key in `DECIMAL_MARKS` of a numeric column.

    If all its cells are like "1.234", which both marks fit, the other columns decide.

    Raises:
        ValueError: If they do not.
    """
    if len(column.formats) == 1 or not column.ambiguous_cell:
        return column.formats[0]
    known_marks = {x.formats[0] for x in all_columns if len(x.formats) == 1} & DECIMAL_MARKS.keys()
    if len(known_marks) == 1:
        return known_marks.pop()
    # Locales that group digits with points delimit fields with semicolons or tabs.
    if "," not in column.ambiguous_cell[1] and delimiter not in (";", "\t"):
        return "point"
    raise ValueError(
        f"{column.describe_ambiguity()}, because its separator may mark decimals or thousands: "
        "pass --decimal point or --decimal comma"
    )
