"""Running the loop in chunks of iterations whose random numbers are sampled together."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.batching import apply_if_any, reduce_max_over_batch, tree_where
from jaxchaos.backend.jobs import CHUNK_LENGTH
from jaxchaos.backend.kernels import compile_as_single_kernel
from jaxchaos.backend.rows import take_row
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import PyTree, Task
from jaxchaos.training.loop import Carry, Loop, has_derived_properties
from jaxchaos.training.probes import EPISODES, compute_episode_curves
from jaxchaos.training.run import HEALTHY, Run
from jaxchaos.training.seeds import AGENT_STREAM, RESET_STREAM, STEP_STREAM, sample_rows


@component
class Setup:
    """The constants of a run. `env` and `weights` are prepared."""

    loop: Loop
    env: Task
    key: Any
    weights: PyTree

    def advance(self, carry: Carry, chunk_count: Any, chunk_length: Any) -> tuple[Carry, Array]:
        """Run up to `chunk_count` chunks, and return the carry and the completed fraction."""
        carry = _run_chunks(self, carry, chunk_count, chunk_length)
        return carry, self.loop.get_progress(self.loop.get_elapsed(carry), carry.status)

    def run_chunk(self, carry: Carry, chunk_length: Any) -> Carry:
        """Run `chunk_length` <= `CHUNK_LENGTH` iterations, then `Agent.update` if it is due."""
        if not self.loop.has_update:
            return _run_iterations(self, carry, chunk_length)
        carry = compile_as_single_kernel(_run_iterations, cache_trace=False)(
            self, carry, chunk_length
        )
        return apply_if_any(
            partial(self.loop.update_agent, self.weights),
            carry,
            (carry.iteration % CHUNK_LENGTH == 0) & ~self.loop.is_finished(carry),
        )

    def finalize(self, carry: Carry) -> Run:
        """Convert the last carry to a `Run`. Records are NaN from a divergence or fault onwards."""
        loop, budget, elapsed = self.loop, self.loop.budget, carry.healthy_elapsed
        is_valid = (carry.status == HEALTHY) | (
            jnp.arange(budget.record_count) < budget.get_record_index(budget.get_elapsed(elapsed))
        )
        mask_rows = jax.vmap(lambda is_row_valid, row: jnp.where(is_row_valid, row, jnp.nan))
        records = {
            name: mask_rows(is_valid, probe.result(carry.records[name]))
            for name, probe in loop.probes.items()
        }
        lengths, returns = compute_episode_curves(records.pop(EPISODES))
        error_flags = loop.compute_error_flags(self.env.at(loop.get_clock(carry.elapsed)), carry)
        return Run(
            agent=loop.agent,
            env=loop.env,
            key=self.key,
            weights=jax.tree.map(_clear_derived, self.weights, is_leaf=has_derived_properties),
            agent_state=carry.final_agent_state if loop.end_mode == "keep" else carry.agent_state,
            episode_length=lengths,
            episode_return=returns,
            records=records,
            steps=elapsed.step,
            episodes=elapsed.episode,
            trained=loop.get_absolute_count(jax.tree.map(lambda n: n * loop.learn, elapsed)),
            status=carry.status,
            messages=(*loop.agent.faults(self.weights), *error_flags),
        )


@partial(compile_as_single_kernel, cache_trace=False)
def _run_chunks(setup: Setup, carry: Carry, chunk_count: Any, chunk_length: Any) -> Carry:
    return lax.while_loop(
        lambda state: (
            (state[0] < chunk_count) & reduce_max_over_batch(~setup.loop.is_finished(state[1]))
        ),
        lambda state: (state[0] + 1, setup.run_chunk(state[1], chunk_length)),
        (0, carry),
    )[1]


def _run_iterations(setup: Setup, start: Carry, iteration_count: Any) -> Carry:
    loop, key = setup.loop, setup.key
    offset = loop.get_absolute_count(start.elapsed)
    agent_size, reset_size, step_size = loop.get_sample_counts()
    # The task's samples are indexed by episode and by step, so they do not depend on the agent.
    # An episode takes at least two iterations, which bounds the number of resets in a chunk.
    tables = (
        sample_rows(
            key, AGENT_STREAM, loop.get_absolute_iteration(start), CHUNK_LENGTH, agent_size
        ),
        sample_rows(key, RESET_STREAM, offset.episode, CHUNK_LENGTH // 2 + 1, reset_size),
        sample_rows(key, STEP_STREAM, offset.step, CHUNK_LENGTH, step_size),
    )

    def run_iteration(state: tuple[Any, Carry]) -> tuple[Any, Carry]:
        index, carry = state
        step_index, episode_index = jax.tree.map(jnp.subtract, carry.elapsed, start.elapsed)
        draws = map(take_row, tables, (index, episode_index, step_index))
        result = loop.update_records(*loop.run_iteration(setup.env, setup.weights, carry, *draws))
        if loop.end_mode == "keep":
            is_last = loop.is_finished(result) & ~loop.is_finished(carry)
            copy_state = partial(tree_where, is_last, result.agent_state)
            result = result._replace(
                final_agent_state=apply_if_any(copy_state, carry.final_agent_state, is_last)
            )
        return index + 1, result

    def should_continue(state: tuple[Any, Carry]) -> Array:
        return (state[0] < iteration_count) & (
            loop.end_mode != "stop" or ~loop.is_finished(state[1])
        )

    return lax.while_loop(should_continue, run_iteration, (jnp.int32(0), start))[1]


def _clear_derived(node: Any) -> Any:
    """Return `node` without the values of its precomputed `derived` properties."""
    return dataclasses.replace(node) if has_derived_properties(node) else node
