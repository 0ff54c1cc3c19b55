"""Point estimates, confidence intervals and a signed-rank test over seeds.

Arrays have shape (imputations, ..., seeds). An imputation replaces each missing score by -inf or
+inf. An interval or a p-value is valid under every imputation.
"""

import numpy as np
import scipy  # Its submodules load on first use.

from jaxchaos.core.components import suggest_name

STATISTICS = ("median", "iqm", "mean")
_MIN_SEEDS_FOR_MEAN = 10  # Fewer seeds too often miss the second mode of a bimodal score.
_MAX_IMPUTED_FRACTION = 0.25
_MAX_PAIRS_FOR_EXACT_TEST = 300
_QUANTILE_LEVELS = {"median": np.array([0.5]), "iqm": np.linspace(0.25, 0.75, 101)}


@np.errstate(invalid="ignore")
def compute_quantile(values: np.ndarray, level: float) -> np.ndarray:
    """Return the midpoint quantile over the last axis, ignoring NaN.

    `np.nanquantile` would return NaN next to an infinite value.
    """
    position = level * ((~np.isnan(values)).sum(axis=-1, keepdims=True) - 1)
    indices = np.concatenate([np.floor(position), np.ceil(position)], axis=-1).astype(int)
    return np.take_along_axis(np.sort(values), indices, axis=-1).mean(axis=-1)


@np.errstate(invalid="ignore")
def estimate(imputed: np.ndarray, statistic: str = "median") -> np.ndarray:
    """Return the midpoint of the range of `statistic` over the imputations.

    It is NaN if that range is unbounded, or if it is not a single value and over a quarter of the
    seeds differ between imputations.
    """
    if statistic not in STATISTICS:
        raise ValueError(
            f"there is no statistic {statistic!r}: {suggest_name(statistic, STATISTICS)}"
        )
    if statistic == "median":
        estimates = compute_quantile(imputed, 0.5)
    else:
        estimates = scipy.stats.trim_mean(imputed, 0.25 if statistic == "iqm" else 0, axis=-1)
    low, high = estimates.min(axis=0), estimates.max(axis=0)
    imputed_fraction = (imputed.min(axis=0) < imputed.max(axis=0)).mean(axis=-1)
    is_reliable = (imputed_fraction <= _MAX_IMPUTED_FRACTION) & np.isfinite(high - low)
    return np.where(is_reliable | (low == high), (low + high) / 2, np.nan)


@np.errstate(invalid="ignore")
def compute_bounds(
    imputed: np.ndarray, statistic: str, confidence: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the confidence interval, or NaN if there are too few seeds to reach `confidence`."""
    if not 0 < confidence < 1:
        raise ValueError(f"confidence must be between 0 and 1, not {confidence}")
    tail_probability = (1 - confidence) / 2
    seed_count = imputed.shape[-1]
    if 0.5**seed_count > tail_probability or (
        statistic != "median" and seed_count < _MIN_SEEDS_FOR_MEAN
    ):
        return np.full(imputed.shape[1:-1], np.nan), np.full(imputed.shape[1:-1], np.nan)
    low, negated_high = (
        np.fmax(_compute_lower_bound(values, statistic, tail_probability), -np.inf).min(axis=0)
        for values in (imputed, -imputed)
    )
    return low, 0 - negated_high  # Unary minus would turn 0 into -0.


def compute_p_value(differences: np.ndarray) -> float:
    """Apply Wilcoxon's two-sided signed-rank test to differences of shape (imputations, seeds)."""
    tails = np.max([_compute_rank_sum_tails(row) for row in np.unique(differences, axis=0)], axis=0)
    return min(2 * tails.min(), 1.0)


def _compute_lower_bound(values: np.ndarray, statistic: str, tail_probability: float) -> np.ndarray:
    """Return a lower confidence bound on `statistic`.

    The median's is an order statistic, which is exact for any distribution. The interquartile
    mean's is the mean of such bounds on its quantiles. That is conservative, because it treats
    their errors as perfectly correlated.
    """
    if statistic == "mean":
        return _compute_mean_lower_bound(values, tail_probability)
    ranks = scipy.stats.binom.ppf(tail_probability, values.shape[-1], _QUANTILE_LEVELS[statistic])
    return np.sort(values)[..., np.maximum(ranks.astype(int) - 1, 0)].mean(axis=-1)


def _compute_mean_lower_bound(values: np.ndarray, tail_probability: float) -> np.ndarray:
    """Return Student's bound, widened by Hall's cubic transformation for a negative skewness.

    A small sample underestimates its skewness, so that is shifted by half its standard error.
    """
    count = values.shape[-1]
    mean, std = values.mean(axis=-1), values.std(axis=-1, ddof=1)
    t_quantile = scipy.stats.t.isf(tail_probability, count - 1)
    third_moment = np.mean((values - mean[..., None]) ** 3, axis=-1)
    skewness = third_moment / std**3 * count**2 / ((count - 1) * (count - 2))
    correction = (skewness - np.sqrt(6 / count) / 2) / (3 * np.sqrt(count))
    hall_quantile = (np.cbrt(1 + 3 * correction * (t_quantile - correction / 2)) - 1) / correction
    return mean - np.fmax(t_quantile, hall_quantile) * std / np.sqrt(count)


def _compute_rank_sum_tails(differences: np.ndarray) -> tuple[float, float]:
    """Return both tail probabilities of the positive rank sum. SciPy's are inexact with ties."""
    differences = differences[differences != 0]
    ranks = (2 * scipy.stats.rankdata(np.abs(differences))).astype(int)  # Ties have half ranks.
    rank_sum = ranks[differences > 0].sum()
    if len(ranks) > _MAX_PAIRS_FOR_EXACT_TEST:
        normal = scipy.stats.norm(ranks.sum() / 2, np.linalg.norm(ranks) / 2)
        return normal.cdf(rank_sum + ranks.min() / 2), normal.sf(rank_sum - ranks.min() / 2)
    probabilities = np.eye(1, ranks.sum() + 1)[0]
    for rank in ranks:
        probabilities = (probabilities + np.roll(probabilities, rank)) / 2
    return probabilities[: rank_sum + 1].sum(), probabilities[rank_sum:].sum()
