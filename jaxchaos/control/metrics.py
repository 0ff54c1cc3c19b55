"""Control performance metrics of a run on a map, a flow or a field."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxchaos.backend.leaves import is_concrete
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import Probe, PyTree, Spec, Step, Task
from jaxchaos.envs.chaotic.system import get_system
from jaxchaos.envs.wrappers.base import Wrapper
from jaxchaos.training.contract import unwrap_action
from jaxchaos.training.job import require_unbatched_run
from jaxchaos.training.probes import Average, Totals
from jaxchaos.training.run import Run
from jaxchaos.training.train import evaluate

_MAX_DEFAULT_EPISODES, _MAX_DEFAULT_STEPS = 100, 100_000


@component
class ControlMetrics(Mapping[str, Any]):
    """The result of `evaluate_control`. It is also a mapping, so a `measure` can return it."""

    time_to_target: Any
    fraction_on_target: Any
    rms_distance: Any
    mean_force: Any

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Iterator[str]:
        return (field.name for field in dataclasses.fields(self))

    def __len__(self) -> int:
        return len(dataclasses.fields(self))

    def __repr__(self) -> str:
        is_scalar = all(is_concrete(x) and jnp.ndim(x) == 0 for x in self.values())
        entries = (f"{name}={x:.3g}" if is_scalar else f"{name}={x}" for name, x in self.items())
        return f"ControlMetrics({', '.join(entries)})"


def evaluate_control(
    run: Run,
    *,
    episodes: int | None = None,
    greedy: bool = True,
    env: Task | None = None,
    key: Array | None = None,
) -> ControlMetrics:
    """Measure how closely the frozen agent of a run tracks its target, and its control effort.

    This is pure, so it works under `jit` and as a sweep's `measure`.

    Args:
        run: A run on a task that controls a map, a flow or a field.
        episodes: The number of evaluation episodes. With None, 100 or as many as fit in 100,000
            steps.
        greedy: Whether exploration is off. Default: True.
        env: A task to evaluate on. With None, that of `run`.
        key: The random key of the episodes, as for `evaluate`. Pass the same one to compare
            controllers.

    Returns:
        Four scalars, as attributes and as keys. `time_to_target` is the mean number of steps until
        the state is first inside the window, or the episode's length if it never is. The others
        cover the second half of each episode: `fraction_on_target`; `rms_distance` from the target;
        and `mean_force`, the mean magnitude of each control input as a fraction of its bound.

    Raises:
        TypeError: If the task does not control a map, a flow or a field.

    Examples:
        >>> import jaxchaos as jc
        >>> metrics = jc.evaluate_control(jc.ogy(jc.LogisticControl(max_steps=1000)))
        >>> bool(metrics.fraction_on_target > 0.95), bool(metrics["mean_force"] < 0.01)
        (True, True)
    """
    require_unbatched_run("run", run)
    env = run.env if env is None else env
    get_system(env)  # Raises for any other kind of task.
    if episodes is None:
        episodes = min(max(_MAX_DEFAULT_STEPS // env.spec.max_steps, 1), _MAX_DEFAULT_EPISODES)
    record = {"time": _TimeToTarget(), "second_half": _SecondHalf()}
    records = evaluate(
        run, episodes=episodes, greedy=greedy, env=env, key=key, record=record
    ).records
    fraction_on_target, squared_distance, mean_force = records["second_half"].mean(0)
    return ControlMetrics(
        records["time"].mean(), fraction_on_target, jnp.sqrt(squared_distance), mean_force
    )


@component
class _SecondHalf(Average):
    """Averages `on_target`, the squared distance and the force fraction over the second half."""

    def counts(self, step: Step) -> Array:
        return step.moved & ((step.length > step.env.spec.max_steps // 2) | step.ended)

    def value(self, step: Step) -> Array:
        system = get_system(step.env)
        force = system.get_force(unwrap_action(step.env, step.action))
        force_fraction = jnp.abs(system.get_force_fraction(force)).mean()
        distance = system.compute_state_distance(step.next_env_state)
        is_on_target = system.is_state_on_target(step.next_env_state)
        return jnp.stack([is_on_target, distance**2, force_fraction])


@component
class _TimeToTarget(Probe):
    """Counts the steps of each episode before its state is first on target."""

    def init(self, step: Step, slots: int) -> tuple[Totals, Array]:
        return Totals.create_empty(slots), jnp.bool(False)

    def update(self, record: tuple[Totals, Array], step: Step) -> tuple[Totals, Array]:
        totals, has_arrived = record
        totals = totals.add(step.slot, step.moved, (~has_arrived).astype(float))
        has_arrived &= ~step.now.first
        return totals, has_arrived | get_system(step.env).is_state_on_target(step.next_env_state)

    def result(self, record: tuple[Totals, Array]) -> Array:
        return record[0].get_sums()[:, 0]


def control_time(run: Run, *, greedy: bool = True, steps: int = 20_000) -> Array:
    """Estimate the mean hitting time: the number of steps from a reset to the target's window.

    The frozen agent runs trials that each end on arrival, or time out after 200 steps of a map or
    `max_steps` of a flow or field. Only finished trials count. This is pure, so it can be part of
    a sweep's `measure`.

    Args:
        run: A run on a task that controls a map, a flow or a field.
        greedy: Whether exploration is off. Default: True.
        steps: The total number of steps of all trials. Default: 20000.

    Returns:
        A scalar, in steps.

    Raises:
        ValueError: If `steps` is less than the timeout of one trial.

    Examples:
        >>> import jaxchaos as jc
        >>> bool(jc.control_time(jc.ogy(jc.LogisticControl())) < 100)
        True
    """
    return _compute_mean_trial_return(run, 0, greedy, steps)


def share_held(run: Run, *, greedy: bool = True, steps: int = 20_000) -> Array:
    """Estimate the fraction of time on target after the first arrival.

    Each trial is one of `control_time`, followed by 50 steps of a map or a quarter of `max_steps`
    of a flow or field, over which the fraction is taken. It ignores the control effort, which
    `evaluate_control` reports. This is pure, so it can be part of a sweep's `measure`.

    Args:
        run: A run on a task that controls a map, a flow or a field.
        greedy: Whether exploration is off. Default: True.
        steps: The total number of steps of all trials. Default: 20000.

    Returns:
        A scalar from 0 to 1.

    Raises:
        ValueError: If `steps` is less than the maximum length of one trial.

    Examples:
        >>> import jaxchaos as jc
        >>> bool(jc.share_held(jc.ogy(jc.LogisticControl())) > 0.9)
        True
    """
    hold_steps = max(get_system(run.env).timeout_steps // 4, 1)
    return _compute_mean_trial_return(run, hold_steps, greedy, steps) / hold_steps


def _compute_mean_trial_return(run: Run, hold_steps: int, greedy: bool, steps: int) -> Array:
    if steps < (max_trial_steps := get_system(run.env).timeout_steps + hold_steps):
        raise ValueError(
            f"steps must be at least {max_trial_steps}, the maximum length of a trial, not {steps}"
        )
    env, record = _Trial(run.env, hold_steps), {"total": _FinishedReturn()}
    trials = evaluate(run, steps=steps, greedy=greedy, env=env, record=record)
    return trials.records["total"][0] / trials.episodes


@component
class _FinishedReturn(Probe):
    """Sums the integer returns of all finished episodes, and broadcasts that to every slot."""

    def init(self, step: Step, slots: int) -> Any:
        return jnp.int32(0), jnp.zeros(slots)

    def update(self, record: Any, step: Step) -> Any:
        total, zeros = record
        return total + jnp.where(step.ended, step.episode_return, 0).astype(jnp.int32), zeros

    def result(self, record: Any) -> Array:
        return record[0] + record[1]


class _TrialState(NamedTuple):
    inner: PyTree
    waiting_steps: Array
    holding_steps: Array


@component
class _Trial(Wrapper):
    """Ends `hold_steps` steps after the first arrival. The reward is 1 for each of those steps that
    is on target or, if `hold_steps` is 0, for each step before the arrival."""

    env: Task
    hold_steps: int

    @property
    def spec(self) -> Spec:
        max_steps = get_system(self.env).timeout_steps + self.hold_steps
        return dataclasses.replace(self.env.spec, max_steps=max_steps)

    def reset(self, draws: Array) -> _TrialState:
        return _TrialState(self.inner.reset(draws), jnp.int32(0), jnp.int32(0))

    def observe(self, state: _TrialState) -> Array:
        return self.inner.observe(state.inner)

    def faults(self, state: _TrialState) -> dict[str, Array]:
        return self.inner.faults(state.inner)

    def step(
        self, state: _TrialState, action: Array, draws: Array
    ) -> tuple[_TrialState, Array, Array]:
        system = get_system(self.inner)
        is_holding = system.is_state_on_target(state.inner) | (state.holding_steps > 0)
        is_holding |= state.waiting_steps >= system.timeout_steps
        inner = self.inner.step(state.inner, action, draws)[0]
        is_on_target = system.is_state_on_target(inner)
        state = _TrialState(
            inner, state.waiting_steps + ~is_holding, state.holding_steps + is_holding
        )
        if self.hold_steps:
            reward = (is_holding & is_on_target).astype(float)
            return state, reward, state.holding_steps >= self.hold_steps
        return state, (~is_holding).astype(float), is_holding | is_on_target
