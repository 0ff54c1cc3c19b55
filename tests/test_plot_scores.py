"""Learning curves, heat maps and sensitivity plots of synthetic results with failed runs."""

import json

import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy import nan
from synthetic_results import (
    make_censored_results,
    make_results,
    make_results_with_sparse_record,
    make_results_with_unscored_run,
)

import jaxchaos as jc


def draw_curve(results, *score, **options):
    """Return the y values of the first learning curve, and the axes."""
    ax = jc.plot.learning_curves(results, *score, ax=Figure().subplots(), **options)
    return ax.lines[0].get_ydata(), ax


@pytest.mark.parametrize("failure", ["diverged", "faulted"])
def test_curve_imputes_failed_runs(failure):
    lengths = np.tile(np.arange(1.0, 9)[:, None], 4)
    lengths[0, 1:] = lengths[1:3, 2:] = lengths[3, 3:] = nan
    results = make_results(lengths, "seed episode", failure)
    np.testing.assert_array_equal(draw_curve(results)[0], [4.5, 5, nan, nan])
    np.testing.assert_array_equal(draw_curve(results, "episode_return")[0], [-4.5, -5.5, -7.5, nan])
    cumulative = results["episode_length"].cumsum("episode").assign_coords(episode=range(4))
    y, ax = draw_curve(results, cumulative, minimize=True)
    np.testing.assert_array_equal(y, [4.5, 11, 22.5, nan])
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == ax.get_ylim()[1]
    assert ax.get_legend().texts[0].get_text() == f"4 of 8 {failure}"


def test_curve_stops_where_runs_are_censored():
    np.testing.assert_array_equal(draw_curve(make_censored_results())[0], [200] * 7 + [nan] * 3)


def test_curve_legend_counts_unscored_runs():
    _, ax = draw_curve(make_results_with_unscored_run())
    assert ax.get_legend().texts[0].get_text() == "1 of 3 unscored"


def test_curve_ignores_episodes_that_a_probe_skips():
    assert draw_curve(make_results_with_sparse_record(), "sparse")[0].tolist() == [2, 5]


@pytest.mark.parametrize(
    ("time_dim", "changes", "smooth", "expected_x"),
    [
        ("episode", [7, 13], 5, [4, 6, 11, 12, 17, 19]),
        ("episode", [1, 19], 50, [0, 18, 19]),
        ("window", [70, 130], 5, [50, 70, 120, 130, 180, 200]),
        ("window", [5, 75], 5, [10, 60, 70, 80, 130, 180, 200]),  # Inside windows.
    ],
)
def test_bins_end_at_task_changes(time_dim, changes, smooth, expected_x):
    units_per_sample = 1 if time_dim == "episode" else 10
    task_index = np.searchsorted(changes, np.arange(20 * units_per_sample), side="right")
    values = task_index.reshape(1, 20, -1).mean(axis=-1)
    results = make_results(values, f"seed {time_dim}")
    if time_dim == "window":
        results["step"] = 10 * results["step"]
    results.attrs["experiment"] = json.dumps({"changes": changes, "plans": []})
    y, ax = draw_curve(results, smooth=smooth)
    assert ax.lines[0].get_xdata().tolist() == expected_x
    last_samples = np.array(expected_x) if time_dim == "episode" else np.array(expected_x) // 10 - 1
    np.testing.assert_array_equal(y, values[0, last_samples])
    # A selection keeps its bins aligned with the changes.
    y, _ = draw_curve(results.isel({time_dim: slice(3, None)}), smooth=smooth)
    assert set(y) == set(values[0, 3:])


def test_heat_map_imputes_failed_runs():
    results = make_results([[[1, 2, 3], [1, 2, nan], [1, nan, nan]]], "row column seed", "faulted")
    ax = jc.plot.heat_map(results, minimize=True, ax=Figure().subplots())
    assert ax.collections[0].get_array().tolist() == [[2, 2, None]]
    assert ax.get_legend().texts[0].get_text() == "a run faulted"


def draw_heat_map(scores, **options):
    results = make_results(np.reshape(scores, (4, 5, 1)), "tau_p tau_v seed")
    return jc.plot.heat_map(results, "episode_length", ax=Figure().subplots(), **options)


def test_heat_map_color_range_ignores_outliers_at_the_worse_end():
    scores = [*np.linspace(4, 5, 17), 300, 400, 500]
    mesh = draw_heat_map(scores, minimize=True).collections[0]
    assert np.ptp(mesh.norm(scores[:17])) > 0.4
    assert (mesh.norm.vmin, mesh.colorbar.extend) == (4, "max")
    mesh = draw_heat_map(scores, minimize=False).collections[0]
    assert (mesh.get_clim(), mesh.colorbar.extend) == ((4, 500), "neither")


@pytest.mark.parametrize(
    ("scores", "options", "expected_limits"),
    [
        (range(20), {}, (0, 19)),
        ([1] * 19 + [9], {"minimize": True}, (1, 9)),
        ([*range(19), 900], {"vmin": 2, "vmax": 800}, (2, 800)),
        ([*range(19), 900], {"vmin": 500}, (500, 900)),
        ([*range(1, 20), 900], {"norm": "log"}, (1, 900)),
    ],
)
def test_heat_map_keeps_explicit_limits_and_zero_mad_ranges(scores, options, expected_limits):
    assert draw_heat_map(scores, **options).collections[0].get_clim() == expected_limits


def test_axis_labels_keep_user_names_unchanged():
    ax = draw_heat_map(range(20))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("tau_v", "tau_p")
    results = make_results(np.ones((2, 3)), "tau_p seed").rename(episode_return="x_max")
    ax = jc.plot.sensitivity(results, "tau_p", "x_max", ax=Figure().subplots())
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("tau_p", "x_max")


def test_sensitivity_shows_the_intervals_of_summary():
    lengths = np.arange(18.0).reshape(3, 6)
    lengths[2, :4] = nan
    results = make_results(lengths, "rate seed", rate=[0.1, 0.001, 1])
    ax = jc.plot.sensitivity(results, minimize=True, ax=Figure().subplots())
    np.testing.assert_array_equal(ax.lines[0].get_data(), [[0.001, 0.1, 1], [8.5, 2.5, nan]])
    bars, failure_markers = ax.collections
    top = ax.get_ylim()[1]
    assert [bar[:, 1].tolist() for bar in bars.get_segments()] == [[6, 11], [0, 5], [16, top]]
    assert (failure_markers.get_offsets().tolist(), ax.get_xscale()) == ([[1, top]], "log")
    assert ax.get_legend().get_title().get_text() == "median of 6 seeds, 95% interval"


def test_plots_of_a_point_list_use_its_fields():
    fields = {"a": ("point", [3, 1, 2]), "$b": ("point", ["x", "y", "$z$"])}
    results = make_results(np.arange(6).reshape(3, 2, 1), "point seed episode")
    results = results.assign_coords(fields)
    scatter = jc.plot.heat_map(results, x="a", ax=Figure().subplots()).collections[0]
    assert scatter.get_offsets().tolist() == [[3, 0], [1, 1], [2, 2]]
    assert scatter.get_array().tolist() == [0.5, 2.5, 4.5]
    ax = jc.plot.sensitivity(results, "$b", ax=Figure().subplots())
    assert (ax.lines[0].get_linestyle(), ax.get_xticklabels()[2].get_text()) == ("None", r"\$z\$")
    legend = jc.plot.learning_curves(results, ax=Figure().subplots()).get_legend()
    assert legend.texts[0].get_text() == r"a 3, \$b x"
    assert legend.get_title().get_text() == "median of 2 seeds, band between quartiles"
    with pytest.raises(ValueError, match="name a field.*choose from a"):
        jc.plot.sensitivity(results)
