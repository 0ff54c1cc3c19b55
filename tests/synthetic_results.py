"""Sweep results with given values, for tests that need no training."""

import numpy as np
import xarray


def make_results(values, dims, failure="diverged", **coords):
    """Return results with the episode lengths `values`, and their negation as the returns.

    `dims` holds space-separated dimension names. Each run that has a NaN gets the flag `failure`.
    """
    values = np.asarray(values, float)
    dims = dims.split()
    coords = {dim: range(size) for dim, size in zip(dims, values.shape, strict=True)} | coords
    lengths = xarray.DataArray(values, coords, dims)
    has_nan = lengths.isnull().any([dim for dim in ("episode", "window") if dim in dims])
    results = xarray.Dataset({"episode_length": lengths, "episode_return": -lengths})
    results["diverged"] = has_nan & (failure == "diverged")
    results["finished"] = ~(has_nan & (failure == "unfinished"))
    results["fault"] = xarray.where(has_nan & (failure == "faulted"), "out of range", "")
    results["steps"] = xarray.zeros_like(has_nan, int)
    return results.assign_coords(step=results["window"] + 1) if "window" in dims else results


def make_censored_results():
    """Return 12 runs of 10 windows. The 7 runs with long episodes never end their last one."""
    lengths = np.repeat([[10.0], [200]], [5, 7], axis=0).repeat(10, axis=1)
    lengths[5:7, 7:] = np.nan
    lengths[7:, 8:] = np.nan
    return make_results(lengths, "seed window", failure=None)


def make_results_with_unscored_run():
    """Return 3 runs of 2 windows. No episode ends in the last run."""
    return make_results([[1, 1], [2, 2], [np.nan, np.nan]], "seed window", failure=None)


def make_results_with_sparse_record():
    """Return 3 runs of 2 episodes, with a record `sparse` that is NaN in some episodes."""
    results = make_results(np.ones((3, 2)), "seed episode")
    return results.assign(sparse=(("seed", "episode"), [[1, np.nan], [np.nan, 4], [3, 6]]))
