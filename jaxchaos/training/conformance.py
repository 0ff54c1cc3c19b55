"""`check`: a conformance test of an agent and a task against their interfaces."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.leaves import to_numpy
from jaxchaos.backend.tracing import Program, call_compiled, check_static_indices
from jaxchaos.core.interfaces import Agent, PyTree, Task, TimeStep
from jaxchaos.training import contract
from jaxchaos.training.budget import Budget, Count
from jaxchaos.training.chunks import Setup
from jaxchaos.training.job import TrainingJob
from jaxchaos.training.loop import Carry
from jaxchaos.training.run import FIRST_FAULT
from jaxchaos.training.seeds import make_key
from jaxchaos.training.train import train

_ITERATION_COUNT = 60


def check(agent: Agent, env: Task) -> None:
    """Test that an agent and a task conform to their interfaces, over 60 loop iterations.

    The requirements are:

    - Every method is pure, and can be traced, also under `jax.vmap`.
    - Each state keeps its pytree structure, shapes and dtypes.
    - Discrete observations and actions are in range, and rewards are finite.
    - The agent learns nothing while `now.learn` is False.

    Args:
        agent: The agent to test.
        env: The task to test. It must be written in JAX.

    Raises:
        ValueError: For the first violation, with the name of the method that caused it.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.check(jc.TabularQ(), jc.GridWorld())
    """
    job = TrainingJob.from_arguments(agent, env, make_key(0), Budget(steps=10 * _ITERATION_COUNT))
    with check_static_indices():
        _require_pure_methods(job)
    setup, carry = call_compiled(TrainingJob.start, job)
    generator = np.random.default_rng(0)
    all_draws = [
        [generator.random(size) for size in job.loop.get_sample_counts()]
        for _ in range(_ITERATION_COUNT)
    ]
    run_iteration = Program(_run_iteration, setup, carry, all_draws[0])
    carries = [carry]
    for draws in all_draws:
        carry = run_iteration(setup, carry, draws)
        carries.append(carry._replace(agent_state=None))  # The state can be large.
        _require_valid_outputs(agent, env, carry)
        if carry.status >= FIRST_FAULT:
            setup.finalize(carry).raise_faults()

    # State that is not learned, such as a reservoir's, may change with `learn` False. Replaying the
    # same inputs twice must nevertheless end in the same state.
    step_frozen = Program(_step_frozen, setup, carry, carries[-1], all_draws[0][0])

    def run_frozen(state: PyTree) -> PyTree:
        for before, after, draws in zip(carries, carries[1:], all_draws, strict=False):
            state = step_frozen(setup, before._replace(agent_state=state), after, draws[0])
        return state

    state = run_frozen(carry.agent_state)
    for (path, first_leaf), second_leaf in zip(
        jax.tree.leaves_with_path(state), jax.tree.leaves(run_frozen(state)), strict=True
    ):
        if to_numpy(first_leaf).tobytes() != to_numpy(second_leaf).tobytes():
            raise ValueError(
                f"{type(agent).__name__}.step updates {contract.format_state_path(path)} while "
                "now.learn is False, as it is at an episode's first step and in evaluation: guard "
                "the update with now.learn"
            )
    keys = jax.random.split(job.key, 2)
    jax.eval_shape(jax.vmap(lambda key: train(agent, env, key, steps=_ITERATION_COUNT)), keys)


def _require_valid_outputs(agent: Agent, env: Task, carry: Carry) -> None:
    if not np.isfinite(reward := float(carry.env_output.reward)):
        raise ValueError(f"{type(env).__name__}.step returned the reward {reward}")
    for description, index, count in (
        (f"{type(agent).__name__}.step returned action", carry.action, env.spec.actions),
        (f"{type(env).__name__}.observe returned state", carry.observation, env.spec.states),
    ):
        if isinstance(count, int) and not 0 <= index < count:
            raise ValueError(f"{description} {index}, outside the range 0 to {count - 1}")


def _run_iteration(setup: Setup, carry: Carry, draws: list[Array]) -> Carry:
    return setup.loop.run_iteration(setup.env, setup.weights, carry, *draws)[0]


def _step_frozen(setup: Setup, before: Carry, after: Carry, draws: Array) -> PyTree:
    """Repeat an agent step with `learn` False. The reward is changed, so that an agent that
    ignores `learn` has a non-zero error to learn from."""
    loop = dataclasses.replace(setup.loop, learn=False)
    env_output = after.env_output._replace(reward=after.env_output.reward + 1)
    env = setup.env.at(loop.get_clock(before.elapsed))
    return loop.step_agent(env, setup.weights, before, env_output, draws)[0].agent_state


def _require_pure_methods(job: TrainingJob) -> None:
    """Raise unless each method is pure and each `step` preserves the layout of its state."""
    agent, spec = job.loop.agent, job.loop.env.spec
    agent_draws, reset_draws, step_draws = map(np.zeros, job.loop.get_sample_counts())
    clock = job.loop.get_clock(Count(jnp.int32(0), jnp.int32(0)))
    env = Program(lambda env: env.prepare().at(clock), job.loop.env).shapes

    def trace_twice(owner: Any, method: str, *args: Any, static_args: tuple = ()) -> Any:
        """Return the shapes of a method's result. A pure method gives the same program twice."""

        def call(owner: Any, *args: Any) -> Any:
            return contract.call_method(owner, method, spec, *args, *static_args)

        first, second = (Program(call, owner, *args) for _ in range(2))
        if first.fingerprint != second.fingerprint:
            raise ValueError(
                f"{type(owner).__name__}.{method} is impure: two calls with the same arguments "
                "differ. Take random numbers from draws, and keep all mutable values in the state"
            )
        return first.shapes

    env_state = trace_twice(env, "reset", reset_draws)
    weights = trace_twice(agent, "build", job.key, static_args=(spec,))
    env_result = trace_twice(env, "step", env_state, spec.make_zero_action(), step_draws)
    contract.require_same_layout(env, "step", env_state, env_result[0])
    trace_twice(env, "observe", env_state)
    agent_state = trace_twice(agent, "init", weights, static_args=(spec,))
    false = jnp.bool(False)
    timestep = TimeStep(
        spec.make_zero_observation(), jnp.zeros(()), false, false, false, False, clock
    )
    agent_result = trace_twice(agent, "step", weights, agent_state, timestep, agent_draws)
    contract.require_same_layout(agent, "step", agent_state, agent_result[0])
