"""Estimates, intervals and tests over seeds, and their treatment of failed runs."""

import numpy as np
import pytest
from numpy import inf, nan
from scipy import stats
from synthetic_results import (
    make_censored_results,
    make_results,
    make_results_with_sparse_record,
    make_results_with_unscored_run,
)

import jaxchaos as jc

TRIAL_COUNT = 2000
SAMPLERS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "exponential": lambda rng, shape: -rng.exponential(size=shape),
    "lognormal": lambda rng, shape: rng.lognormal(size=shape),
    "bimodal": lambda rng, shape: rng.normal(size=shape) + 100 * (rng.random(shape) < 0.3),
}


def mark_slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def get_first_row(table, *columns):
    return table[list(columns or ("median", "low", "high"))].iloc[0].tolist()


@pytest.mark.parametrize(
    "distribution", ["lognormal", *mark_slow("normal", "exponential", "bimodal")]
)
@pytest.mark.parametrize(("statistic", "min_seeds"), [("median", 6), ("iqm", 10), ("mean", 10)])
def test_interval_has_nominal_coverage_or_is_nan(statistic, min_seeds, distribution):
    rng, sample = np.random.default_rng(0), SAMPLERS[distribution]
    trim_fraction = {"median": 0.4999, "iqm": 0.25, "mean": 0}[statistic]
    true_value = stats.trim_mean(sample(rng, 10**6), trim_fraction)
    for seed_count in (1, 3, min_seeds - 1, min_seeds, min_seeds + 3, 17, 32, 100):
        results = make_results(sample(rng, (TRIAL_COUNT, seed_count)), "trial seed")
        table = jc.summary(results, statistic=statistic)
        if seed_count < min_seeds:
            assert table[["low", "high"]].isna().all(axis=None)
        else:
            coverage = ((table["low"] <= true_value) & (true_value <= table["high"])).mean()
            assert 0.93 <= coverage < 0.999


def test_intervals_match_reference_values():
    assert jc.interval(np.arange(1, 21)) == (10.5, 6, 15)
    assert jc.interval(np.arange(1, 21), confidence=0.8) == (10.5, 7, 14)
    values = np.arange(400.0)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    np.testing.assert_allclose(jc.interval(values, "mean")[1:], expected, rtol=1e-3)


@pytest.mark.parametrize("failure", ["diverged", "faulted"])
def test_failed_run_counts_as_the_worst_score(failure):
    lengths = np.tile(np.arange(1.0, 13)[:, None], 2)
    lengths[:2, 1] = nan  # These runs have the best scores before they fail.
    results = make_results(lengths, "seed episode", failure)
    assert get_first_row(jc.summary(results, minimize=True)) == [8.5, 5, 12]
    assert get_first_row(jc.summary(results, "episode_return")) == [-8.5, -12, -5]
    assert get_first_row(jc.summary(results)) == [7.5, 3, 12]
    assert get_first_row(jc.summary(results), "seeds", failure) == [12, 2]
    assert get_first_row(jc.summary(results, -results["episode_return"])) == [7.5, 3, 12]
    total = results["episode_length"].sum("episode")
    assert get_first_row(jc.summary(results, total, minimize=True)) == [17, 10, 24]
    assert get_first_row(jc.summary(results, minimize=True, statistic="mean"), "mean") == [inf]
    assert jc.interval(lengths[:, 1], minimize=True) == (8.5, 5, 12)


def test_faulted_run_is_unscored_in_a_selection_without_the_fault_variable():
    results = make_results([[1, nan], [2, 2], [3, 3]], "seed episode", "faulted")
    table = jc.summary(results[["episode_length", "diverged"]], results["episode_return"])
    np.testing.assert_array_equal(get_first_row(table, "median", "unscored"), [nan, 1])


def test_failure_flags_are_aligned_with_the_runs_of_the_score():
    results = make_results([[1, 2, nan], [4, 5, 6]], "gain seed")
    lengths = results["episode_length"]
    episode_results = make_results([[1, 1], [2, 2], [0, nan]], "seed episode")
    for selection, score, expected in (
        (results, lengths.sel(gain=1), [5, 3, 0]),
        (results.sel(gain=1), lengths, [5, 3, 0]),
        (results.sel(seed=[0, 1]), lengths, [1.5, 2, 0]),
        (results, lengths.min("gain"), [2, 3, 1]),
        (episode_results.sel(episode=[0]), episode_results["episode_length"], [2, 3, 1]),
    ):
        table = jc.summary(selection, score, minimize=True)
        assert get_first_row(table, "median", "seeds", "diverged") == expected


@pytest.mark.parametrize("failure", ["diverged", "faulted", "unfinished"])
@pytest.mark.parametrize("minimize", [None, True])
def test_agent_that_fails_on_half_the_seeds_is_not_ranked_better(failure, minimize):
    lengths = np.random.default_rng(0).normal([[10], [20]], size=(2, 32))
    lengths[0, ::2] = nan
    results = make_results(lengths, "agent seed", failure)
    failing, stable = (row for _, row in jc.summary(results, minimize=minimize).iterrows())
    assert not failing["median"] < stable["median"]
    assert failing["high"] == inf
    difference = jc.compare(results, 0, 1, minimize=minimize).iloc[0]
    assert not difference["median"] < 0
    assert difference["high"] > 0
    assert difference[failure] == 16
    assert difference["p_value"] > 0.05 or difference["median"] == inf


def test_comparison_with_unfinished_agent_is_inconclusive():
    results = make_results([np.arange(12), [nan] * 12], "agent seed", "unfinished")
    table = jc.compare(results, 0, 1, "episode_return")
    assert get_first_row(table, "low", "high", "p_value", "unfinished") == [-inf, inf, 1, 12]


@pytest.mark.parametrize("seed_count", [16, *mark_slow(6, 40, 400)])
@pytest.mark.parametrize("distribution", ["skewed", "binary", "failing"])
def test_false_positive_rate_is_at_most_5_percent(seed_count, distribution):
    rng = np.random.default_rng(0)
    shape = (2, 400 if seed_count < 100 else 100, seed_count)
    values = rng.integers(2, size=shape) if distribution == "binary" else rng.lognormal(size=shape)
    values = np.where(rng.random(shape) < 0.3 * (distribution == "failing"), nan, values)
    table = jc.compare(make_results(values, "agent trial seed"), 0, 1, minimize=True)
    max_count = stats.binom.ppf(0.99, len(table), 0.05)
    assert (table["p_value"] < 0.05).sum() <= max_count
    assert ((table["low"] > 0) | (table["high"] < 0)).sum() <= max_count


def test_signed_rank_test_drops_ties_and_is_exact():
    def compute_p_value(first, second):
        return jc.compare(make_results([first, second], "agent seed"), 0, 1)["p_value"].item()

    assert compute_p_value([2] * 4 + [1] * 36, [1] * 40) == 0.125
    assert compute_p_value([2] * 4 + [inf] * 36, [1] * 4 + [inf] * 36) == 0.125
    assert compute_p_value([1] * 8, [1] * 8) == 1
    for higher_count, lower_count in ((12, 4), (220, 180)):
        scores = [2] * higher_count + [0] * lower_count
        expected = stats.binomtest(higher_count, len(scores)).pvalue
        assert compute_p_value(scores, [1] * len(scores)) == pytest.approx(expected, rel=0.01)


def test_paired_comparison_cancels_the_variance_between_seeds():
    rng = np.random.default_rng(0)
    seed_effect, noise = 100 * rng.random(30), rng.normal(0, 0.5, 30)
    results = make_results([seed_effect + 1 + noise, seed_effect], "agent seed", agent=["a", "b"])
    row = jc.compare(results, "a", "b").iloc[0]
    assert 0.5 < row["low"] < row["median"] < row["high"] < 1.5
    assert row["p_value"] == pytest.approx(stats.wilcoxon(1 + noise).pvalue)
    assert row["first_higher"] == np.mean(1 + noise > 0)
    with pytest.raises(ValueError, match="no 'c'"):
        jc.compare(results, "a", "c")


@pytest.mark.parametrize("rates", [np.float32([0.1, 0.2, 0.3]), np.arange(0.1, 0.35, 0.1)])
def test_label_lookup_tolerates_rounding_errors(rates):
    results = make_results([[1], [2], [4]], "rate seed", rate=rates)
    assert jc.compare(results, 0.3, 0.1, along="rate")["median"].item() == 3
    with pytest.raises(ValueError, match="no 0.301"):
        jc.compare(results, 0.301, 0.1, along="rate")


def test_select_best_selects_on_tuning_seeds_and_reports_held_out_seeds():
    lengths = np.array([[1, 1, 9, 9], [2, 2, 3, 3], [0, nan, 0, 0]])
    results = make_results([lengths, lengths[[1, 0, 2]]], "agent gain seed", agent=["b", "a"])
    best = jc.select_best(results, "episode_length", minimize=True)
    assert best["median"].to_dict() == {("b", 0): 9, ("a", 1): 9}
    best = jc.select_best(results.sel(agent="b"), "episode_length", minimize=False)
    assert best["median"].to_dict() == {1: 3}
    with pytest.raises(ValueError, match="not all of them"):
        jc.select_best(results, "episode_length", minimize=True, tuning_seeds=range(4))


@pytest.mark.parametrize(
    ("failure", "message"), [("diverged", "no grid point is best"), ("unfinished", "2 of 4 runs")]
)
def test_select_best_rejects_results_without_usable_tuning_runs(failure, message):
    results = make_results([[nan, 1], [nan, 2]], "gain seed", failure)
    with pytest.raises(ValueError, match=message):
        jc.select_best(results, None, minimize=True)


@pytest.mark.parametrize(
    ("failure", "expected"), [("diverged", inf), ("faulted", inf), ("unfinished", nan)]
)
def test_recovery_counts_episodes_after_each_change(failure, expected):
    lengths = np.full((4, 300), 10.0)
    lengths[0, 100:130] = 200
    lengths[1, 100:] = 200
    lengths[2, 150:] = nan
    results = make_results(lengths, "seed episode", failure)
    results.attrs["experiment"] = '{"changes": [100, 200]}'
    counts = jc.recovery(results)
    np.testing.assert_array_equal(counts.sel(change=100), [30, inf, expected, 0])
    np.testing.assert_array_equal(get_first_row(jc.summary(results, counts), "median"), [expected])
    assert jc.recovery(results.sel(episode=slice(150)))["change"].values.tolist() == [100]


def test_run_is_unscored_if_most_selected_windows_are_censored():
    results = make_censored_results()
    assert get_first_row(jc.summary(results)) == [200, 10, 200]
    table = jc.summary(results.isel(window=slice(-2, None)))
    np.testing.assert_array_equal(get_first_row(table, "median", "high", "unscored"), [nan, inf, 7])


def test_run_without_a_completed_episode_is_unscored():
    results = make_results_with_unscored_run()
    results["steps"] = results["diverged"] + 50
    for score in ("episode_return", results["episode_return"].sum("window")):
        table = jc.summary(results, score)
        np.testing.assert_array_equal(get_first_row(table, "median", "unscored"), [nan, 1])
    assert get_first_row(jc.summary(results, "steps"), "median") == [50]


def test_summary_ignores_episodes_that_a_probe_skips():
    assert get_first_row(jc.summary(make_results_with_sparse_record(), "sparse"), "median") == [4]
