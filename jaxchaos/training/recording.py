"""Recording the trajectory of a run step by step, for `trace` and `replay`."""

import bisect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array

from jaxchaos.backend.jobs import CHUNK_LENGTH, CompiledJob, JobRunner
from jaxchaos.backend.tracing import Program
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import Task
from jaxchaos.core.interrupts import ensure_interruptible
from jaxchaos.envs.adapters.python_task import find_python_task
from jaxchaos.training.chunks import Setup
from jaxchaos.training.host_loop import train_on_host
from jaxchaos.training.loop import Carry
from jaxchaos.training.run import Run
from jaxchaos.training.train import make_evaluation_job

if TYPE_CHECKING:
    import xarray

_ITERATIONS_PER_TRANSFER = 32
_ACTION_NAMES_KEY = "action names"
_DIMENSION_NAMES = {
    "observation": "feature",
    "action": "actuator",
    "outputs": "choice",
    "probabilities": "choice",
    "activity": "unit",
    "x": "coordinate",
}


@ensure_interruptible()
def trace(
    run: Run,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    greedy: bool = True,
    env: Task | None = None,
    key: Array | None = None,
) -> "xarray.Dataset":
    """Record the trajectory (rollout) that `evaluate` follows with the same arguments.

    Args:
        run: A single trained run, not a batch.
        episodes: The budget in episodes. If this and `steps` are None, it is 1.
        steps: The budget in steps, instead of `episodes`.
        greedy: If False, the agent explores as it did at the end of training. Default: True.
        env: A task with the same observation and action sizes as `run.env`. None means `run.env`.
        key: A single PRNG key. None derives one from `run.key`, as `evaluate` does.

    Returns:
        A dataset with one transition per index of the dimension `step`, as `replay` returns. Its
        variables are `episode`, `observation`, `action`, `reward`, `terminal`, `next_observation`,
        and the `signals` of the agent and the task at the time that the action was selected.

    Raises:
        ValueError: If the sizes of `env` differ from those of `run.env`, or the run has a fault.

    Examples:
        >>> import jax
        >>> import jaxchaos as jc
        >>> run = jc.train(jc.TabularQ(), jc.GridWorld(), jax.random.key(0), episodes=20)
        >>> dict(jc.trace(run, steps=50).sizes)
        {'step': 50, 'choice': 4}
    """
    episodes = 1 if episodes is None and steps is None else episodes
    job = make_evaluation_job(run, episodes, steps, greedy, env, key)
    if find_python_task(job.loop.env):
        recorder = TrajectoryRecorder(lambda setup, carry: get_step_data(setup.tree, carry.tree))
        evaluation, error = train_on_host(job, recorder.record_step)
        if error:
            raise error
    else:
        recorder = TrajectoryRecorder(get_step_data)
        recorder.record_episodes(runner := JobRunner(CompiledJob(job), job))
        evaluation = runner.run_to_end()
    evaluation.raise_faults()
    return recorder.to_dataset(int(evaluation.steps))


@component
class _ActionNames:
    """Strings as static pytree data, so that a compiled program can return them."""

    names: tuple[str, ...]


def get_step_data(setup: Setup, carry: Carry) -> dict[str, Any]:
    """Return the values to record between two iterations."""
    names = tuple(map(str, setup.env.action_names))
    return {
        _ACTION_NAMES_KEY: _ActionNames(names if len(names) == setup.env.spec.actions else ()),
        **setup.loop.agent.signals(carry.agent_state),
        **setup.env.at(setup.loop.get_clock(carry.elapsed)).signals(carry.env_output.env_state),
        "observation": carry.observation,
        "action": carry.action,
        "reward": carry.env_output.reward,
        "terminal": carry.env_output.terminal,
        **carry.elapsed._asdict(),
    }


class TrajectoryRecorder:
    """Records `get_data(setup, state)` between the iterations of a run.

    It uses a separate program, so recording cannot change the run's executable or its rounding.
    """

    def __init__(self, get_data: Callable[[Any, Any], dict[str, Array]]) -> None:
        self._get_data = get_data
        self._batches = list[list[np.ndarray]]()  # Each holds the leaves of consecutive snapshots.

    def record_step(self, runner: Any) -> int:
        """Record the current state of `runner`, and return the number of finished episodes."""
        if not self._batches:
            self._program = Program(self._get_data, runner.setup, runner.state)
        return self._append_batch([runner.call_program(self._program)])

    def record_episodes(self, runner: JobRunner, episodes: Sequence[int] | None = None) -> None:
        """Record each iteration of the sorted `episodes`, or of all if None, and skip the rest."""
        episode = self.record_step(runner)
        progress, iteration = 0.0, 0
        while progress < 1 and (episodes is None or (episodes and episode <= episodes[-1])):
            target = episodes[bisect.bisect_left(episodes, episode)] if episodes else episode
            # An episode takes at least two iterations, and a call must not cross a chunk boundary.
            skip_count = min(2 * (target - episode - 1), CHUNK_LENGTH - iteration % CHUNK_LENGTH)
            snapshots = []
            # Nothing is transferred inside this loop, so its calls are dispatched asynchronously.
            for count in [skip_count] if skip_count > 0 else [1] * _ITERATIONS_PER_TRANSFER:
                progress = runner.advance(1, count)
                iteration += count
                snapshots.append(runner.call_program(self._program))
            episode = self._append_batch(snapshots)
            if skip_count > 0:
                self._batches.pop()

    def to_dataset(self, steps: int, episodes: Sequence[int] | None = None) -> "xarray.Dataset":
        """Return the transitions among the first `steps` that belong to `episodes`, or to any.

        A transition combines one snapshot with the outcome in the next.
        """
        import xarray

        data = jax.tree.unflatten(
            self._program.structure, map(np.concatenate, zip(*self._batches, strict=True))
        )
        action_names = data.pop(_ACTION_NAMES_KEY).names
        columns = {name: values[:-1] for name, values in data.items()} | {
            "reward": data["reward"][1:],
            "terminal": data["terminal"][1:],
            "next_observation": data["observation"][1:],
        }
        mask = (np.diff(data["step"]) > 0) & (columns["step"] <= steps)
        mask &= episodes is None or np.isin(columns["episode"], episodes)
        return xarray.Dataset(
            {name: (_get_dimensions(name, x.ndim), x[mask]) for name, x in columns.items()},
            attrs={"actions": list(action_names)} if action_names else {},
        )

    def _append_batch(self, snapshots: list[list[Any]]) -> int:
        """Transfer `snapshots` to the host, and return the episode count of the last."""
        self._batches.append([np.stack(leaves) for leaves in zip(*snapshots, strict=True)])
        return int(jax.tree.unflatten(self._program.structure, self._batches[-1])["episode"][-1])


def _get_dimensions(name: str, rank: int) -> list[str]:
    dimension = _DIMENSION_NAMES.get(name.removeprefix("next_")) if rank == 2 else None
    return ["step", *(dimension or f"{name}_axis{axis}" for axis in range(rank - 1))]
