"""Gradient descent through optax, for networks whose first layer reads the observation."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxchaos.backend.batching import tree_where
from jaxchaos.backend.leaves import is_key
from jaxchaos.backend.tables import add_to_row
from jaxchaos.core.interfaces import PyTree


class Layers(NamedTuple):
    """The trainable weights of a network."""

    from_input: Array  # (inputs, n): multiplied by the observation.
    from_hidden: Array  # (actions, hidden units)


def init_optimizer(optimizer: optax.GradientTransformation, layers: Layers, seed: Array) -> PyTree:
    """Return the initial optimiser state, with any PRNG key in it derived from the run's `seed`."""

    def fold_into_run_key(key: Array) -> Array:
        run_key = jax.random.wrap_key_data(seed, impl="threefry2x32")
        return jax.random.fold_in(run_key, jax.random.key_data(key)[-1])

    return jax.tree.map(lambda x: fold_into_run_key(x) if is_key(x) else x, optimizer.init(layers))


def apply_gradient(
    optimizer: Callable[..., optax.GradientTransformation],
    learning_rate: float,
    layers: Layers,
    optimizer_state: PyTree,
    row_selectors: tuple[Array, Array],
    gradient: Layers,
    should_update: Array,
    input_rate_multiplier: float | Array = 1.0,
) -> tuple[Layers, PyTree]:
    """Return the layers and the optimiser state after one update.

    Args:
        optimizer: Function from `learning_rate` to an optax optimiser.
        row_selectors: The observation and the action, which select the rows of each layer.
        gradient: With respect to `observation @ from_input`, and to `from_hidden` or the action's
            row of it. It must be zero unless `should_update`.
        should_update: If False, `layers` and `optimizer_state` are returned unchanged.
        input_rate_multiplier: Under SGD, multiplies the update of `from_input`. Under another
            optimiser, its excess over 1 is applied as an extra SGD step: Adam would normalise a
            larger gradient away, and overshoot with a larger learning rate.
    """
    transformation = optimizer(learning_rate)
    if optimizer is optax.sgd:
        # SGD changes only the selected rows, so its cost is independent of the number of states.
        (input_update, hidden_update), _ = transformation.update(gradient, optimizer_state)
        updates = Layers(input_rate_multiplier * input_update, hidden_update)
        return Layers(*map(_add_to_rows, layers, row_selectors, updates)), optimizer_state

    zeros = jax.tree.map(jnp.zeros_like, layers)
    dense_gradient = Layers(*map(_add_to_rows, zeros, row_selectors, gradient))
    (input_update, hidden_update), next_state = transformation.update(
        dense_gradient, optimizer_state, layers
    )
    extra_step = (input_rate_multiplier - 1) * learning_rate * dense_gradient.from_input
    next_layers = optax.apply_updates(layers, Layers(input_update - extra_step, hidden_update))
    return tree_where(should_update, (next_layers, next_state), (layers, optimizer_state))


def _add_to_rows(weights: Array, selector: Array, update: Array) -> Array:
    """Add a matrix `update`, or a row times `selector`, which is a vector or a one-hot index."""
    if update.shape == weights.shape:
        return weights + update
    if selector.ndim:
        return weights + jnp.outer(selector, update)
    return add_to_row(weights, selector, update)
