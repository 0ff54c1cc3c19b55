"""Actor-critic learning whose policy follows the Fisher-Eigen (replicator) equation.

Equation numbers are those of Der and Herrmann, "Self-adjusting reinforcement learning".
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxchaos.agents.common.td_learning import (
    compute_td_error,
    get_greedy_mask,
    require_discrete_states,
)
from jaxchaos.backend.leaves import is_concrete
from jaxchaos.backend.numerics import sample_index
from jaxchaos.backend.rows import Row
from jaxchaos.backend.tables import StateTable
from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Agent, Spec, TimeStep


class FisherEigenState(NamedTuple):
    table: StateTable  # (states, actions + 1): the action probabilities, then the state value.
    action: Array

    @property
    def probabilities(self) -> Array:
        """The policy, of shape (states, actions)."""
        return self.table.array[..., :-1]

    @property
    def values(self) -> Array:
        """The state values, of shape (states,)."""
        return self.table.array[..., -1]


@component
class FisherEigen(Agent):
    """A tabular actor-critic whose policy follows replicator dynamics.

    The online rule of Der and Herrmann, "Self-adjusting reinforcement learning", with the paper's
    equation numbers:

        td_error = reward + discount * V(next state) - V(state)
        p(state, action) += td_error / tau_p                       (15)
        V(state) += td_error / tau_v                               (16)

    Actions are sampled from `p`, whose rows are renormalised after each update. The task needs
    integer observations and discrete actions. A run's `agent_state` has `probabilities`, of shape
    (states, actions), and `values`, of shape (states,).

    Args:
        tau_p: Time constant (inverse learning rate) of the policy. Default: 30.0.
        tau_v: Time constant (inverse learning rate) of the state values. Default: 30.0.
        discount: Discount factor. Default: 0.9.
        floor: Minimum probability of each action; must be below `1 / actions`. Default: 0.01.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.FisherEigen(tau_p=100)
        FisherEigen(tau_p=100.0)
    """

    tau_p: float = field(30.0, above=0)
    tau_v: float = field(30.0, above=0)
    discount: float = field(0.9, at_least=0, at_most=1)
    floor: float = field(0.01, at_least=0, at_most=1)

    def draws(self, spec: Spec) -> int:
        return 1

    def init(self, weights: None, spec: Spec) -> FisherEigenState:
        table = StateTable.create_filled(
            spec.inputs, jnp.ones(spec.choices) / spec.choices, jnp.zeros(())
        )
        return FisherEigenState(table, jnp.int32(0))

    def step(
        self, weights: None, state: FisherEigenState, now: TimeStep, draws: Array
    ) -> tuple[FisherEigenState, Array, Array]:
        probabilities, value = state.table.row[:-1], state.table.row[-1]
        next_entry = state.table.read_row(now.observation)

        td_error = compute_td_error(now, self.discount, next_entry.row[-1], value)
        probabilities = probabilities.at[state.action].add(td_error / self.tau_p)  # (15)
        value = value + td_error / self.tau_v  # (16)

        table = state.table.write_and_seek(
            self.normalize(probabilities), value, when=now.learn, to=next_entry
        )
        policy = table.row[:-1]
        action = sample_index(get_greedy_mask(policy.array) if now.greedy else policy, draws[0])
        return FisherEigenState(table, action), action, jnp.isfinite(value)

    def normalize(self, probabilities: Row) -> Row:
        """Rescale one state's action probabilities to sum to 1, with none below `floor`.

        Args:
            probabilities: Unnormalised probabilities, one per action.

        Returns:
            `floor` for each action, plus the remaining probability mass in proportion to the
            action's excess over `floor`.
        """
        excess = (probabilities - self.floor).clip(1e-12)
        return self.floor + (1 - len(probabilities) * self.floor) / excess.sum() * excess

    def signals(self, state: FisherEigenState) -> dict[str, Array]:
        return {"probabilities": state.table.row[:-1].array, "value": state.table.row[-1]}

    def check(self, spec: Spec) -> None:
        require_discrete_states(self, spec)
        if is_concrete(self.floor) and self.floor * spec.choices >= 1:
            raise ValueError(
                f"FisherEigen.floor must be below 1/{spec.choices} on a task with "
                f"{spec.choices} actions, not {self.floor}: the policy could not change"
            )
