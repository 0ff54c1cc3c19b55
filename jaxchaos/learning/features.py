"""Random Fourier and radial basis features, and the recomputation of recurrent features."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.batching import tree_where
from jaxchaos.backend.numerics import dot, sample_normal
from jaxchaos.core.interfaces import PyTree
from jaxchaos.learning.replay_buffer import Transition


def sample_fourier_weights(key: Array, input_size: int, feature_count: int) -> tuple[Array, Array]:
    """Sample frequencies (input_size, feature_count) and phases (feature_count,), in cycles.

    Each feature has its own log-normal bandwidth, so the features cover several length scales
    around 1. A phase has a standard deviation of one cycle, so it is uniform to 1e-8.
    """
    normals = sample_normal(key, input_size + 2, feature_count)
    bandwidths = jnp.exp(normals[:1] / 2) / (2 * jnp.pi)
    return bandwidths * normals[2:], normals[1]


def compute_fourier_features(
    inputs: Array, frequencies: Array, phases: Array, frequency_scale: float = 1.0
) -> Array:
    """Compute the random Fourier features (feature_count,) of `inputs` (input_size,).

    They are `sin(2 pi (frequency_scale * inputs @ frequencies + phases))`.
    """
    return _approximate_sine(frequency_scale * dot(inputs, frequencies) + phases)


def _approximate_sine(cycles: Array) -> Array:
    """Approximate `sin(2 pi cycles)` to 0.001 with a polynomial."""
    cycles -= jnp.round(cycles)
    parabola = 8 * cycles * (1 - 2 * jnp.abs(cycles))
    return parabola * (0.775 + 0.225 * jnp.abs(parabola))


def compute_radial_features(inputs: Array, centers: Array, shape_parameter: float) -> Array:
    """Compute multiquadric radial basis functions, `sqrt(|inputs - center|^2 + shape_parameter^2)`.

    `inputs` has shape (input_size,), `centers` (input_size, center_count), and the result
    (center_count,). Unlike a Gaussian, a multiquadric needs no width that matches the data.
    """
    squared_distances = (inputs**2).sum() - 2 * dot(inputs, centers) + (centers**2).sum(0)
    return jnp.sqrt(jnp.maximum(squared_distances, 0) + shape_parameter**2)


def recompute_features(
    segment: Transition,
    initial_state: PyTree,
    step_fn: Callable[[PyTree, Transition], PyTree],
    output_fn: Callable[[PyTree], Array],
) -> Array:
    """Rerun a recurrent feature map over a stored segment, as after a change of its normaliser.

    Args:
        segment: One segment of a `ReplayBuffer`.
        initial_state: The recurrent state at the first step of `segment`. The earlier steps may
            have been evicted, so it is used as it is, unless that step starts an episode.
        step_fn: Maps the previous recurrent state and a step to the next state.
        output_fn: Maps a recurrent state to its features. It is vectorised over the steps.

    Returns:
        The features, with shape (steps, features).
    """

    def step(state: PyTree, inputs: tuple[Transition, Array]) -> tuple[PyTree, PyTree]:
        transition, should_step = inputs
        return (tree_where(should_step, step_fn(state, transition), state),) * 2

    should_step = segment.is_first | (jnp.arange(len(segment.is_first)) > 0)
    return jax.vmap(output_fn)(lax.scan(step, initial_state, (segment, should_step))[1])
