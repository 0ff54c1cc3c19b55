"""Probes for three largest Lyapunov exponents of a reservoir agent.

Each propagates one tangent vector through the run, and reports its mean logarithmic growth per
step. The vector keeps its direction from one episode to the next.
"""

from abc import abstractmethod
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.agents.chaotic_q import ChaoticQ
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import Probe, Step
from jaxchaos.training.probes import Totals


class _Exponent(Probe):
    """The record holds the probe's own reservoir state, the unit tangent vector and the totals."""

    @abstractmethod
    def _propagate_tangent(
        self, agent: ChaoticQ, step: Step, free_state: Array, tangent: Array
    ) -> tuple[Array, Array]:
        """Return `free_state` and `tangent` after one step."""

    def _get_tangent_size(self, agent: ChaoticQ, step: Step) -> int:
        return agent.units

    def init(self, step: Step, slots: int) -> Any:
        if not hasattr(step.agent, "reservoir") or not hasattr(step.agent, "forward"):
            raise ValueError(f"{type(self).__name__} needs a reservoir agent, not {step.agent!r}")
        agent = cast(ChaoticQ, step.agent)  # Or a user's class with the same interface.
        vector = np.random.default_rng(0).uniform(-1, 1, self._get_tangent_size(agent, step))
        tangent = jnp.asarray(vector / np.linalg.norm(vector))
        return jnp.asarray(vector[: agent.units]), tangent, Totals.create_empty(slots)

    def update(self, record: Any, step: Step) -> Any:
        free_state, tangent, totals = record
        next_state, next_tangent = self._propagate_tangent(
            cast(ChaoticQ, step.agent), step, free_state, tangent
        )
        growth = jnp.linalg.norm(next_tangent)
        tangent = jnp.where(step.moved & (growth > 0), next_tangent / growth, tangent)
        totals = totals.add(step.slot, step.moved, jnp.log(growth))
        return jnp.where(step.moved, next_state, free_state), tangent, totals

    def result(self, record: Any) -> Array:
        return record[2].get_means()[:, 0]


@component
class FreeExponent(_Exponent):
    """The largest Lyapunov exponent of the autonomous reservoir, in nats per step.

    The probe runs its own copy of the agent's reservoir, without input, feedback or resets, and
    averages the logarithmic growth of a tangent vector over each episode or window. It needs a
    reservoir agent, such as `ChaoticQ`.

    Examples:
        >>> import jaxchaos as jc
        >>> record = {"exponent": jc.FreeExponent()}  # For `train` or `sweep`.
    """

    def _propagate_tangent(
        self, agent: ChaoticQ, step: Step, free_state: Array, tangent: Array
    ) -> tuple[Array, Array]:
        zero_outputs = jnp.zeros(step.env.spec.choices)
        timestep = step.now._replace(
            observation=jnp.zeros(len(step.weights.features.input)), first=jnp.bool(False)
        )

        def step_reservoir(activity: Array) -> Array:
            state = step.agent_state._replace(activity=activity, outputs=zero_outputs)
            return agent.features(step.weights.features, state, timestep, jnp.zeros(0))

        return jax.jvp(step_reservoir, (free_state,), (tangent,))


@component
class DrivenExponent(_Exponent):
    """The largest conditional Lyapunov exponent of the driven reservoir, in nats per step.

    It is measured along the run, with the inputs and the feedback held fixed, and averaged over
    each episode or window. It excludes the effect of a perturbation on the action, the environment
    and learning. It needs a reservoir agent, such as `ChaoticQ`.

    Examples:
        >>> import jaxchaos as jc
        >>> record = {"exponent": jc.DrivenExponent()}  # For `train` or `sweep`.
    """

    def _propagate_tangent(
        self, agent: ChaoticQ, step: Step, free_state: Array, tangent: Array
    ) -> tuple[Array, Array]:
        def step_reservoir(activity: Array) -> Array:
            return _run_forward_pass(agent, step, activity=activity)[0]

        return free_state, jax.jvp(step_reservoir, (step.agent_state.activity,), (tangent,))[1]


@component
class ClosedLoopExponent(_Exponent):
    """The largest Lyapunov exponent of the reservoir with its output feedback, in nats per step.

    Unlike in `DrivenExponent`, a perturbation also passes through the readout and the feedback
    weights. Its effect on the action, the environment and learning is still excluded. The probe
    needs a reservoir agent, such as `ChaoticQ`.

    Examples:
        >>> import jaxchaos as jc
        >>> record = {"exponent": jc.ClosedLoopExponent()}  # For `train` or `sweep`.
    """

    def _get_tangent_size(self, agent: ChaoticQ, step: Step) -> int:
        return agent.units + step.env.spec.choices

    def _propagate_tangent(
        self, agent: ChaoticQ, step: Step, free_state: Array, tangent: Array
    ) -> tuple[Array, Array]:
        def step_reservoir(state: Array) -> Array:
            activity, outputs = jnp.split(state, [agent.units])
            return jnp.concatenate(
                _run_forward_pass(agent, step, activity=activity, outputs=outputs)
            )

        state = jnp.append(step.agent_state.activity, step.agent_state.outputs)
        return free_state, jax.jvp(step_reservoir, (state,), (tangent,))[1]


def _run_forward_pass(agent: ChaoticQ, step: Step, **state_fields: Array) -> tuple[Array, Array]:
    """Repeat the step's forward pass with `state_fields` replaced, on the scaled observation."""
    timestep = step.now._replace(observation=step.next_agent_state.observation)
    state = step.agent_state._replace(**state_fields)
    return agent.forward(step.weights, state, timestep, jnp.zeros(0))
