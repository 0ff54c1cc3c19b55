"""Reading the data rows of a log as text, in chunks, without the rows that hold no data."""

import collections
import functools
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas
from pandas import DataFrame

from jaxchaos.cli.logs.header import (
    MAX_HEADER_LINE,
    WHITESPACE,
    Header,
    find_header,
    is_value_like,
)

MAX_BYTES, MAX_ROWS = 4 * 10**9, 10**7

_ENCODING = "utf-8-sig"
_MAX_PREAMBLE_CHARACTERS = 10**6
_CELLS_PER_CHUNK = 10**6
_EXTRA_COLUMN_COUNT = 4  # Read beyond the header's columns, to verify that they are empty.
_MAX_UNIT_ROWS, _MAX_FOOTER_ROWS = 3, 10
_COMMENT = re.compile(r"\s*(?:#(?![A-Z/0]+[!?]?\s*$)|//|%)")  # It excludes errors such as "#N/A".
_UNUSED_DELIMITER = "\x1f"


class LogTable:
    """The requested columns of a delimited UTF-8 file.

    Attributes:
        header: The header line.
        skipped_lines: For each kind of skipped row, its line numbers. `read_chunks` fills it.
    """

    def __init__(self, path: Path, names: Sequence[str]) -> None:
        _check_size(path)
        with open(path, encoding=_ENCODING) as file:
            lines = file.read(_MAX_PREAMBLE_CHARACTERS).split("\n")
        self.path, self.header = path, find_header(lines[:MAX_HEADER_LINE], names)
        self.skipped_lines: dict[str, list[int]] = collections.defaultdict(list)

    def read_chunks(self) -> Iterator[DataFrame]:
        """Yield the requested columns as strings, indexed by line number."""
        pending_rows = None  # The end of the previous chunk, which may be the end of the file.
        for chunk in self._read_raw_chunks():
            rows = self._remove_blank_rows(chunk)
            if pending_rows is None or pending_rows.empty:
                rows = self._remove_unit_rows(rows)
            else:
                rows = pandas.concat([pending_rows, rows])
            pending_rows = rows.iloc[-2 * _MAX_FOOTER_ROWS :]
            yield self._select_columns(rows.iloc[: -2 * _MAX_FOOTER_ROWS])
        if pending_rows is not None:
            yield self._select_columns(
                self._remove_truncated_row(self._remove_footer(pending_rows))
            )

    def _read_raw_chunks(self) -> Iterator[DataFrame]:
        column_count = len(self.header.fields) + _EXTRA_COLUMN_COUNT
        with open(self.path, encoding=_ENCODING) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", pandas.errors.ParserWarning)  # About extra columns.
            for _ in range(self.header.line_number):
                file.readline()
            try:
                for chunk in pandas.read_csv(
                    file,
                    sep=self.header.delimiter or _UNUSED_DELIMITER,
                    names=range(column_count),
                    index_col=False,
                    dtype=object,
                    na_filter=False,
                    skipinitialspace=True,
                    skip_blank_lines=False,
                    chunksize=max(_CELLS_PER_CHUNK // column_count, 1),
                ):
                    yield chunk.set_axis(chunk.index + self.header.line_number + 1)
            except pandas.errors.ParserError as error:
                raise ValueError(_describe_parser_error(error, self.header)) from None

    def _skip_rows(self, rows: DataFrame, is_skipped: np.ndarray, kind: str) -> DataFrame:
        if is_skipped.any():
            self.skipped_lines[kind] += rows.index[is_skipped].tolist()
        return rows[~is_skipped]

    def _remove_blank_rows(self, rows: DataFrame) -> DataFrame:
        """Remove blank rows and comments, and empty the cells of each repeated header."""
        cells = rows.to_numpy()
        is_blank = np.array([not "".join(row).strip() for row in cells.tolist()], bool)
        rows = self._skip_rows(rows, is_blank, "blank")
        is_comment = np.array([bool(_COMMENT.match(text)) for text in rows[0].tolist()], bool)
        rows = self._skip_rows(rows, is_comment, "comment")
        index = self.header.column_indices[0]
        is_header = (rows[index].str.strip() == self.header.fields[index]).to_numpy(bool)
        if is_header.any():  # The logger restarted, so the row marks a gap.
            rows = rows.copy()
            rows.loc[is_header] = ""
        return rows

    def _remove_unit_rows(self, rows: DataFrame) -> DataFrame:
        """Remove the leading rows in which no requested cell is numeric."""
        is_unit_row = np.zeros(len(rows), bool)
        for index, cells in enumerate(rows[self.header.column_indices].values[:_MAX_UNIT_ROWS]):
            if any(map(is_value_like, cells)):
                break
            is_unit_row[index] = True
        return self._skip_rows(rows, is_unit_row, "non-numeric")

    def _remove_footer(self, rows: DataFrame) -> DataFrame:
        """Remove the final rows, such as totals, that have text in a numeric first column."""
        is_numeric = np.array([is_value_like(text) for text in rows[0]], bool)
        is_footer = ~np.logical_or.accumulate(is_numeric[::-1])[::-1]
        is_short = is_footer.sum() <= min(_MAX_FOOTER_ROWS, len(rows) / 2)
        has_footer = is_short and is_numeric[~is_footer].all()
        return self._skip_rows(rows, is_footer & has_footer, "footer")

    def _remove_truncated_row(self, rows: DataFrame) -> DataFrame:
        """Remove the last row if it has no line ending, and fewer fields than the others."""
        if len(rows) < 2 or _has_final_newline(self.path):
            return rows
        is_filled = rows.to_numpy() != ""
        field_counts = (is_filled * np.arange(1, is_filled.shape[1] + 1)).max(1)
        is_truncated = np.zeros(len(rows), bool)
        is_truncated[-1] = field_counts[-1] < field_counts[:-1].min()
        return self._skip_rows(rows, is_truncated, "truncated")

    def _select_columns(self, rows: DataFrame) -> DataFrame:
        field_count = len(self.header.fields)
        is_filled = rows.to_numpy() != ""
        for line_number in rows.index[is_filled[:, field_count:].any(1)][:1]:
            raise ValueError(_describe_extra_fields(line_number, self.header))
        if self.header.delimiter == WHITESPACE:
            for line_number in rows.index[is_filled[:, 0] & ~is_filled[:, field_count - 1]][:1]:
                raise ValueError(
                    f"line {line_number} has fewer than the header's {field_count} fields, and "
                    "spaces do not show which is missing: write nan for a missing value, and "
                    "quote a column name that contains a space"
                )
        return rows[self.header.column_indices]


def _check_size(path: Path) -> None:
    if not path.is_file():
        raise ValueError("it is not a regular file" if path.exists() else "the file does not exist")
    if (byte_count := path.stat().st_size) > MAX_BYTES:
        raise ValueError(f"the file has {byte_count:,} bytes, and the limit is {MAX_BYTES:,}")
    with open(path, "rb") as file:
        blocks = iter(functools.partial(file.read, 2**20), b"")
        line_count = sum(block.count(b"\n") or block.count(b"\r") for block in blocks)
    if line_count > MAX_ROWS + MAX_HEADER_LINE:
        raise ValueError(f"the file has {line_count:,} lines, and the limit is {MAX_ROWS:,} rows")


def _has_final_newline(path: Path) -> bool:
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() in b"\r\n"


def _describe_extra_fields(line_number: int, header: Header) -> str:
    hint = {
        ",": "if numbers contain commas, quote them or separate the fields with semicolons",
        WHITESPACE: "quote any field that contains a space",
    }.get(header.delimiter or "", "name every column")
    return f"line {line_number} has more than the header's {len(header.fields)} fields: {hint}"


def _describe_parser_error(error: Exception, header: Header) -> str:
    """Return pandas' message, with its line number counted from the start of the file."""
    if match := re.search(r"fields in line (\d+)", str(error)):
        return _describe_extra_fields(header.line_number + int(match[1]), header)
    if match := re.search(r"inside string starting at row (\d+)", str(error)):
        return f"line {header.line_number + int(match[1]) + 1} has an unclosed quotation mark"
    return str(error)
