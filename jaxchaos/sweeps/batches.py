"""Pure functions that train a batch of seeds and configurations under `vmap`.

The configurations of one seed share its weights, so their matrix-vector products become one
matrix product. Values that are equal across configurations, such as the clock and the random
numbers in an environment with fixed-length episodes, are computed once.

Stores hold a hash of these programs. Changing the order of operations or of pytree leaves here or
in `outcomes` makes every existing store reject further runs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.dependencies import find_batched_outputs
from jaxchaos.backend.kernels import compile_as_single_kernel
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import PyTree, Task
from jaxchaos.sweeps.layout import BatchLayout
from jaxchaos.sweeps.outcomes import Outcome, compute_outcome
from jaxchaos.sweeps.paths import format_leaf_path
from jaxchaos.training.chunks import Setup
from jaxchaos.training.loop import Carry, Loop
from jaxchaos.training.seeds import make_key

# Continuous batching replaces finished runs once they exceed this fraction of the active runs.
_MAX_IDLE_FRACTION = 0.05


@component
class BatchJob:
    """A job for `JobRunner` that trains every configuration with every seed.

    Attributes:
        loop: The training loop, with the values that all configurations share.
        field_values: The value in each configuration, by the dotted path of a field of `loop`.
        seeds: The seeds, padded to the size in `layout`.
        seed_count: The number of seeds that are not padding.
        config_mask: Whether each configuration is requested, rather than padding.
        layout: The shape of the batch.
        measure: The function that is applied to each finished run.
    """

    loop: Loop
    field_values: dict[str, Any]
    seeds: Any
    seed_count: Any
    config_mask: Any
    layout: BatchLayout
    measure: Callable[..., Any] | None = None

    def make_loop(self, values: dict[str, Array]) -> Loop:
        """Return the loop of the configuration with these field values."""
        return jax.tree.map_with_path(
            lambda path, leaf: values.get(format_leaf_path(path), leaf), self.loop
        )

    def map_seeds(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _apply_vmap(self.layout.seed_count, function, 0, 0)

    def map_configs(
        self, function: Callable[..., Any], in_axes: Any, out_axes: Any = 0
    ) -> Callable[..., Any]:
        return _apply_vmap(self.layout.config_count, function, in_axes, out_axes)

    def start(self) -> tuple["BatchSetup", Carry]:
        """Build the weights of each seed and the initial carry of each run."""
        keys = self.map_seeds(make_key)(self.seeds)
        weights = self.map_seeds(self.loop.build)(keys)

        def prepare_env(values: dict[str, Array]) -> Task:
            return self.make_loop(values).env.prepare()

        def trace_carry(values: dict[str, Array]) -> Carry:
            """Trace a loop over chunks, as a dependency may reach a leaf only after several."""
            loop, env = self.make_loop(values), prepare_env(values)
            first_weights = _take(weights, 0) if self.layout.seed_count > 1 else weights
            setup = Setup(loop, env, make_key(0), first_weights)
            carry = loop.start(env, first_weights)
            return lax.while_loop(lambda _: False, lambda x: setup.run_chunk(x, 1), carry)

        # One configuration needs no axis. Under continuous batching each run has its own clock,
        # so every leaf of the carry is batched.
        has_config_axis = self.layout.config_count > 1
        env_axes, env_is_batched = (
            _find_batched_leaves(prepare_env, self) if has_config_axis else (None, (False,))
        )
        carry_axes, carry_is_batched = (
            _find_batched_leaves(trace_carry, self)
            if has_config_axis and not self.layout.uses_continuous_batching
            else (0, (has_config_axis,))
        )
        env = self.map_configs(prepare_env, 0, env_axes)(self.field_values)

        def start_run(values: dict[str, Array], env: Task, weights: PyTree) -> Carry:
            return self.make_loop(values).start(env, weights)

        start_seed = self.map_configs(start_run, (0, env_axes, None), carry_axes)
        carries = self.map_seeds(functools.partial(start_seed, self.field_values, env))(weights)
        return BatchSetup(self, env, keys, weights, env_is_batched, carry_is_batched), carries


@component
class BatchSetup:
    """The values that are constant while a batch runs.

    Attributes:
        batch: The job.
        env: The prepared environment of each configuration.
        keys: The PRNG key of each seed.
        weights: The weights of each seed.
        env_is_batched: Whether each leaf of `env` has a configuration axis, or one flag for all.
        carry_is_batched: The same for the leaves of the carry.
    """

    batch: BatchJob
    env: Task
    keys: Any
    weights: PyTree
    env_is_batched: tuple[bool, ...]
    carry_is_batched: tuple[bool, ...]

    def advance(self, carries: Carry, chunk_count: Any, chunk_length: Any) -> tuple[Carry, Array]:
        """Return the new carries and the mean progress, which is 1 only if all runs have ended."""
        batch, layout = self.batch, self.batch.layout
        seed_mask = jnp.arange(layout.seed_count) < batch.seed_count
        run_mask = seed_mask[:, None] & jnp.broadcast_to(
            batch.config_mask, (1, layout.config_count)
        )
        run_chunks = BatchSetup._run_subset if layout.uses_continuous_batching else _run_lanes
        carries = run_chunks(self, run_mask, carries, chunk_count, chunk_length)
        progress = _get_progress(batch, run_mask, carries)
        is_finished = jnp.all(progress == 1)
        return carries, jnp.where(is_finished, 1, jnp.minimum(progress.mean(where=run_mask), 0.999))

    def _run_subset(
        self, run_mask: Array, carries: Carry, chunk_count: Any, chunk_length: Any
    ) -> Carry:
        """Gather the runs with the most remaining work, advance them, and scatter them back."""
        batch, layout = self.batch, self.batch.layout
        seed_indices, config_indices = layout.select_active_runs(
            1 - _get_progress(batch, run_mask, carries)
        )
        index, subset = layout.make_index(seed_indices, config_indices), self
        if layout.seeds_per_row > 1:
            keys, weights = _take((self.keys, self.weights), seed_indices.squeeze())
            subset = dataclasses.replace(subset, keys=keys, weights=weights)
        if layout.config_count > 1:
            values = _take(batch.field_values, config_indices.squeeze())
            env = _take(self.env, config_indices.squeeze(), self.env_is_batched)
            subset = dataclasses.replace(
                subset, batch=dataclasses.replace(batch, field_values=values), env=env
            )
        active_mask = run_mask[seed_indices, config_indices]
        active = _run_lanes(subset, active_mask, _take(carries, index), chunk_count, chunk_length)
        return jax.tree.map(lambda x, y: x.at[index].set(y, unique_indices=True), carries, active)

    def finalize(self, carries: Carry) -> Outcome:
        """Return the outcomes of all runs, with leading axes (seeds, configurations)."""
        batch, env_axes = self.batch, _get_vmap_axes(self.env, self.env_is_batched)

        def finalize_run(values: Any, env: Task, key: Array, weights: Any, carry: Carry) -> Outcome:
            run = Setup(batch.make_loop(values), env, key, weights).finalize(carry)
            return compute_outcome(run, batch.measure)

        def finalize_seed(key: Array, weights: PyTree, carries: Carry) -> PyTree:
            in_axes = 0, env_axes, None, None, _get_vmap_axes(carries, self.carry_is_batched)
            outcomes = batch.map_configs(finalize_run, in_axes)(
                batch.field_values, self.env, key, weights, carries
            )
            return _restore_axis(outcomes, batch.layout.config_count)

        outcomes = batch.map_seeds(finalize_seed)(self.keys, self.weights, carries)
        return _restore_axis(outcomes, batch.layout.seed_count)

    def get_first_run(self, carries: Carry) -> tuple[Setup, Carry]:
        """Return the setup and carry of the first seed and the first requested configuration."""
        batch, key, weights = self.batch, self.keys, self.weights
        if batch.layout.seed_count > 1:
            key, weights, carries = _take((key, weights, carries), 0)
        index = jnp.argmax(batch.config_mask)
        values = _take(batch.field_values, index, (batch.layout.config_count > 1,))
        env = _take(self.env, index, self.env_is_batched)
        setup = Setup(batch.make_loop(values), env, key, weights)
        return setup, _take(carries, index, self.carry_is_batched)


@functools.partial(compile_as_single_kernel, cache_trace=False)
def _run_lanes(
    setup: BatchSetup, run_mask: Array, carries: Carry, chunk_count: Any, chunk_length: Any
) -> Carry:
    """Advance the active runs by `chunk_count` chunks, or until they finish or need a refill."""
    batch, layout = setup.batch, setup.batch.layout
    env_axes = _get_vmap_axes(setup.env, setup.env_is_batched)
    carry_axes = _get_vmap_axes(carries, setup.carry_is_batched)

    def run_chunk(values: Any, env: Task, key: Array, weights: PyTree, carry: Carry) -> Carry:
        return Setup(batch.make_loop(values), env, key, weights).run_chunk(carry, chunk_length)

    in_axes = 0, env_axes, None, None, carry_axes
    run_seed = _apply_vmap(layout.lane_count, run_chunk, in_axes, carry_axes)
    # Under continuous batching, each active seed has its own selection of configurations.
    has_selection = layout.uses_continuous_batching and layout.config_count > 1
    config_axes = (0, env_axes) if has_selection else (None, None)
    run_seeds = _apply_vmap(layout.row_count, run_seed, (*config_axes, 0, 0, 0), 0)

    def count_unfinished(carries: Carry) -> Array:
        return (_get_progress(batch, run_mask, carries) < 1).sum()

    def should_continue(state: tuple[Any, Carry]) -> Array:
        return (state[0] < chunk_count) & (count_unfinished(state[1]) >= min_unfinished)

    def body(state: tuple[Any, Carry]) -> tuple[Any, Carry]:
        return state[0] + 1, run_seeds(
            batch.field_values, setup.env, setup.keys, setup.weights, state[1]
        )

    max_idle = (
        count_unfinished(carries) * _MAX_IDLE_FRACTION
        if layout.uses_continuous_batching
        else count_unfinished(carries)
    )
    min_unfinished = jnp.maximum(count_unfinished(carries) - max_idle, 1)
    return lax.while_loop(should_continue, body, (0, carries))[1]


def _get_progress(batch: BatchJob, run_mask: Array, carries: Carry) -> Array:
    """Return each run's completed fraction, in the shape of `run_mask`. Padding has 1."""
    elapsed, status = (
        x.reshape(len(run_mask), -1) for x in (batch.loop.get_elapsed(carries), carries.status)
    )
    return jnp.where(run_mask, batch.loop.get_progress(elapsed, status), 1)


def _apply_vmap(
    size: int, function: Callable[..., Any], in_axes: Any, out_axes: Any
) -> Callable[..., Any]:
    """Apply `vmap` unless `size` is 1, since XLA is faster without an axis of length 1."""
    return function if size == 1 else jax.vmap(function, in_axes, out_axes, axis_size=size)


def _restore_axis(tree: PyTree, size: int) -> PyTree:
    """Add the leading axis that `_apply_vmap` omits if `size` is 1."""
    return jax.tree.map(lambda x: x[None], tree) if size == 1 else tree


def _take(tree: PyTree, index: Any, is_batched: tuple[bool, ...] = (True,)) -> PyTree:
    """Index the leading axis of the batched leaves."""
    axes = _get_vmap_axes(tree, is_batched)
    return jax.tree.map(lambda leaf, axis: leaf if axis is None else leaf[index], tree, axes)


def _get_vmap_axes(tree: PyTree, is_batched: tuple[bool, ...]) -> PyTree:
    """Return a tree with 0 for each batched leaf and None for the others."""
    leaves, structure = jax.tree.flatten(tree)
    axes = [0 if flag else None for flag in is_batched]
    return jax.tree.unflatten(structure, axes * len(leaves) if len(axes) == 1 else axes)


def _find_batched_leaves(
    function: Callable[[Any], PyTree], batch: BatchJob
) -> tuple[PyTree, tuple[bool, ...]]:
    """Return which outputs of `function` depend on the configuration, as axes and as flags."""
    shapes, flags = find_batched_outputs(function, _take(batch.field_values, 0))
    is_batched = tuple(flags) or (False,)
    return _get_vmap_axes(shapes, is_batched), is_batched
