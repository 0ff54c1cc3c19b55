"""A system and its frozen controller as one differentiable map."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from jaxchaos.backend.dependencies import find_live_state
from jaxchaos.core.interfaces import PyTree, TimeStep
from jaxchaos.dynamics.tangents import MapStepper
from jaxchaos.training import contract
from jaxchaos.training.run import Run
from jaxchaos.training.train import make_evaluation_job


def make_closed_loop(run: Run) -> tuple[MapStepper, Array]:
    """Return the closed loop of `run` and its initial state: the system's coordinates, followed by
    the floating-point values in the controller's state that change and that affect the system."""
    if not run.env.spec.box:
        raise ValueError(
            "discrete actions have no derivative, so the exponents would omit the controller: use "
            "a task whose actions are a Box"
        )
    job = make_evaluation_job(run, 1, None, True, None, None)
    setup, carry = job.start()
    clock = job.loop.get_clock(carry.elapsed)
    agent_count, reset_count, step_count = job.loop.get_sample_counts()
    env, false = setup.env.at(clock), jnp.bool(False)

    def draw_uniforms(step_index: Array | int) -> tuple[Array, Array]:
        sample_count = agent_count + max(reset_count, step_count)
        uniforms = jax.random.uniform(jax.random.fold_in(job.key, step_index), (sample_count,))
        return uniforms[:agent_count], uniforms[agent_count:]

    def step_agent(
        env_state: PyTree, reward: Array, state: PyTree, is_first: Array, uniforms: Array
    ) -> PyTree:
        observation = contract.observe(env, env_state)
        now = TimeStep(observation, reward, is_first, false, false, True, clock)
        return contract.step_agent(run.agent, env.spec, setup.weights, state, now, uniforms)[:2]

    def step_leaves(leaves: list[Array]) -> list[Array]:
        env_state, agent_state, action, step_index = jax.tree.unflatten(structure, leaves)
        agent_uniforms, env_uniforms = draw_uniforms(step_index)
        env_state, reward, _ = contract.step_env(env, env_state, action, env_uniforms[:step_count])
        outputs = step_agent(env_state, reward, agent_state, false, agent_uniforms)
        return jax.tree.leaves((env_state, *outputs, step_index + 1))

    agent_uniforms, env_uniforms = draw_uniforms(0)
    env_state = env.reset(env_uniforms[:reset_count])
    outputs = step_agent(env_state, jnp.zeros(()), carry.agent_state, ~false, agent_uniforms)
    leaves, structure = jax.tree.flatten((env_state, *outputs, jnp.int32(1)))

    # Keep the leaves on which the system depends. A replay buffer, for example, is only written.
    varying_indices = find_live_state(step_leaves, leaves, len(jax.tree.leaves(env_state)))
    float_indices = [i for i in varying_indices if leaves[i].dtype == jnp.result_type(float)]
    x0, unravel = ravel_pytree([leaves[i] for i in float_indices])

    def step(x: Array, time: Array, discrete_leaves: dict[int, Array]) -> tuple[Array, PyTree]:
        float_leaves = dict(zip(float_indices, unravel(x), strict=True))
        current_leaves = dict(enumerate(leaves)) | discrete_leaves | float_leaves
        next_leaves = step_leaves(list(current_leaves.values()))
        next_x = ravel_pytree([next_leaves[i] for i in float_indices])[0]
        return next_x, {i: next_leaves[i] for i in discrete_leaves}

    return MapStepper(step, {i: leaves[i] for i in varying_indices if i not in float_indices}), x0
