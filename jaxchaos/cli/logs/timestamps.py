"""Parsing timestamps, times of day and durations into microseconds, which float64 holds exactly."""

import datetime
import functools
import re

import numpy as np

from jaxchaos.cli.logs.columns import CellParser

MICROSECONDS_PER_SECOND = 10**6

_UNAMBIGUOUS_DATE_FORMATS = (
    *("%Y %m %d", "%Y %b %d"),
    *("%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%B %d %Y"),
)
_DATE_FORMATS_BY_ORDER = {
    "day-first": ("%d %m %Y", "%d %m %y"),
    "month-first": ("%m %d %Y", "%m %d %y"),
    "year-first": ("%y %m %d",),
}
# The seconds after which each format without a date returns to zero.
_CLOCK_PERIODS = {"time of day": 86_400, "minutes and seconds": 3600}

_EPOCH = datetime.datetime(1970, 1, 1)
_CLOCK = re.compile(
    r"(?P<hours>\d+):(?P<minutes>[0-5]?\d)"
    r"(?::(?P<seconds>[0-5]?\d)(?:[.,](?P<fraction>\d+)|:(?P<milliseconds>\d{1,3}))?)?"
    r"\s*(?:(?P<meridiem>[ap])\.?m\.?)?"
    r"\s*(?:[a-z]{1,5})?\s*(?:(?P<sign>[-+])(?P<zone_hours>\d\d?):?(?P<zone_minutes>\d\d)?)?",
    re.IGNORECASE,
)
_CLOCK_START = re.compile(r"(?<!\d)\d\d?:\d")
_COMPACT_TIMESTAMP = re.compile(r"((?:19|20)\d\d[01]\d[0-3]\d)[T_ ]?(\d{6}(?:[.,]\d+)?Z?)?")
_MINUTES_AND_SECONDS = re.compile(r"(\d+):([0-5]\d(?:[.,]\d+)?)")


def make_timestamp_parsers(date_order: str | None) -> dict[str, CellParser]:
    """Return the parser of each timestamp format, for `date_order` or, with None, all orders."""
    parsers: dict[str, CellParser] = {
        order: functools.partial(_parse_timestamp, date_formats)
        for order, date_formats in _DATE_FORMATS_BY_ORDER.items()
        if date_order in (None, order)
    }
    return {
        "ISO 8601": _parse_iso_timestamp,
        "unambiguous date": functools.partial(_parse_timestamp, _UNAMBIGUOUS_DATE_FORMATS),
        **parsers,
        "time of day": _parse_clock,
        "minutes and seconds": _parse_minutes_and_seconds,
    }


def convert_to_seconds(microseconds: np.ndarray, key: str) -> np.ndarray:
    """Return the seconds since the first row, continuing past midnight if `key` has no date."""
    seconds = (microseconds - microseconds[:1]) / MICROSECONDS_PER_SECOND
    if (period := _CLOCK_PERIODS.get(key)) and len(seconds) > 1:
        intervals = np.diff(seconds)
        direction = -1 if np.median(intervals) < 0 else 1
        seconds[1:] += direction * period * np.cumsum(direction * intervals < -period / 2)
    return seconds


def _parse_iso_timestamp(text: str) -> float:
    if match := _COMPACT_TIMESTAMP.fullmatch(text):
        text = "T".join(filter(None, match.groups()))
    elif text[4:5] != "-":  # `fromisoformat` would accept some plain numbers.
        raise ValueError(text)
    timestamp = datetime.datetime.fromisoformat(text)
    offset = timestamp.utcoffset() or datetime.timedelta()
    return (timestamp.replace(tzinfo=None) - _EPOCH - offset) / datetime.timedelta(microseconds=1)


def _parse_timestamp(date_formats: tuple[str, ...], text: str) -> float:
    """Parse a date in one of `date_formats`, and an optional time of day."""
    if not (match := _CLOCK_START.search(text)):
        return _parse_date(date_formats, text)
    return _parse_date(date_formats, text[: match.start()]) + _parse_clock(text[match.start() :])


@functools.lru_cache(maxsize=64)
def _parse_date(date_formats: tuple[str, ...], text: str) -> float:
    if match := re.fullmatch(r"(\d+) days?,? *", text):  # A duration, as pandas writes it.
        return int(match[1]) * 86_400.0 * MICROSECONDS_PER_SECOND
    fields = " ".join(re.findall(r"\d+|[A-Za-z]{3,}", text))
    for date_format in date_formats:
        try:
            date = datetime.datetime.strptime(fields, date_format)
        except ValueError:
            continue
        return (date - _EPOCH) / datetime.timedelta(microseconds=1)
    raise ValueError(text)


def _parse_clock(text: str) -> float:
    """Parse hours and minutes, with optional seconds, AM or PM, and time zone."""
    if not (match := _CLOCK.fullmatch(text)):
        raise ValueError(text)
    hours = int(match["hours"])
    if match["meridiem"]:
        hours = hours % 12 + 12 * (match["meridiem"].lower() == "p")
    if hours > 24 and not match["seconds"]:  # The fields are minutes and seconds.
        raise ValueError(text)
    offset = 60 * int(match["zone_hours"] or 0) + int(match["zone_minutes"] or 0)
    minutes = 60 * hours + int(match["minutes"]) + (offset if match["sign"] == "-" else -offset)
    fraction = float(f"0.{match['fraction'] or 0}") + int(match["milliseconds"] or 0) / 1000
    return (60 * minutes + int(match["seconds"] or 0) + fraction) * MICROSECONDS_PER_SECOND


def _parse_minutes_and_seconds(text: str) -> float:
    """Parse "59:59.9", which is how a spreadsheet displays a timestamp with a fraction."""
    if not (match := _MINUTES_AND_SECONDS.fullmatch(text)):
        raise ValueError(text)
    return (60 * int(match[1]) + float(match[2].replace(",", "."))) * MICROSECONDS_PER_SECOND
