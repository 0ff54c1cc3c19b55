"""A state value and an advantage that is quadratic in the action, both linear in their weights."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxchaos.backend.numerics import compute_safe_sqrt, dot
from jaxchaos.learning.replay_buffer import Transition, shift_to_next_step


class Critic(NamedTuple):
    """For features `x`, of which the actor uses the first `len(slope)`, and an action `a`:

        V(x)    = value x
        A(x, a) = baseline x + a (slope x) - curvature a^2 / 2

    Actions are normalised to [-1, 1]. The methods take segments, and put the action axis first.
    """

    value: Array  # (features,)
    baseline: Array  # (features,)
    slope: Array  # (actor features, action size): the gradient of A at a = 0.
    curvature: Array  # (action size,)

    @property
    def advantage_weights(self) -> Array:
        """The weights of A as one vector, in the order of the Gram matrix."""
        return jnp.concatenate([self.baseline, self.slope.ravel(), self.curvature])

    def replace_weights(self, value: Array, advantage_weights: Array) -> "Critic":
        indices = [len(value), len(value) + self.slope.size]
        baseline, slope, curvature = jnp.split(advantage_weights, indices)
        return Critic(value, baseline, slope.reshape(self.slope.shape), curvature)

    def predict(self, segments: Transition, actor: Array) -> tuple[Array, Array, Array, Array]:
        """Return the value, baseline, slopes and action of `actor` at each step, in one product."""
        padding = (0, len(self.value) - len(actor)), (0, 0)
        action_weights = jnp.pad(jnp.hstack([self.slope, actor]), padding)
        weights = jnp.vstack([self.value, self.baseline, action_weights.T])
        rows = segments.float_features.reshape(-1, len(self.value))
        outputs = dot(weights, rows.T).reshape(-1, *segments.is_valid.shape)
        slopes, actions = jnp.split(outputs[2:], 2)
        return outputs[0], outputs[1], slopes, jnp.clip(actions, -1, 1)

    def compute_action_advantage(self, slopes: Array, actions: Array) -> Array:
        """Compute `A(x, a) - A(x, 0)`."""
        return (actions * (slopes - self.curvature[:, None, None] / 2 * actions)).sum(0)

    def compute_gram(self, segments: Transition) -> Array:
        """Compute X^T X for the columns (regressors of A, norm of the action, reward).

        The regressors of V are the first of those of A, so one matrix serves both.
        """
        features, (is_valid, actions) = segments.float_features, get_outgoing_actions(segments)
        actions = jnp.moveaxis(actions, 0, -1)
        products = features[..., : len(self.slope), None] * actions[..., None, :]
        columns = [
            features * is_valid[..., None],
            products.reshape(*is_valid.shape, -1),
            -(actions**2) / 2,
            compute_safe_sqrt(jnp.sum(actions**2, -1, keepdims=True)),
            (shift_to_next_step(segments.reward) * is_valid)[..., None],
        ]
        rows = jnp.concatenate(columns, -1).reshape(is_valid.size, -1)
        return dot(rows.T, rows)

    def compute_xty(self, segments: Transition, values: Array, advantages: Array) -> "Critic":
        """Compute X^T y for the targets `values` and `advantages`, in the layout of the weights."""
        is_valid, actions = get_outgoing_actions(segments)
        targets = jnp.stack([values * is_valid, advantages * is_valid])
        targets = jnp.concatenate([targets, actions * advantages[None]]).reshape(-1, is_valid.size)
        xty = dot(targets, segments.float_features.reshape(is_valid.size, -1))
        curvature_xty = -(actions**2 * advantages[None]).sum((1, 2)) / 2
        return Critic(xty[0], xty[1], xty[2:, : len(self.slope)].T, curvature_xty)

    def compute_transfer_xty(self, old: Transition, new: Transition) -> "Critic":
        """Compute X^T y for the features of `new`, with the predictions on `old` as targets."""
        values, baselines, slopes, _ = self.predict(old, self.slope)
        advantages = baselines + self.compute_action_advantage(slopes, get_outgoing_actions(old)[1])
        return self.compute_xty(new, values, advantages)


def get_outgoing_actions(segments: Transition) -> tuple[Array, Array]:
    """Return whether a valid transition leaves each step, and its action or else zeros."""
    is_valid = shift_to_next_step(segments.is_valid)
    return is_valid, shift_to_next_step(jnp.moveaxis(segments.action, -1, 0)) * is_valid[None]
