"""One score per run of a sweep, with best-case and worst-case imputation of missing scores."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from jaxchaos.core.components import suggest_name

if TYPE_CHECKING:
    from xarray import DataArray, Dataset

Score: TypeAlias = "str | DataArray | None"

TIME_DIMS = ("episode", "window")
EPISODE_VARIABLES = ("episode_length", "episode_return")
IMPUTATION_DIM = "<imputation>"  # No grid can have an axis of this name.
# For each imputation, the one that treats failed runs equally and unscored runs oppositely.
OPPOSITE_IMPUTATIONS = [1, 0, 3, 2]
# The fraction of runs that may be censored in a window: in a last episode that never ends.
MAX_CENSORED_FRACTION = 0.05


def get_score_variable(results: "Dataset", score: Score) -> "DataArray":
    """Return the variable named `score`, or `score` itself if it is an array.

    None selects the episode length or, if all episodes have the same length, the return.
    """
    if "diverged" not in getattr(results, "data_vars", ()):
        raise TypeError("results must be the Dataset that sweep returned, or a selection from it")
    if score is None:
        lengths = get_score_variable(results, "episode_length")
        score = "episode_return" if lengths.min() == lengths.max() else lengths
    if isinstance(score, str) and score not in results:
        hint = suggest_name(score, map(str, results.data_vars))
        raise ValueError(f"the results have no {score!r}: {hint}")
    return results[score] if isinstance(score, str) else score


def infer_minimize(results: "Dataset", score: Score, minimize: bool | None) -> bool | None:
    """Return whether a lower score is better, or None if that is unknown.

    The name of an array is not evidence, because negation keeps it.
    """
    name = get_score_variable(results, None).name if score is None else score
    is_return = isinstance(name, str) and name == "episode_return"
    return False if minimize is None and is_return else minimize


def compute_scores(
    results: "Dataset", score: Score, minimize: bool | None
) -> tuple["DataArray", "Dataset"]:
    """Return the imputations of each run's score, averaged over time, and its failure flags.

    The flags are the boolean variables diverged, faulted, unfinished and unscored.
    """
    values = get_score_variable(results, score)
    if "seed" not in values.dims:
        raise ValueError("a score needs the dimension 'seed': do not select or average over it")
    values, status = join_with_status(results, values)
    time_dims = [dim for dim in TIME_DIMS if dim in values.dims]
    # A sum over time hides missing episodes, so they are detected in the results themselves.
    is_missing = status["missing"]
    is_incomplete = is_missing.any("episode") if "episode" in is_missing.dims else False
    if "window" in is_missing.dims:
        is_affected = values.isnull() if time_dims else values.name in EPISODE_VARIABLES
        is_incomplete = (is_missing & is_affected).mean("window") > 0.5
    values = values.mean(time_dims)
    is_unknown = values.isnull() | is_incomplete | status["unfinished"]
    flags = get_failure_flags(status, is_unknown).broadcast_like(values).transpose(*values.dims)
    minimize = infer_minimize(results, score, minimize)
    return compute_imputations(values, has_failed(flags), is_unknown, minimize), flags


def join_with_status(results: "Dataset", values: "DataArray") -> tuple["DataArray", "Dataset"]:
    """Return `values` for the runs that are also in `results`, and the status of those runs.

    The status has the flags diverged, faulted and unfinished per run, and `missing` for each
    episode or window without an episode length. A value that is reduced from several runs, such
    as a maximum over an axis, has the union of their flags.
    """
    import xarray

    status = xarray.Dataset({"diverged": results["diverged"] == 1})
    status["faulted"] = results["fault"].fillna("") != "" if "fault" in results else False
    status["unfinished"] = results.get("finished", True) != 1
    status["missing"] = results.get("episode_length", status["diverged"]).isnull()
    values, status = xarray.align(
        _select_like(values, status),
        _select_like(status, values),
        join="inner",
        exclude=TIME_DIMS,
        copy=False,
    )
    if not values.size:
        raise ValueError("score has no values for the runs in results")
    times = {dim: values[dim] for dim in TIME_DIMS if dim in values.indexes}
    reduced_dims = [dim for dim in status.dims if dim not in (*values.dims, *TIME_DIMS)]
    return values, status.reindex(times, fill_value=0).any(reduced_dims).reset_coords(drop=True)


def has_failed(flags: "Dataset") -> "DataArray":
    return flags["diverged"] | flags["faulted"]


def get_failure_flags(status: "Dataset", is_unknown: "DataArray") -> "Dataset":
    """Return the flags of each run, with `unscored` where none of them explains `is_unknown`."""
    is_unscored = is_unknown & ~(has_failed(status) | status["unfinished"])
    return status[["diverged", "faulted", "unfinished"]].assign(unscored=is_unscored)


def compute_imputations(
    values: "DataArray", is_failed: Any, is_unknown: Any, minimize: bool | None
) -> "DataArray":
    """Return four imputations of `values`, of shape (4, ..., seeds).

    They set the failed runs to -inf or +inf, or always to the worse one if `minimize` is given,
    and the other unknown scores to either. If `minimize` is None, a failed run keeps an infinite
    score.
    """
    import xarray

    extremes = [-np.inf, np.inf]
    failed_scores = (
        values.where(
            np.isinf(values), xarray.DataArray(np.repeat(extremes, 2), dims=IMPUTATION_DIM)
        )
        if minimize is None
        else extremes[bool(minimize)]
    )
    unknown_scores = xarray.DataArray(extremes * 2, dims=IMPUTATION_DIM)
    imputed = (
        values.astype(float).where(~is_unknown, unknown_scores).where(~is_failed, failed_scores)
    )
    return imputed.transpose(IMPUTATION_DIM, ..., "seed").rename(values.name)


def flatten_configurations(imputed: "DataArray") -> np.ndarray:
    """Reshape imputed scores to (imputations, configurations, seeds)."""
    return imputed.values.reshape(len(imputed), -1, imputed.sizes["seed"])


def _select_like(data: Any, other: Any) -> Any:
    """Select from `data` the labels that are scalar coordinates of `other`, except times."""
    dims = [dim for dim in data.dims if dim in other.coords and not other[dim].ndim]
    return data.sel({dim: other[dim].item() for dim in dims if dim not in TIME_DIMS})
