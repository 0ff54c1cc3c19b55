"""Fixed-step integration of a vector field by the classical Runge-Kutta method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_REFINEMENT_FACTOR = 4  # A reference solution has this many times the substeps.
# The forward and backward error allowed in one step, relative to the range of each coordinate.
_FORWARD_TOLERANCE, _BACKWARD_TOLERANCE = 0.01, 1e-3


class RK4Integrator(NamedTuple):
    """Integrates `dx/dt = field(x)` in steps of `dt`, each of `substeps` fourth-order steps."""

    field: Callable[[Array], Array]
    dt: Any
    substeps: Any

    def step(self, x: Array, disturbances: Array | None = None) -> Array:
        """Return the state a time `dt` after `x`. Each row of `disturbances`, (substeps,
        coordinates), is added to the field during one substep."""
        h = self.dt / self.substeps

        def take_substep(index: Array, x: Array) -> Array:
            def compute_rate(x: Array) -> Array:
                return (
                    self.field(x) if disturbances is None else self.field(x) + disturbances[index]
                )

            k1 = compute_rate(x)
            k2 = compute_rate(x + h / 2 * k1)
            k3 = compute_rate(x + h / 2 * k2)
            return x + h / 6 * (k1 + 2 * (k2 + k3) + compute_rate(x + h * k3))

        return lax.fori_loop(0, self.substeps, take_substep, x)

    def integrate_trajectory(self, x: Array, state_count: int) -> Array:
        """Return `x` and the states after it, with shape (state_count, coordinates)."""
        return lax.scan(lambda x, _: (self.step(x), x), x, length=state_count)[1]

    def integrate_reference(self, starts: Array, sample_count: int, stride: Any) -> Array:
        """Return every `stride`-th state from each of `starts`, integrated with finer substeps,
        with shape (starts, sample_count, coordinates)."""
        reference = self._replace(
            dt=self.dt * stride, substeps=_REFINEMENT_FACTOR * self.substeps * stride
        )
        return jax.vmap(lambda x: reference.integrate_trajectory(x, sample_count))(starts)

    def is_step_too_long(self, trajectories: Array) -> Array:
        """Return whether a step from any state of the reference `trajectories` is inaccurate."""
        is_finite = find_finite_rows(trajectories)
        ranges = jnp.where(is_finite[:, None], jnp.ptp(trajectories, 1), 0).max(0)
        # Over a long step, chaos amplifies any error. So an error is allowed to be as large as the
        # effect of rounding, or of a small perturbation of the state.
        states = trajectories[:, :-1].reshape(-1, trajectories.shape[2]).T
        perturbed = states * (1 + 1e-6) + _BACKWARD_TOLERANCE * ranges[:, None]
        refinement_factors = jnp.array([1, _REFINEMENT_FACTOR, _REFINEMENT_FACTOR])

        def step_batch(states_and_factor: tuple[Array, Array]) -> Array:
            refined = self._replace(substeps=states_and_factor[1] * self.substeps)
            next_states = jax.vmap(refined.step, 1, 0)(states_and_factor[0])
            return next_states.reshape(trajectories[:, :-1].shape)

        result, reference, perturbed = lax.map(
            step_batch, (jnp.stack([states, states, perturbed]), refinement_factors)
        )
        rounding = 1e-5 * jnp.abs(trajectories[:, :-1])
        errors = (
            jnp.abs(result - reference) - jnp.nan_to_num(jnp.abs(perturbed - reference)) - rounding
        )
        is_accurate = (errors <= _FORWARD_TOLERANCE * ranges[None, None]).all((1, 2))
        # No step is short enough for a trajectory that diverges, so only its first step is checked.
        first_change = jnp.abs(reference[:, 0] - trajectories[:, 0]).max(1)
        is_first_accurate = errors[:, 0].max(1) <= _FORWARD_TOLERANCE * first_change
        is_first_accurate |= ~find_finite_rows(jax.vmap(self.field)(trajectories[:, 0]))
        return ~jnp.where(is_finite, is_accurate, is_first_accurate).all()


def find_finite_rows(rows: Array) -> Array:
    """Return a mask of the slices along the first axis of `rows` that are entirely finite."""
    return jnp.isfinite(rows.reshape(len(rows), -1)).all(1)
