"""Reading a log into evenly sampled columns of numbers."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pandas import DataFrame

from jaxchaos.cli.logs.columns import ColumnParser
from jaxchaos.cli.logs.numbers import DECIMAL_MARKS, make_number_parser, select_decimal_mark
from jaxchaos.cli.logs.sampling import SamplingGrid, find_sampling_grid
from jaxchaos.cli.logs.table import MAX_ROWS, LogTable
from jaxchaos.cli.logs.timestamps import convert_to_seconds, make_timestamp_parsers

_MAX_UNTIMED_FRACTION = 0.05  # Of the rows. These are skipped, which leaves gaps.
_MIN_REPORTED_INTERVAL_ERROR = 0.02
_NUMBER_ERROR = (
    "is not a finite number in the format of the lines above: correct it or, if it marks a missing "
    "value, pass it to --missing"
)
_TIME_ERROR = (
    "is not a number, a date or a time of day in the format of the lines above: correct it, or "
    "pass --dt instead of --time"
)


class LogFormat(NamedTuple):
    """The command's options for what a file may leave ambiguous. None infers a value."""

    decimal: str | None = None  # A key of `DECIMAL_MARKS`.
    date_order: str | None = None
    missing: Sequence[str] = ()


class Log(NamedTuple):
    values: DataFrame  # One row per sampling interval, with NaN in gaps.
    dt: float | None  # None without a time column.
    has_timestamps: bool  # If so, `dt` is in seconds.
    notes: list[str]  # Messages about skipped rows and inexact times.


def read_log(
    path: Path,
    names: Sequence[str],
    time_name: str | None = None,
    log_format: LogFormat = LogFormat(),  # noqa: B008 (It is immutable.)
) -> Log:
    """Read the columns `names`, and align them to the sampling grid of the column `time_name`.

    Raises:
        ValueError: If the file is malformed or ambiguous. The message names the line and the cause.
    """
    try:
        return _read_log(path, names, time_name, log_format)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8 CSV ({error})") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_log(
    path: Path, names: Sequence[str], time_name: str | None, log_format: LogFormat
) -> Log:
    table = LogTable(path, [*names] if time_name is None else [*names, time_name])
    columns, line_numbers = _parse_columns(table, names, time_name, log_format)
    if len(line_numbers) < 2:
        message = (
            f"too few rows: the header on line {table.header.line_number} is followed by "
            f"{len(line_numbers)} of data"
        )
        raise ValueError("; ".join([message, *_describe_skipped_rows(table)]))
    values = np.column_stack(
        [
            column.get_values(select_decimal_mark(column, columns, table.header.delimiter))
            for column in columns[: len(names)]
        ]
    )
    for text in log_format.missing:  # So that -9999 also matches -9999.0.
        with contextlib.suppress(ValueError):
            values[values == float(text)] = np.nan
    for name, is_empty in zip(names, np.isnan(values).all(0), strict=True):
        if is_empty:
            raise ValueError(f"column {name!r} has no values")
    if time_name is None:
        return Log(
            DataFrame(values, columns=list(names)), None, False, _describe_skipped_rows(table)
        )

    time_column = columns[-1]
    time_formats = _select_time_formats(columns, table.header.delimiter)
    is_kept = _select_timed_rows(
        time_column.get_values(time_formats[0]), values, line_numbers, table.skipped_lines
    )
    grid = _select_grid(time_column, time_formats, is_kept, line_numbers[is_kept])
    if (row_count := grid.row_indices.max() + 1) > MAX_ROWS:
        raise ValueError(f"the log has {row_count:,} rows with its gaps; the limit is {MAX_ROWS:,}")
    aligned_values = np.full((row_count, len(names)), np.nan)
    aligned_values[grid.row_indices] = values[is_kept]
    has_timestamps = time_formats[0] not in DECIMAL_MARKS
    frame = DataFrame(aligned_values, columns=list(names))
    notes = _describe_skipped_rows(table)
    if grid.rms_interval_error > _MIN_REPORTED_INTERVAL_ERROR:
        notes.append(
            f"the intervals vary by {grid.rms_interval_error:.0%} of dt (RMS), which is treated as "
            "an error of the times: if the sampling itself is uneven, resample the log"
        )
    return Log(frame, grid.dt, has_timestamps, notes)


def _describe_skipped_rows(table: LogTable) -> list[str]:
    return [
        f"skipped the {kind} row on line {lines[0]}"
        if len(lines) == 1
        else f"skipped {len(lines):,} {kind} rows, first on line {lines[0]}"
        for kind, lines in table.skipped_lines.items()
    ]


def _parse_columns(
    table: LogTable, names: Sequence[str], time_name: str | None, log_format: LogFormat
) -> tuple[list[ColumnParser], np.ndarray]:
    """Return the parsed columns, with the time column last, and each row's line number."""
    number_parsers = {
        key: make_number_parser(mark)
        for key, mark in DECIMAL_MARKS.items()
        if log_format.decimal in (None, key)
    }
    columns = [ColumnParser(x, number_parsers, log_format.missing, _NUMBER_ERROR) for x in names]
    if time_name is not None:
        time_parsers = make_timestamp_parsers(log_format.date_order) | number_parsers
        columns.append(ColumnParser(time_name, time_parsers, (), _TIME_ERROR))
    line_numbers = [np.empty(0, int)]
    for chunk in table.read_chunks():
        line_numbers.append(chunk.index.to_numpy(int))
        for column, label in zip(columns, chunk, strict=True):
            column.add_chunk(chunk[label])
    return columns, np.concatenate(line_numbers)


def _select_time_formats(columns: Sequence[ColumnParser], delimiter: str | None) -> list[str]:
    """Return the formats of the last of `columns`. There are several only for the date order."""
    formats = columns[-1].formats
    if formats[0] in DECIMAL_MARKS:
        return [select_decimal_mark(columns[-1], columns, delimiter)]
    return [key for key in formats if key.endswith("-first")] or formats[:1]


def _select_timed_rows(
    times: np.ndarray,
    values: np.ndarray,
    line_numbers: np.ndarray,
    skipped_lines: dict[str, list[int]],
) -> np.ndarray:
    """Return a mask of the rows that have a time, and are not copies of the previous row."""
    has_time = ~np.isnan(times)
    untimed_lines = line_numbers[~has_time & ~np.isnan(values).all(1)]
    if len(untimed_lines) > _MAX_UNTIMED_FRACTION * len(times) or has_time.sum() < 2:
        raise ValueError(
            f"{np.sum(~has_time):,} of {len(times):,} rows have no time, first on line "
            f"{line_numbers[~has_time][0]}: fill them in, or pass --dt instead of --time"
        )
    is_equal = (values[1:] == values[:-1]) | (np.isnan(values[1:]) & np.isnan(values[:-1]))
    is_duplicate = np.append(False, (times[1:] == times[:-1]) & is_equal.all(1))
    for kind, lines in (("untimed", untimed_lines), ("duplicate", line_numbers[is_duplicate])):
        if len(lines):
            skipped_lines[kind] = lines.tolist()
    if np.sum(is_kept := has_time & ~is_duplicate) < 2:
        raise ValueError("too few rows: all are copies of the first")
    return is_kept


def _select_grid(
    column: ColumnParser, formats: Sequence[str], is_kept: np.ndarray, line_numbers: np.ndarray
) -> SamplingGrid:
    """Return the grid with the fewest gaps, because a wrong date order adds one at midnight."""
    grids, errors = [], []
    for key in formats:
        times = column.get_values(key)[is_kept]
        if key not in DECIMAL_MARKS:
            times = convert_to_seconds(times, key)
        try:
            grids.append(find_sampling_grid(times, line_numbers))
        except ValueError as error:
            errors.append((np.ptp(times), f"column {column.name!r}: {error}"))
    if not grids:
        raise ValueError(min(errors)[1])
    best, *others = sorted(grids, key=SamplingGrid.count_gaps)
    for other in others:
        is_same = other.dt == best.dt and np.array_equal(other.row_indices, best.row_indices)
        if other.count_gaps() == best.count_gaps() and not is_same:
            raise ValueError(
                f"{column.describe_ambiguity()}: pass --date-order with one of {', '.join(formats)}"
            )
    return best
