"""The plots of a fitted model against its data."""

import numpy as np
import pytest
from logged_system import DT, INPUT_NAMES, LOG, OUTPUT_NAMES, fit_driven_model
from matplotlib.figure import Figure

from jaxchaos.plot.forecasts import compare_attractor, compare_forecast

OUTPUTS, INPUTS = LOG[OUTPUT_NAMES], LOG[INPUT_NAMES]


def draw_plot(function, outputs=OUTPUTS, inputs=INPUTS, **options):
    return function(fit_driven_model(), outputs, inputs, ax=Figure().subplots(), **options)


def test_forecast_is_aligned_with_the_rows_that_it_predicts():
    ax = draw_plot(compare_forecast, LOG, LOG, column="flow", level=0.8)
    measured, predicted = (line.get_xydata() for line in ax.lines[:2])
    np.testing.assert_array_equal(measured[-200:, 1], OUTPUTS["flow"][400:])
    np.testing.assert_array_equal(predicted[:, 0], DT * np.arange(1, 201))
    np.testing.assert_allclose(predicted, measured[-200:], atol=0.02)
    low, high = fit_driven_model().forecast_interval(OUTPUTS[:400], inputs=INPUTS, level=0.8)
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == (low[:, 1].min(), high[:, 1].max())
    assert ax.get_legend().texts[-1].get_text() == "80% interval"


def test_forecast_does_not_read_the_rows_that_it_predicts():
    outputs = OUTPUTS.to_numpy().copy()
    outputs[400:] = 0
    lines = [draw_plot(compare_forecast, x).lines[1].get_ydata() for x in (OUTPUTS, outputs)]
    np.testing.assert_array_equal(*lines)


def test_attractor_follows_the_driven_data_and_keeps_names_as_text():
    ax = draw_plot(compare_attractor)
    measured, predicted = (line.get_xydata() for line in ax.lines)
    np.testing.assert_array_equal(measured, OUTPUTS[300:])
    np.testing.assert_allclose(predicted, measured, atol=0.03)
    assert (ax.get_xlabel(), ax.get_ylabel()) == (r"\$level\$", "flow")


def test_one_column_is_delay_embedded_at_its_decorrelation_lag():
    outputs = OUTPUTS.assign(flow=np.sin(2 * np.pi * np.arange(len(LOG)) / 25))
    ax = draw_plot(compare_attractor, outputs, columns="flow")
    delay = 4  # The first lag at which cos(2 pi lag / 25) < 1 - 1/e.
    np.testing.assert_array_equal(ax.lines[0].get_xdata(), outputs["flow"][300:-delay])
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), outputs["flow"][300 + delay :])
    assert ax.get_xlabel() == "flow(t \N{MINUS SIGN} 2)"


def test_missing_rows_interrupt_only_the_measured_line():
    log = LOG.copy()
    log.iloc[500] = np.nan
    measured, predicted = (x.get_ydata() for x in draw_plot(compare_forecast, log, log).lines[:2])
    assert (np.isnan(measured).sum(), np.isnan(predicted).sum()) == (1, 0)


def test_leading_gap_is_not_used_as_history():
    log = LOG.copy()
    log.iloc[:400] = np.nan
    measured, predicted = (x.get_xydata() for x in draw_plot(compare_attractor, log, log).lines)
    np.testing.assert_array_equal(measured, OUTPUTS[500:])
    np.testing.assert_allclose(predicted, measured, atol=0.03)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (compare_forecast, {"steps": 600}, "steps must be at least 1 and at most 599"),
        (compare_forecast, {"column": "flwo"}, "column cannot be 'flwo': did you mean 'flow'"),
        (compare_forecast, {"column": 2}, "column must be at least 0 and at most 1"),
        (
            compare_forecast,
            {"inputs": INPUTS[1:]},
            "inputs must have the 600 rows of outputs, not 599",
        ),
        (compare_attractor, {"columns": [0, 1, 0]}, "columns must have one or two outputs"),
        (compare_attractor, {"delay": 3}, "delay=3 applies to one output"),
    ],
)
def test_invalid_argument_is_rejected(function, options, message):
    with pytest.raises(ValueError, match=message):
        draw_plot(function, **options)
