"""The training loop shared by `train`, `sweep`, `replay`, `check` and `Controller`.

In each iteration the task resets or applies the previous action, the agent steps, and the probes
update their records. An episode of n transitions takes n + 1 iterations, so the agent receives the
final observation and can bootstrap from it at a time limit.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxchaos.backend import threefry
from jaxchaos.backend.batching import reduce_max_over_batch, tree_where
from jaxchaos.backend.numerics import add_compensated
from jaxchaos.core.components import component, get_derived_names, precompute_properties
from jaxchaos.core.interfaces import Agent, Clock, Probe, PyTree, Step, Task, TimeStep
from jaxchaos.training import contract, seeds
from jaxchaos.training.budget import Budget, Count
from jaxchaos.training.run import DIVERGED, FIRST_FAULT, HEALTHY

MAX_ITERATIONS = 2_100_000_000  # The counters are int32.


class EnvOutput(NamedTuple):
    """The result of the task's reset or step."""

    env_state: PyTree
    reward: Array
    terminal: Array


class Carry(NamedTuple):
    """The state of the loop. Checkpoints store its leaves by position, so keep their order."""

    agent_state: PyTree
    final_agent_state: PyTree  # `agent_state` at the last step if `end_mode` is "keep", else None.
    env_output: EnvOutput
    observation: Array
    action: Array
    episode_length: Array  # Steps in the current episode, or -1 if the next iteration resets.
    episode_return: tuple[Array, Array]  # The running sum and its Kahan compensation.
    iteration: Array
    elapsed: Count
    healthy_elapsed: Count  # `elapsed` up to the first divergence or fault.
    status: Array
    records: dict[str, PyTree]


@component
class Loop:
    """The definition of a run, with the pure functions that advance its `Carry`.

    The methods take `env` and `weights` prepared, that is, with `derived` properties precomputed.
    Stores hash the traced programs, so the order of operations matters. That includes each read of
    `Task.spec`, which adds operations if the bounds of a `Box` are traced.

    Attributes:
        start_count: The training counts of the run that this one resumes, if any.
        end_mode: What follows the last step. An unbatched run can "stop". A batch element must run
            padding iterations, with learning disabled, until the whole batch has finished: "idle"
            does only that, and "keep" also stores `Carry.final_agent_state`.
    """

    agent: Agent
    env: Task
    budget: Budget
    probes: dict[str, Probe]
    start_count: Count | None = None
    learn: bool = True
    greedy: bool = False
    end_mode: Literal["stop", "idle", "keep"] = "stop"

    def build(self, key: Array, weights: PyTree = None) -> PyTree:
        """Return the agent's prepared weights, built from `key` unless `weights` is given."""
        if weights is None:
            spec, key = self.env.spec, threefry.fold_in(key, seeds.BUILD_STREAM)
            weights = contract.call_method(self.agent, "build", spec, key, spec)
        return jax.tree.map(precompute_properties, weights, is_leaf=has_derived_properties)

    def start(self, env: Task, weights: PyTree, agent_state: PyTree = None) -> Carry:
        """Return the carry before the first reset."""
        spec = self.env.spec
        int_zero, float_zero = jnp.int32(0), jnp.zeros(())
        if agent_state is None:
            agent_state = contract.call_method(self.agent, "init", spec, weights, spec)
        count = Count(int_zero, int_zero)
        draws = [jnp.zeros(size) for size in self.get_sample_counts()]
        env_state = _make_zero_result(
            lambda: contract.call_method(env.at(self.get_clock(count)), "reset", spec, draws[1])
        )
        carry = Carry(
            agent_state=jax.tree.map(jnp.asarray, agent_state),
            final_agent_state=None,
            env_output=EnvOutput(env_state, float_zero, jnp.bool(False)),
            observation=spec.make_zero_observation(),
            action=spec.make_zero_action(),
            episode_length=int_zero - 1,
            episode_return=(float_zero, float_zero),
            iteration=int_zero,
            elapsed=count,
            healthy_elapsed=count,
            status=compute_status(self.agent.faults(weights), FIRST_FAULT),
            records={},
        )
        # A loop carry needs fixed dtypes, so take them from the result of one iteration.
        next_carry, step = _make_zero_result(
            lambda: self.run_iteration(env, weights, carry, *draws)
        )
        agent_state = jax.tree.map(_cast_weak_type, carry.agent_state, next_carry.agent_state)
        contract.require_same_layout(self.agent, "step", agent_state, next_carry.agent_state)
        return carry._replace(
            agent_state=agent_state,
            final_agent_state=agent_state if self.end_mode == "keep" else None,
            env_output=next_carry.env_output,
            records={
                name: probe.init(step, self.budget.record_count)
                for name, probe in self.probes.items()
            },
        )

    @property
    def has_update(self) -> bool:
        return self.learn and type(self.agent).update is not Agent.update

    def update_agent(self, weights: PyTree, carry: Carry) -> Carry:
        # All batch elements have the same iteration count. The reduction makes it unbatched, so a
        # `lax.cond` on it remains a branch under `vmap`.
        iteration = reduce_max_over_batch(carry.iteration)
        agent_state = contract.call_method(
            self.agent, "update", self.env.spec, weights, carry.agent_state, iteration
        )
        contract.require_same_layout(self.agent, "update", carry.agent_state, agent_state)
        return carry._replace(agent_state=agent_state)

    def run_iteration(
        self,
        env: Task,
        weights: PyTree,
        carry: Carry,
        agent_draws: Array,
        reset_draws: Array,
        step_draws: Array,
    ) -> tuple[Carry, Step]:
        """Reset or step the task, then step the agent."""
        env = env.at(self.get_clock(carry.elapsed))
        reset_output = contract.call_method(env, "reset", env.spec, reset_draws), 0, False
        step_output = contract.step_env(env, carry.env_output.env_state, carry.action, step_draws)
        env_output = EnvOutput(*tree_where(carry.episode_length < 0, reset_output, step_output))
        return self.step_agent(env, weights, carry, env_output, agent_draws)

    def step_agent(
        self,
        env: Task,
        weights: PyTree,
        carry: Carry,
        env_output: EnvOutput,
        draws: Array,
        is_truncated: Any = False,
    ) -> tuple[Carry, Step]:
        """Pass `env_output` to the agent and update the counters. `env` is from `Task.at`."""
        spec = env.spec
        env_state, reward, is_terminal = env_output
        is_active = self.get_elapsed(carry) < self.budget.total  # False for padding.
        is_first = carry.episode_length < 0
        was_healthy = carry.status == HEALTHY
        is_transition = is_active & ~is_first
        length = carry.episode_length + 1
        has_ended = is_transition & (is_terminal | is_truncated | (length >= spec.max_steps))
        elapsed = Count(carry.elapsed.step + is_transition, carry.elapsed.episode + has_ended)
        total, compensation = (jnp.where(is_first, 0, term) for term in carry.episode_return)
        episode_return = add_compensated(total, compensation, reward)

        timestep = TimeStep(
            observation=contract.observe(env, env_state),
            reward=reward,
            first=is_first,
            terminal=is_terminal,
            learn=is_transition & was_healthy & self.learn,
            greedy=self.greedy,
            clock=self.get_clock(carry.elapsed),
        )
        agent_state, action, is_finite = contract.step_agent(
            self.agent, spec, weights, carry.agent_state, timestep, draws
        )
        next_carry = carry._replace(
            agent_state=agent_state,
            env_output=env_output,
            observation=timestep.observation,
            action=action,
            episode_length=jnp.where(has_ended | ~is_active, -1, length),
            episode_return=episode_return,
            iteration=carry.iteration + 1,
            elapsed=elapsed,
        )

        status = compute_status(
            self.compute_error_flags(env, next_carry),
            first_code=FIRST_FAULT + len(jax.eval_shape(self.agent.faults, weights)),
            default=jnp.where(is_finite, HEALTHY, DIVERGED),
        )
        status = jnp.where(was_healthy & is_active, status, carry.status)
        is_healthy = status == HEALTHY
        healthy_elapsed = Count(
            carry.healthy_elapsed.step + (is_healthy & is_transition),
            carry.healthy_elapsed.episode + (is_healthy & has_ended),
        )
        record_index = self.budget.get_record_index(self.get_elapsed(carry))
        return next_carry._replace(status=status, healthy_elapsed=healthy_elapsed), Step(
            agent=self.agent,
            weights=weights,
            env=env,
            agent_state=carry.agent_state,
            env_state=carry.env_output.env_state,
            action=carry.action,
            next_agent_state=agent_state,
            next_env_state=env_state,
            now=timestep,
            moved=is_transition,
            ended=has_ended,
            length=length,
            episode_return=episode_return[0],
            slot=jnp.minimum(record_index, self.budget.record_count - 1),
        )

    def update_records(self, carry: Carry, step: Step) -> Carry:
        return carry._replace(
            records={
                name: probe.update(carry.records[name], step) for name, probe in self.probes.items()
            }
        )

    def get_elapsed(self, carry: Carry) -> Array:
        return self.budget.get_elapsed(carry.elapsed)

    def is_finished(self, carry: Carry) -> Array:
        return (self.get_elapsed(carry) >= self.budget.total) | ~(carry.status == HEALTHY)

    def get_progress(self, elapsed: Array, status: Array) -> Array:
        """Return the completed fraction of the budget, which is 1 only for a finished run."""
        is_finished = (elapsed >= self.budget.total) | (status != HEALTHY)
        return jnp.where(is_finished, 1, jnp.minimum(elapsed / self.budget.total, 0.999))

    def get_sample_counts(self) -> tuple[int, int, int]:
        """Return the number of uniform samples for an agent step, a reset and a task step."""
        spec = self.env.spec
        return (
            contract.call_method(self.agent, "draws", spec, spec),
            spec.reset_draws,
            spec.step_draws,
        )

    def get_absolute_count(self, count: Count) -> Count:
        return count if self.start_count is None else jax.tree.map(jnp.add, self.start_count, count)

    def get_absolute_iteration(self, carry: Carry) -> Array:
        return carry.iteration + sum(self.start_count or ())

    def get_clock(self, elapsed: Count) -> Clock:
        """Return the training time. If `learn` is False, it is fixed at the last training step."""
        if not self.learn:
            step, episode = (jnp.maximum(count - 1, 0) for count in self.start_count or (0, 0))
            return Clock(step, episode, jnp.ones(()))
        count = self.get_absolute_count(elapsed)
        offset = 0 if self.start_count is None else self.budget.get_elapsed(self.start_count)
        total = self.budget.total + offset
        return Clock(*count, self.budget.get_elapsed(count).astype(float) / total)

    def compute_error_flags(self, env: Task, carry: Carry) -> dict[str, Array]:
        """Return, for the message of each possible fault, whether the last iteration caused it."""
        spec = env.spec
        flags = dict(env.faults(carry.env_output.env_state))
        for description, index, count in (
            (f"{type(self.agent).__name__}.step chose an action", carry.action, spec.actions),
            (f"{type(self.env).__name__} returned a state", carry.observation, spec.states),
        ):
            if isinstance(count, int):  # The unsigned comparison also rejects negative indices.
                flags[f"{description} outside 0 to {count - 1}"] = index.astype(jnp.uint32) >= count
        return flags | {
            f"the run exceeded the limit of {MAX_ITERATIONS:,} steps and resets": (
                self.get_absolute_iteration(carry) > MAX_ITERATIONS
            )
        }


def has_derived_properties(node: Any) -> bool:
    return bool(get_derived_names(node))


def _make_zero_result(function: Callable[[], PyTree]) -> PyTree:
    """Return zeros with the shapes and dtypes of `function()`, without evaluating it."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(function))


def compute_status(flags: dict[str, Array], first_code: int, default: Any = HEALTHY) -> Array:
    """Return `first_code` plus the index of the first flag that is set, or else `default`."""
    for code, is_set in reversed(list(enumerate(flags.values(), first_code))):
        default = jnp.where(is_set, code, default)
    return jnp.asarray(default, jnp.int32)


def _cast_weak_type(initial: Array, stepped: Array) -> Array:
    """Give a weakly typed leaf, such as a Python 0, the dtype that it has after one step."""
    return initial.astype(stepped.dtype) if jax.typeof(initial).weak_type else initial
