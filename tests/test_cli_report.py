"""The command's ranking, text report and figures, on synthetic results."""

import numpy as np
from numpy import nan
from synthetic_results import make_censored_results, make_results

from jaxchaos.cli import plots, report
from jaxchaos.cli.ranking import Ranking, Score


def test_report_ranks_faulted_runs_last_and_scores_the_best_on_held_out_seeds():
    lengths = np.ones((1, 13, 6, 2)) * np.arange(1, 14)[:, None, None]
    lengths[0, 0, :3, 1] = nan
    lengths[0, 5, :3], lengths[0, 5, 3:] = 1, 99  # The best on the tuning seeds only.
    discounts = 1 - np.arange(1, 14) * 1e-8
    results = make_results(lengths, "agent discount seed episode", "faulted", discount=discounts)
    ranking = Ranking(results, Score())
    lines = [" ".join(line.split()) for line in report.format_table(ranking).splitlines()]
    assert lines[2].endswith("diverged faulted")
    assert lines[3] == "0 0.99999998 2 [2, 2] 2 [2, 2] -2 [-2, -2] -4 [-4, -4] 0 0"
    assert (
        lines[15] == "0 0.99999999 ? [-inf, inf] ? [-inf, inf] -inf [-inf, -1] -inf [-inf, -2] 0 3"
    )
    assert lines[-1] == "Fault: out of range"
    assert ranking.select_best_rows() == [5]
    assert report.format_summary(ranking, [5], [0, 1, 2]).endswith("in the last 1 episodes is -99")
    figure = plots.plot_curves(Ranking(results.assign_coords(discount=range(13)), Score()), [5])
    assert figure.get_suptitle().startswith("Best: 0, discount 5")
    assert figure.axes[-1].get_legend().texts[0].get_text() == "0, discount 5"


def test_report_includes_the_total_over_training():
    lengths = np.ones((2, 12, 20))
    lengths[0, :, :10], lengths[1] = 500, 2  # "slow" ends better, and "fast" is better overall.
    lengths[1, :6] = 3  # These are the tuning seeds, so the comparison omits them.
    ranking = Ranking(make_results(lengths, "agent seed episode", agent=["slow", "fast"]), Score())
    assert ranking.select_best_rows() == [0, 1]
    assert "-5010 [-5010, -5010]" in report.format_table(ranking)
    assert report.format_training_comparison(ranking, [0, 1], range(6)).splitlines() == [
        "Total return over all of training, on the 6 other seeds, best first:",
        "  -40 [-40, -40] for fast",
        "  -5010 [-5010, -5010] for slow",
    ]
    assert (
        report.build_run_table(ranking)["return_total"].tolist()
        == [-5010] * 12 + [-60] * 6 + [-40] * 6
    )


def test_report_averages_over_windows_and_ranks_failed_runs_last():
    lengths = np.ones((2, 4, 10))
    lengths[0, :, 0], lengths[1, 2:, 1:] = 11, nan
    results = make_results(lengths, "agent seed window", agent=["stable", "diverging"])
    ranking = Ranking(results, Score("length", minimize=True))
    assert report.format_training_comparison(ranking, [1, 0], [0, 1]).splitlines() == [
        "Mean length over all of training, on the 2 other seeds, best first:",
        "  2 for stable",
        "  inf for diverging",
    ]
    np.testing.assert_array_equal(
        report.build_run_table(ranking)["length_all_10"], [2] * 4 + [1, 1, nan, nan]
    )


def test_report_omits_censored_windows():
    ranking = Ranking(make_censored_results().expand_dims(agent=["a"]), Score())
    *_, row, note = report.format_table(ranking).splitlines()
    assert row.count("200 [10, 200]") == 2
    assert note.startswith("The last 3 windows are omitted")
