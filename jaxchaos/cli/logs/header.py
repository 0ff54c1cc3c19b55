"""Finding a log's header line, its delimiter and the requested columns."""

import csv
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxchaos.core.components import suggest_name

WHITESPACE = r"\s+"
MAX_HEADER_LINE = 1000

_DELIMITERS = (",", ";", "\t", "|", WHITESPACE)
_MAX_METADATA_LINES = 50  # A line with the column names is metadata if a header follows this soon.
_COMMENT_PREFIX = re.compile(r"^\s*(?:#|%|//)+\s*(?=[\w\"])")
_QUOTED_TEXT = re.compile(r'"[^"]*"')
_STRONGER_DELIMITER = re.compile(r";|[^,\s]\t+[^,\s]")
_UNIT_SUFFIX = re.compile(r"\s*(?:\(.*\)|\[.*\])$")
# The lookahead excludes units such as "1/s".
_VALUE_START = re.compile(r"[-+\u2212(]?[.,]?\d(?!/[^\W\d])|(?:true|false|on|off)$", re.IGNORECASE)


class Header(NamedTuple):
    line_number: int  # From 1.
    delimiter: str | None  # None if the file has one column.
    fields: list[str]
    column_indices: list[int]  # Of the requested names.


def is_value_like(text: str) -> bool:
    """Return whether the cell `text` starts as a number, a timestamp or a boolean does."""
    return bool(_VALUE_START.match(text.strip()))


def find_header(lines: Sequence[str], names: Sequence[str]) -> Header:
    """Return the line among `lines` that has a field for each of `names`.

    Raises:
        ValueError: If no line has them all, or if a name matches several columns.
    """
    candidates: list[Header] = []
    for line_number, line in enumerate(lines, 1):
        if candidates and line_number > candidates[-1].line_number + _MAX_METADATA_LINES:
            break
        for delimiter in _DELIMITERS:
            fields = _split_line(line, delimiter)
            if all(_find_columns(name, fields) for name in names):
                if not candidates or fields != candidates[-1].fields:
                    candidates.append(Header(line_number, delimiter, fields, []))
                break
    if not candidates:
        raise ValueError(_describe_missing_columns(lines, names))
    # A title may contain the names as words, so a line with a true delimiter takes precedence.
    header = max(candidates, key=lambda x: (x.delimiter != WHITESPACE, x.line_number))
    column_indices: list[int] = []
    for name in names:
        index, *other_indices = _find_columns(name, header.fields)
        if other_indices:
            raise ValueError(
                f"{name!r} matches both column {index + 1} ({header.fields[index]!r}) and column "
                f"{other_indices[0] + 1} ({header.fields[other_indices[0]]!r}) on line "
                f"{header.line_number}: give the columns distinct names"
            )
        if index in column_indices:
            raise ValueError(
                f"column {header.fields[index]!r} is given twice in --outputs, --inputs and --time"
            )
        column_indices.append(index)
    header = header._replace(column_indices=column_indices)
    return header if len(header.fields) > 1 else header._replace(delimiter=None)


def _split_line(line: str, delimiter: str) -> list[str]:
    line = _COMMENT_PREFIX.sub("", line)  # numpy.savetxt writes the header as a comment.
    if delimiter == "," and _STRONGER_DELIMITER.search(_QUOTED_TEXT.sub("", line.strip())):
        return []  # As in "y, V;u, A", whose rows would split at their decimal commas.
    if delimiter == WHITESPACE:
        line, delimiter = " ".join(line.split()), " "
    try:
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # A field exceeds the csv module's size limit.
        return []
    return [field.strip() for field in fields]


def _normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _remove_unit(name: str) -> str:
    return _UNIT_SUFFIX.sub("", _normalize_name(name)[:200])


def _find_columns(name: str, fields: Sequence[str]) -> list[int]:
    """Return the indices of the fields equal to `name`: exactly, or ignoring case, or a unit."""
    comparisons: list[tuple[str, Callable[[str], str]]] = [
        (name, str),
        (_normalize_name(name), _normalize_name),
        (_normalize_name(name), _remove_unit),
    ]
    for key, transform in comparisons:
        if indices := [index for index, field in enumerate(fields) if transform(field) == key]:
            return indices
    return []


def _describe_missing_columns(lines: Sequence[str], names: Sequence[str]) -> str:
    """Return the error message for the line that most resembles a header."""
    if not any(line.strip() for line in lines):
        return "the file is empty"
    rankings = []
    for line_number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            fields = [field for field in _split_line(line, delimiter) if field]
            if fields and not any(map(is_value_like, fields)):
                missing_names = [name for name in names if not _find_columns(name, fields)]
                field_count = len(fields) if delimiter != WHITESPACE else min(len(fields), 1.5)
                rank = len(missing_names), -field_count, line_number
                rankings.append((rank, missing_names[0], fields))
    if not rankings:
        return (
            f"none of the first {MAX_HEADER_LINE:,} lines is a header: add a line that names the "
            f"columns, including {', '.join(map(repr, names))}"
        )
    (*_, line_number), name, fields = min(rankings)
    hint = suggest_name(name, [field[:40] for field in fields[:40]])
    return f"the header on line {line_number} has no column {name!r}: {hint}"
