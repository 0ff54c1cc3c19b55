"""Parsing of a map in plain text, MovingAI or delimited (CSV) format into rows of characters."""

import csv
import itertools
import re
from collections.abc import Collection, Mapping, Sequence

MAX_CELLS = 4_000_000
MAX_CHARACTERS = 8 * MAX_CELLS
SPACE = " "  # Also represents an empty cell.
HEADER_PATTERN = re.compile(r"\s*(type|height|width)\s+(\S+)\s*", re.IGNORECASE)

Lines = dict[int, str]  # Keyed by line number, from 1.


def split_lines(text: str | Sequence[str]) -> Lines:
    """Split a map into numbered lines.

    Common indentation is removed only if `text` looks like a triple-quoted block. Otherwise leading
    spaces may be floor cells.
    """
    is_list = isinstance(text, list | tuple) and all(isinstance(row, str) for row in text)
    text = "\n".join(row.rstrip("\r\n") for row in text) if is_list else text
    if not isinstance(text, str):
        raise TypeError(f"a map must be text or a list of strings, not {type(text).__name__}")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"the map is too long: the limit is {MAX_CHARACTERS:,} characters")
    lines = re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))
    indent = min((len(x) - len(x.lstrip()) for x in lines if x.strip()), default=0)
    ends_with_indent = set(lines[-1]) == {SPACE} and len(lines[-1]) <= indent
    if not is_list and (ends_with_indent or not lines[0]):
        lines = [line[indent:] for line in lines]
    return dict(enumerate(lines, 1))


def split_header(lines: Lines) -> tuple[dict[str, str], Lines]:
    """Return the MovingAI header, which is empty if there is none, and the lines after it."""
    header: dict[str, str] = {}
    for number, line in _remove_empty_lines(lines).items():
        if match := HEADER_PATTERN.fullmatch(line):
            header[match[1].lower()] = match[2]
        elif not header:
            break
        elif line.strip().lower() == "map":
            return header, {n: row for n, row in lines.items() if n > number}
        else:
            raise ValueError(f"line {number}: expected type, height, width or map in the header")
    return header, {} if header else lines


def parse_rows(
    lines: Lines, characters: Collection[str], floor_characters: Collection[str]
) -> list[str]:
    """Return rows of equal length, of `characters` in either case and `SPACE` for an empty cell."""
    text = "".join(lines.values())
    delimiters = [x for x in "\t;," if x in text and x not in characters]
    delimiter = max(delimiters, key=text.count, default="")
    table = _parse_delimited(lines, delimiter) if delimiter else {}
    if _is_single_column(table):  # One map row per CSV field, or rows indented by tabs.
        lines = {number: line.strip(f'"{delimiter}') for number, line in lines.items()}
        table, delimiter = {}, ""
    cells = table or {number: re.sub(r"\s", SPACE, line) for number, line in lines.items()}
    _check_characters(cells, characters)
    rows = {number: "".join(row) for number, row in cells.items()}
    if not (nonempty_rows := _remove_empty_lines(rows)):
        raise ValueError("the map is empty")
    if SPACE in characters or _uses_space_as_floor(
        nonempty_rows.values(), floor_characters, is_delimited=bool(table)
    ):
        # An empty line may be a row of tabs or spaces that an editor stripped, but not of commas.
        return _pad_rows([row for row in rows.values() if row or not delimiter.strip()])
    return _remove_spaces(nonempty_rows)


def _remove_empty_lines(lines: Lines) -> Lines:
    return {number: line for number, line in lines.items() if line.strip()}


def _parse_delimited(lines: Lines, delimiter: str) -> Mapping[int, Sequence[str]]:
    table = {}
    for number, line in lines.items():
        try:
            cells = next(
                csv.reader([line.strip(SPACE)], delimiter=delimiter, skipinitialspace=True)
            )
        except csv.Error as error:
            raise ValueError(f"line {number} cannot be parsed as CSV: {error}") from None
        table[number] = [cell.strip() or SPACE for cell in cells]
    return table


def _is_single_column(table: Mapping[int, Sequence[str]]) -> bool:
    """Return whether each line has at most one non-empty field, which holds an entire map row."""
    rows = [[cell for cell in cells if cell != SPACE] for cells in table.values()]
    return all(len(row) < 2 for row in rows) and any(len(row[0]) > 1 for row in rows if row)


def _uses_space_as_floor(
    rows: Collection[str], floor_characters: Collection[str], is_delimited: bool
) -> bool:
    """Return whether spaces are floor cells, as opposed to margins or column separators."""
    has_floor_character = any(
        x in row or x.swapcase() in row for x in floor_characters for row in rows
    )
    if is_delimited:
        left = min(len(row) - len(row.lstrip()) for row in rows)
        right = max(len(row.rstrip()) for row in rows)
        return not has_floor_character or any(SPACE in row[left:right] for row in rows)
    if has_floor_character:
        return False
    # Separators are single spaces, in the same columns of every row.
    patterns = [re.sub(r"\S", "x", row.rstrip()) for row in rows]
    longest = max(patterns, key=len)
    return "x  " in longest or not all(map(longest.startswith, patterns))


def _remove_spaces(lines: Lines) -> list[str]:
    """Return the rows of a map in which spaces are not cells."""
    line_by_gap = {end - start: start for start, end in itertools.pairwise(lines)}
    if len(line_by_gap) > 1:  # Uniform double spacing is valid. One gap may separate two maps.
        number = line_by_gap[max(line_by_gap)] + 1
        raise ValueError(f"line {number} is blank, in the middle of the map")
    rows = [line.replace(SPACE, "") for line in lines.values()]
    for number, row in zip(lines, rows, strict=True):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"line {number} has {len(row)} cells, but line {min(lines)} has {len(rows[0])}: "
                "all rows must have the same length"
            )
    _check_size(len(rows), len(rows[0]))
    return rows


def _pad_rows(lines: list[str]) -> list[str]:
    """Return the rows of a map in which spaces are cells.

    A trailing column of spaces is kept only if every non-empty row has it.
    """
    rows = "\n".join(lines).strip("\n").split("\n")
    width = max(min(len(row) for row in rows if row), *(len(row.rstrip()) for row in rows))
    _check_size(len(rows), width)
    return [row.ljust(width)[:width] for row in rows]


def _check_size(height: int, width: int) -> None:
    if height * width > MAX_CELLS:
        raise ValueError(f"the map has {height} x {width} cells; the limit is {MAX_CELLS:,}")


def _check_characters(rows: Mapping[int, Sequence[str]], characters: Collection[str]) -> None:
    """Raise `ValueError` at the first cell that is neither empty nor one of `characters`."""
    valid = {*characters, *(x.swapcase() for x in characters if len(x.swapcase()) == 1), SPACE}
    invalid_cells = {number: set(row) - valid for number, row in rows.items() if set(row) - {SPACE}}
    if (number := next(filter(invalid_cells.get, invalid_cells), None)) is None:
        return
    invalid_in_line, invalid_in_last_line = (
        set("".join(invalid_cells[n])) - valid for n in (number, max(invalid_cells))
    )
    if number == min(invalid_cells) and len(invalid_in_line) > 1 and not invalid_in_last_line:
        raise ValueError(
            f"line {number} looks like a title or a heading: remove it, so that the map "
            f"starts with its first row. The valid characters are {' '.join(characters)}"
        )
    column, cell = next((i, x) for i, x in enumerate(rows[number], 1) if x not in valid)
    if len(cell) > 1:
        raise ValueError(
            f"line {number}, column {column}: a cell must contain at most one character, "
            f"not {cell[:40]!r}"
        )
    raise ValueError(
        f"line {number}, column {column}: unknown character {cell!r}. "
        f"The valid characters are {' '.join(characters)}; pass a legend to use others"
    )
