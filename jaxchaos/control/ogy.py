"""The controller of Ott, Grebogi and Yorke for the periodic orbits of a map."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.numerics import dot
from jaxchaos.backend.rows import take_row
from jaxchaos.backend.tracing import call_compiled
from jaxchaos.control.baselines import (
    ClassicalController,
    make_continuous_task,
    require_natural_target,
)
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import Box, Spec, Task, TimeStep
from jaxchaos.dynamics.state_space import linearize
from jaxchaos.envs.chaotic.map_control import MapControl
from jaxchaos.envs.chaotic.system import get_system
from jaxchaos.training.run import Run
from jaxchaos.training.train import train

_PERIOD_COUNT = 64  # Of the backward power iteration that finds the stable manifold's normals.


def ogy(env: Task) -> Run:
    """Design the controller of Ott, Grebogi and Yorke (OGY) for a map.

    It observes the exact state. It applies the offset of the parameter that, in the linearised map,
    puts the next state on the stable manifold of the target:

        control = -(n A offset) / (n B)

    Here `offset` is the state minus the nearest point of the target, A and B are the Jacobians with
    respect to the state and the parameter, and `n` is the manifold's normal at the next point. If
    that control is outside the range of the task's `controls`, it applies zero.

    Args:
        env: A task that controls a map.

    Returns:
        A run of one episode, for `evaluate_control`, `control_time` or `trace`. Its task is the
        `MapControl` inside `env`, with a `Box` of controls.

    Raises:
        TypeError: If `env` does not control a map.
        ValueError: If a subclass's `distance` or `on_target` puts `target()` off target.

    Examples:
        >>> import jaxchaos as jc
        >>> round(float(jc.ogy(jc.LogisticControl()).agent.gains[0, 0]), 2)
        9.28
    """
    controller = build_ogy_controller(env)
    return train(controller, make_continuous_task(get_system(env)), jax.random.key(0), episodes=1)


@component
class OgyController(ClassicalController):
    """The agent of `ogy`: linear feedback on the offset from the nearest target point.

    Attributes:
        points: The target, (period, coordinates).
        gains: The feedback gain at each point, (period, coordinates).
        limits: The control input is zero if it would be outside this range.
    """

    points: Any
    gains: Any
    limits: Box

    def init(self, weights: None, spec: Spec) -> None:
        return None

    def step(
        self, weights: None, state: None, now: TimeStep, draws: Array
    ) -> tuple[None, Array, Array]:
        offsets = now.observation[None] - self.points
        index = jnp.argmin(jnp.abs(offsets).max(axis=1))
        control = dot(take_row(jnp.asarray(self.gains), index), take_row(offsets, index))
        is_allowed = (control >= self.limits.low) & (control <= self.limits.high)
        return None, jnp.where(is_allowed, control, 0), jnp.bool(True)


def build_ogy_controller(env: Task) -> OgyController:
    """Return the OGY controller for the map that `env` is or wraps."""
    system = get_system(env, MapControl).prepare()
    points = system.target()
    require_natural_target(system, "ogy")
    return OgyController(points, call_compiled(_compute_gains, system), system.control_range)


def _compute_gains(system: MapControl) -> Array:
    points = system.orbit.points
    _, *jacobians = jax.vmap(lambda x: linearize(system.dynamics.step, x, jnp.zeros(())))(points)

    def propagate_normal(next_normal: Array, jacobians: tuple[Array, ...]) -> tuple[Array, Array]:
        """Return the stable manifold's normal and the gain at the point before `next_normal`."""
        normal = dot(next_normal, jacobians[0])
        return normal / jnp.linalg.norm(normal), -normal / dot(next_normal, jacobians[1])

    sequence = tuple(jnp.concatenate([x] * _PERIOD_COUNT) for x in jacobians)
    gains = lax.scan(propagate_normal, jnp.ones_like(points[0]), sequence, reverse=True)[1]
    return gains[: system.period]
