"""The result of training or evaluation."""

import math
from typing import Any

import numpy as np
from jax import Array

from jaxchaos.backend.leaves import is_concrete
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import Agent, PyTree, Task
from jaxchaos.training.budget import Count

HEALTHY, DIVERGED, FIRST_FAULT = 0, 1, 2


@component
class Run:
    """The result of `train` or `evaluate`: the trained agent and its learning curves.

    A curve has one record per episode under a budget of `episodes`. Under a budget of `steps` it
    has one per window of consecutive steps, with at most 100 windows: the mean over the episodes
    that end in the window, or else the episode that spans it. Records are NaN from a divergence or
    fault onwards, and for a last, unfinished episode. A `Run` is a pytree, so under `jax.vmap`
    every array gains a leading batch axis.

    A run prints its score: the mean of the last tenth of `episode_return`, skipping missing
    records. That includes any exploration, unlike `evaluate`. A run that diverged has no score.

    Attributes:
        agent: The agent, with its hyperparameters.
        env: The task (environment).
        key: The PRNG key of the run.
        weights: The fixed parameters that `agent.build` derived from the key.
        agent_state: The agent's state at the last step, including everything that it learned.
        episode_length: Steps per episode, of shape `(records,)`.
        episode_return: Undiscounted return per episode, of shape `(records,)`.
        records: The result of each probe of the `record` argument, of shape `(records, ...)`.
        steps: The number of steps in this run, up to any divergence or fault.
        episodes: The number of episodes that ended in this run, up to any divergence or fault.
        trained: The cumulative counts `trained.step` and `trained.episode` of training, including
            those of the runs that this one resumed.
        status: 0 if healthy, 1 if diverged, and `2 + i` after the fault `messages[i]`.
        messages: The message of each fault (runtime error) that this agent and task can report.

    Examples:
        >>> import jax
        >>> import jaxchaos as jc
        >>> run = jc.train(jc.TabularQ(), jc.GridWorld(), jax.random.key(0), episodes=20)
        >>> run.episode_return.shape, int(run.episodes), int(run.status)
        ((20,), 20, 0)
    """

    agent: Agent
    env: Task
    key: Any
    weights: PyTree
    agent_state: PyTree
    episode_length: Any
    episode_return: Any
    records: dict[str, Any]
    steps: Any
    episodes: Any
    trained: Count
    status: Any
    messages: tuple[str, ...]

    @property
    def diverged(self) -> Array:
        """Whether the run stopped because an output or a TD error of the agent was not finite."""
        return self.status == DIVERGED

    def raise_faults(self) -> None:
        """Raise the fault that stopped the run, if any. Divergence is not a fault.

        `train` and `evaluate` call this themselves, except under `jax.jit` or `jax.vmap`.

        Raises:
            ValueError: If this run, or any run of a batch, has a fault.
        """
        if (max_status := int(np.max(self.status))) >= FIRST_FAULT:
            message = self.messages[max_status - FIRST_FAULT]
            raise ValueError(message if np.ndim(self.status) else self.env.describe_fault(message))

    def __repr__(self) -> str:
        summary = f"{self.agent!r}, {self.env!r}, steps={self.steps}, diverged={self.diverged}"
        return f"Run({summary}{_format_score(self)})"


def _format_score(run: Run) -> str:
    """Format the mean return of the last tenth of the records, over the healthy runs of a batch.

    The result is empty if no healthy run has a record, or the leaves are not concrete arrays.
    """
    leaves = run.episode_return, run.status, run.episodes
    if not (
        all(isinstance(x, Array | np.ndarray | np.generic) for x in leaves) and is_concrete(leaves)
    ):
        return ""
    returns, status, episode_counts = map(np.asarray, leaves)
    if not returns.ndim or returns.shape[:-1] != status.shape:
        return ""
    curves = [curve[~np.isnan(curve)] for curve in returns[status == HEALTHY]]
    if not (curves := [curve for curve in curves if curve.size]):
        return ""
    record_count = math.ceil(returns.shape[-1] / 10)
    with np.errstate(invalid="ignore"):  # Returns may be infinite, with either sign.
        score = np.mean([curve[-record_count:].mean(dtype=float) for curve in curves])
    if (episode_counts == 1).all():
        description = "return of the only episode"
    elif record_count == 1:
        description = "return of the last record"
    else:
        description = f"mean return of the last {min(record_count, max(map(len, curves)))} records"
    if status.ndim:
        description += f", averaged over {len(curves)} of {status.size} runs"
    return f", score={score:.4g} ({description})"
