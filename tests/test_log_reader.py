"""Reading logs as loggers and spreadsheets save them."""

import datetime
import re

import numpy as np
import pandas
import pytest
from hypothesis import given, strategies

from jaxchaos.cli.logs import table
from jaxchaos.cli.logs.numbers import make_number_parser
from jaxchaos.cli.logs.reader import LogFormat, read_log
from jaxchaos.cli.logs.sampling import MAX_GAP_ROWS, find_sampling_grid

ROW_COUNT = 80
INDICES = np.arange(ROW_COUNT)
VALUES = np.column_stack([np.round(1500 * np.sin(INDICES), 2), INDICES * 7 % 5 - 2])
HEADER = "t,y,u,note"
ROWS = [f"{0.05 * index:.2f},{y:.2f},{u:.0f},ok" for index, (y, u) in enumerate(VALUES)]


def join_lines(*lines):
    return "\n".join(lines) + "\n"


def replace_row(index, row):
    return join_lines(HEADER, *ROWS[:index], row, *ROWS[index + 1 :])


def group_thousands(text, separator):
    return re.sub(r"(\d)(\d{3}[.,]\d\d)(?=;)", rf"\1{separator}\2", text)


def format_with_times(times):
    rows = [f"{time};{y};{u}" for time, (y, u) in zip(times, VALUES, strict=True)]
    return join_lines("t;y;u", *rows)


def make_timestamps(start, seconds):
    start = datetime.datetime.fromisoformat(start)
    return [start + datetime.timedelta(seconds=seconds * index) for index in range(ROW_COUNT)]


CLEAN = join_lines(HEADER, *ROWS)
SEMICOLONS = CLEAN.replace(",", ";")
DECIMAL_COMMAS = SEMICOLONS.replace(".", ",")
EQUIVALENT_TEXTS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "savetxt": "# " + CLEAN.replace(",", "   "),
    "decimal commas": "sep=;\n" + DECIMAL_COMMAS,
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', DECIMAL_COMMAS).replace(";", ","),
    "thousands commas": group_thousands(SEMICOLONS, ","),
    "thousands points": group_thousands(DECIMAL_COMMAS, "."),
    "thousands spaces": group_thousands(DECIMAL_COMMAS, "\u00a0"),
    "minus signs": CLEAN.replace("-", "\u2212"),
    "title with the names": 'Log of y and u against t at 5" depth\n\n' + CLEAN,
    "metadata with the names": "Channels,t,y,u\nGain,1,2,5\n" + CLEAN,
    "units row": join_lines(HEADER, "", "s,m/s2,1/min,", *ROWS),
    "units in the header": join_lines("T (s), Y [mV] ,u[%],note", *ROWS),
    "blank rows and comments": join_lines(HEADER, *ROWS[:9], "", " ", ",,,", "# a, b", *ROWS[9:]),
    "trailing delimiters": join_lines(HEADER, *(f"{row}," for row in ROWS)),
    "omitted last fields": CLEAN.replace(",ok", ""),
    "multi-line note": CLEAN.replace("ok", '"a,\nb"', 1),
    "repeated header": join_lines(HEADER, *ROWS[:9], HEADER, *ROWS[9:]),
    "duplicate row": join_lines(HEADER, *ROWS[:9], *ROWS[8:]),
    "descending": join_lines(HEADER, *ROWS[::-1]),
    "totals": join_lines(HEADER, *ROWS, "", "Total,5,7,", "End of log"),
    "truncated": CLEAN + "4.00,-14",
    "other duplicate names": CLEAN.replace("note", "note,note").replace("ok", "a,b"),
    "exact case first": CLEAN.replace("note", "Y"),
}
INVALID_TEXTS = {
    "the file is empty": "\n",
    "too few rows: the header on line 1 is followed by 0": HEADER,
    "none of the first 1,000 lines is a header": join_lines(*ROWS),
    "line 2 has no column 'u': choose from t, y, force": "A title\n" + CLEAN.replace("u", "force"),
    r"'y' matches both column 2 \('y'\) and column 4": CLEAN.replace("note", "y"),
    "line 2 has more than the header's 4 fields: if numbers contain": CLEAN.replace(".", ","),
    "line 7 has more than the header's 4 fields": replace_row(5, ROWS[5] + ",1" * 9),
    "line 7 has an unclosed quotation mark": replace_row(5, '0.25,1,1,"a'),
    "line 7 has fewer than the header's 4": replace_row(5, "0.25,1,ok").replace(",", " "),
    "line 7, column 'y': 'OVER' is not a finite number": replace_row(5, "0.25,OVER,1,ok"),
    "line 7, column 'y': '1e999' is not": replace_row(5, "0.25,1e999,1,ok"),
    "line 7, column 'y': '1,5' is not": replace_row(5, '0.25,"1,5",1,ok'),
    "line 7, column 't': 'noon' is not a number, a date": replace_row(5, "noon,1,1,ok"),
    "column 'u' has no values": re.sub(r",-?\d,ok", ",,ok", CLEAN),
    "line 7 repeats the time of line 6": replace_row(5, "0.20,1,1,ok"),
    "out of order on line 7": replace_row(5, "0.00,1,1,ok"),
    "72 of 80 rows have no time, first on line 3": format_with_times(
        ["" if index % 10 else index for index in INDICES]
    ),
    "uneven: the interval ranges from 1 .line 3. to 157 .line 81.": format_with_times(INDICES**2),
    "pass --dt instead of --time .the mean interval is 0.2405": format_with_times(INDICES // 4),
}


@pytest.fixture
def read_text(tmp_path):
    def read(text, names=("y", "u"), time_name="t", **log_format):
        (tmp_path / "log.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_log(tmp_path / "log.csv", names, time_name, LogFormat(**log_format))

    return read


@pytest.mark.parametrize("name", EQUIVALENT_TEXTS)
def test_equivalent_file_gives_the_clean_values(read_text, name):
    log = read_text(EQUIVALENT_TEXTS[name])
    np.testing.assert_array_equal(log.values, VALUES)
    assert (list(log.values), log.dt, log.has_timestamps) == (["y", "u"], 0.05, False)


@pytest.mark.parametrize("message", INVALID_TEXTS)
def test_invalid_file_is_rejected_with_its_cause(read_text, message):
    with pytest.raises(ValueError, match=f"log.csv: .*{message}"):
        read_text(INVALID_TEXTS[message])


def test_chunk_boundaries_do_not_change_values_or_line_numbers(read_text, monkeypatch):
    monkeypatch.setattr(table, "_CELLS_PER_CHUNK", 8 * 27)
    log = read_text(join_lines(HEADER, "s,V,V,", *ROWS[:40], "", *ROWS[40:], "Total,1,1,"))
    np.testing.assert_array_equal(log.values, VALUES)
    skipped_lines = {"non-numeric": 2, "blank": 43, "footer": 84}
    assert log.notes == [f"skipped the {kind} row on line {x}" for kind, x in skipped_lines.items()]
    for index in (26, 27, 28):
        with pytest.raises(ValueError, match=f"line {index + 2} has more than"):
            read_text(replace_row(index, ROWS[index] + ",1" * 9))


def test_other_encodings_and_oversized_files_are_rejected(read_text, monkeypatch):
    for encoding in ("utf-16", "cp1252"):
        with pytest.raises(ValueError, match="is not UTF-8 text: save it as UTF-8"):
            read_text(replace_row(70, ROWS[70] + "°").encode(encoding))
    monkeypatch.setattr(table, "MAX_ROWS", 10)
    with pytest.raises(ValueError, match="2,000 lines, and the limit is 10 rows"):
        read_text("1\n" * 2000)
    monkeypatch.setattr(table, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="12 bytes, and the limit is 10"):
        read_text("1\n" * 6)


def test_column_cannot_have_two_roles(read_text):
    with pytest.raises(ValueError, match="column 'y' is given twice"):
        read_text(CLEAN, ["y", "Y"])


@pytest.mark.parametrize("text", ["", "NaN", "n/a", "#DIV/0!", "OVER", "-9999.0"])
def test_missing_value_is_a_gap(read_text, text):
    log = read_text(replace_row(5, f"0.25,{text},1,ok"), missing=["over", "-9999"])
    assert np.argwhere(np.isnan(log.values)).tolist() == [[5, 0]]


@pytest.mark.parametrize("row", ["", "n/a,1,1,ok"])
def test_missing_or_untimed_row_is_a_gap(read_text, row):
    expected = np.where(INDICES[:, None] == 5, np.nan, VALUES)
    np.testing.assert_array_equal(read_text(replace_row(5, row)).values, expected)


@pytest.mark.parametrize("name", ["blank rows and comments", "totals", "truncated"])
def test_rows_without_data_are_skipped_without_a_time_column(read_text, name):
    log = read_text(EQUIVALENT_TEXTS[name], time_name=None)
    np.testing.assert_array_equal(log.values, VALUES)
    assert log.dt is None


def test_single_column_may_have_decimal_commas_or_booleans(read_text):
    assert read_text("y\n1,5\n-2,25\n", ["y"], None).values["y"].tolist() == [1.5, -2.25]
    assert read_text("y\nTRUE\noff\nOn\nFALSE\n", ["y"], None).values["y"].tolist() == [1, 0, 1, 0]


def test_ambiguous_separator_needs_another_column_or_the_option(read_text):
    text = "t;y;u\n0;999;0,5\n1;1.234;1,5\n"
    assert read_text(text).values["y"].tolist() == [999, 1234]
    assert read_text(text, ["y"], decimal="point").values["y"].tolist() == [999, 1.234]
    assert read_text("t,y\n0,999\n1,1.234\n", ["y"]).values["y"].tolist() == [999, 1.234]
    with pytest.raises(ValueError, match="line 3, column 'y': '1.234' is ambiguous.*--decimal"):
        read_text(text, ["y"])


@given(strategies.floats(-1e15, 1e15), strategies.sampled_from(["", ",.4f", ".6E"]))
def test_number_parsers_invert_formatting(value, specification):
    text = format(value, specification)
    expected = float(text.replace(",", ""))
    assert make_number_parser(".")(text) == expected
    assert make_number_parser(",")(text.translate(str.maketrans(".,", ",."))) == expected


@pytest.mark.parametrize(
    ("template", "seconds"),
    [
        ("%Y-%m-%dT%H:%M:%S.%fZ", 0.25),
        ("%Y-%m-%d %H:%M:%S UTC", 1),
        ("%Y%m%d%H%M%S", 1),
        ("%Y/%m/%d %H:%M", 60),
        ("%d.%m.%Y %H:%M:%S,%f", 0.25),
        ("%d/%m/%y %H:%M", 60),
        ("%m/%d/%Y %I:%M:%S %p", 1800),
        ("%d-%b-%Y %H:%M:%S", 1),
        ("%m/%d/%Y", 86_400),
        ("%H:%M:%S", 1),
        ("%H:%M", 3600),
        ("%M:%S.%f", 0.25),
    ],
)
def test_timestamps_across_midnight_give_seconds(read_text, template, seconds):
    times = [x.strftime(template) for x in make_timestamps("2024-03-05 23:59:50", seconds)]
    log = read_text(format_with_times(times))
    np.testing.assert_array_equal(log.values, VALUES)
    assert (log.dt, log.has_timestamps) == (seconds, True)


@pytest.mark.parametrize("template", ["%Y-%m-%d %H:%M%z", "%d.%m.%Y %H:%M %z"])
def test_change_of_utc_offset_leaves_no_gap(read_text, template):
    zones = [datetime.timezone(datetime.timedelta(hours=2 - (x > 40))) for x in range(ROW_COUNT)]
    times = map(datetime.datetime.astimezone, make_timestamps("2024-10-27T00:20Z", 60), zones)
    log = read_text(format_with_times([time.strftime(template) for time in times]))
    assert (log.dt, len(log.values)) == (60, ROW_COUNT)


def test_jittered_times_are_reported(read_text):
    log = read_text(format_with_times(INDICES + 0.05 * (-1) ** INDICES))
    np.testing.assert_array_equal(log.values, VALUES)
    assert log.notes[0].startswith("the intervals vary by 10% of dt")


def test_comma_in_a_name_is_not_the_delimiter(read_text):
    for delimiter in ";\t":
        text = "y, V;u, A\n1,5;2,5\n3,5;4,5\n".replace(";", delimiter)
        assert read_text(text, ["y, V"], None).values["y, V"].tolist() == [1.5, 3.5]
        with pytest.raises(ValueError, match="has no column 'y'"):
            read_text(text, ["y"], None)


def test_epoch_times_keep_their_unit(read_text):
    assert read_text(format_with_times(1_709_682_600 + INDICES / 100)).dt == 0.01
    assert read_text(format_with_times(1_709_682_600_000 + 10 * INDICES)).dt == 10


def test_durations_give_seconds(read_text):
    durations = pandas.to_timedelta(86_390 + INDICES / 2, "s")
    assert read_text(format_with_times(durations)).dt == 0.5


def test_ambiguous_date_order_needs_the_option(read_text):
    times = make_timestamps("2024-03-05 09:00", 600)
    times[40:] = make_timestamps("2024-03-06 09:00", 600)[:40]
    text = format_with_times([time.strftime("%d/%m/%Y %H:%M") for time in times])
    with pytest.raises(ValueError, match="'05/03/2024 09:00' is ambiguous: pass --date-order"):
        read_text(text)
    assert len(read_text(text, date_order="day-first").values) == 144 + 40


@given(strategies.integers(0, 1000), strategies.sampled_from([0, 0.01, 0.1]))
def test_grid_survives_jitter_rounding_and_missing_rows(seed, missing_fraction):
    generator = np.random.default_rng(seed)
    indices = np.flatnonzero(generator.random(500) >= missing_fraction)
    times = np.round((indices + generator.uniform(-0.05, 0.05, len(indices))) / 30, 3)
    grid = find_sampling_grid(times, indices)
    np.testing.assert_array_equal(grid.row_indices, indices - indices[0])
    assert grid.dt == pytest.approx(1 / 30, rel=3e-3)


def test_coarse_rounding_is_not_a_gap_and_long_pause_is_shortened():
    grid = find_sampling_grid(np.round(0.015 * INDICES, 2), INDICES)
    assert (grid.count_gaps(), grid.dt) == (0, pytest.approx(0.015, rel=1e-2))
    grid = find_sampling_grid(INDICES + 1e12 * (INDICES >= 40), INDICES)
    assert (grid.dt, grid.row_indices[-1]) == (1, ROW_COUNT - 1 + MAX_GAP_ROWS)


@pytest.mark.parametrize(
    "intervals",
    [
        np.random.default_rng(0).exponential(size=500),
        np.random.default_rng(0).uniform(0.8, 1.2, 500),
        np.random.default_rng(0).integers(1, 3, 500),
        np.diff(np.arange(501) + np.random.default_rng(0).uniform(-0.4, 0.4, 501)),
        np.repeat([1, 1.1], 250),
        np.repeat([1, 2], [450, 50]),
        np.repeat([1, 0.5], [450, 50]),
    ],
)
def test_uneven_sampling_is_rejected(intervals):
    with pytest.raises(ValueError, match="the sampling is uneven"):
        find_sampling_grid(np.cumsum(intervals), np.arange(500))
