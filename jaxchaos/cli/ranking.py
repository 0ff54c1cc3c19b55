"""Ranking of an experiment's configurations by their score at the end of training."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxchaos.analysis.configurations import list_configurations
from jaxchaos.analysis.scores import MAX_CENSORED_FRACTION, has_failed, join_with_status
from jaxchaos.analysis.statistics import Loss, compute_losses, summary
from jaxchaos.core.components import component, field

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataArray, Dataset


@component
class Score:
    """The `[score]` table of an experiment file. Calling it selects the scores from results."""

    of: Literal["return", "length"] = "return"
    minimize: bool | None = None
    last: int | None = field(None, at_least=1)  # In episodes or windows. None means 10% of them.

    def validate(self) -> None:
        if self.of == "length" and self.minimize is None:
            raise ValueError('of = "length" needs a direction: set minimize = true, or false')

    @property
    def name(self) -> str:
        return f"episode_{self.of}"

    def find_final_slice(self, results: "Dataset") -> slice:
        """Return the last episodes, or the last windows in which few runs are censored."""
        time_dim = _get_time_dim(results)
        _, status = join_with_status(results, results["episode_length"])
        is_valid = ~(has_failed(status) | status["missing"].all(time_dim))
        is_usable = (status["missing"] & is_valid).mean(is_valid.dims) <= MAX_CENSORED_FRACTION
        stop = is_usable.size - int(is_usable.values[::-1].argmax())
        return slice(max(stop - (self.last or max(is_usable.size // 10, 1)), 0), stop)

    def __call__(self, results: "Dataset") -> "DataArray":
        return results[self.name].isel({_get_time_dim(results): self.find_final_slice(results)})


class Ranking:
    """The distinct configurations of `results`, ranked by `score`.

    A row is a flat index into `dims`. An argument `seeds` holds indices along the seed dimension.
    """

    def __init__(self, results: "Dataset", score: Score) -> None:
        self.results, self.score = results, score
        self.minimize = bool(score.minimize)
        self.time_dim = _get_time_dim(results)
        self.final_slice = score.find_final_slice(results)
        self.final_results = results.isel({self.time_dim: self.final_slice})
        self.dims = [str(dim) for dim in results["diverged"].dims if dim != "seed"]
        self.configurations = list_configurations(results, results["diverged"], self.dims)
        self.tuning_seeds = slice(max(results.sizes["seed"] // 2, 1))  # The others are held out.

    def format_criterion(self) -> str:
        """Describe the score, as in "return in the last 200 episodes"."""
        count = self.final_results.sizes[self.time_dim]
        return f"{self.score.of} in the last {count} {self.time_dim}s"

    def summarize_final(self, seeds: Any = slice(None)) -> "DataFrame":
        """Return the `summary` of the score at the end of training."""
        return summary(self.final_results.isel(seed=seeds), self.score.name, minimize=self.minimize)

    def compute_training_score(self) -> "DataArray":
        """Return each run's total score over all episodes, or its mean over all windows.

        A window holds a mean over an unrecorded number of episodes, so windows have no total.
        """
        values = self.results[self.score.name]
        if self.time_dim == "episode":
            return values.astype(float).sum("episode", min_count=1)
        return values.isel(window=slice(self.final_slice.stop)).mean("window")

    def summarize_training(self, seeds: Any = slice(None)) -> "DataFrame":
        """Return the `summary` of `compute_training_score`."""
        results = self.results.isel({"seed": seeds, self.time_dim: slice(self.final_slice.stop)})
        return summary(results, self.compute_training_score(), minimize=self.minimize)

    def rank_rows(self, seeds: Any = slice(None)) -> dict[int, Loss]:
        """Return the loss of each row, best first. The reward per step breaks ties."""
        results = self.final_results.isel(seed=seeds)
        reward_rates = summary(results, _compute_reward_rate(results), minimize=False)
        tie_breakers = compute_losses(reward_rates, minimize=False)
        losses = compute_losses(self.summarize_final(seeds), self.minimize)
        rows = sorted(self.configurations.index, key=lambda row: (losses[row], tie_breakers[row]))
        return {row: losses[row] for row in rows}

    def select_best_rows(self) -> list[int]:
        """Return each agent's best row on the tuning seeds, best first."""
        rows = [
            row for row, loss in self.rank_rows(self.tuning_seeds).items() if not loss.is_invalid
        ]
        return self.configurations.loc[rows, "agent"].drop_duplicates().index.tolist()

    def get_indexers(self, rows: Any) -> dict[str, Any]:
        """Convert a row, or a list of rows, to indexers for `isel`."""
        indices = np.unravel_index(rows, [self.results.sizes[dim] for dim in self.dims])
        return dict(zip(self.dims, indices, strict=True))

    def select_best_run(self, row: int) -> "Dataset":
        """Return the results of the best seed of a configuration."""
        runs = self.final_results.isel(self.get_indexers(row))
        losses = runs[self.score.name].mean(self.time_dim) * (1 if self.minimize else -1)
        is_failed = runs["diverged"] | (runs["fault"] != "")
        seed_index = np.lexsort((-_compute_reward_rate(runs), losses, is_failed))[0]
        return self.results.isel(self.get_indexers(row) | {"seed": seed_index})


def _get_time_dim(results: "Dataset") -> str:
    return "episode" if "episode" in results.dims else "window"


def _compute_reward_rate(results: "Dataset") -> "DataArray":
    means = results[["episode_return", "episode_length"]].mean(_get_time_dim(results))
    return means["episode_return"] / means["episode_length"]
