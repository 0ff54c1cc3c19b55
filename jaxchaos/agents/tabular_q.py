"""Tabular Q-learning (Watkins)."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxchaos.agents.common.exploration import Boltzmann, Exploration
from jaxchaos.agents.common.schedules import Constant, Schedule
from jaxchaos.agents.common.td_learning import compute_td_error, require_discrete_states
from jaxchaos.backend.tables import StateTable
from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Agent, Spec, TimeStep


@component
class TabularState:
    table: StateTable  # One row per state: the Q-values, then the exploration rule's memory.
    action: Any
    actions: int  # The number of actions.

    @property
    def q(self) -> Array:
        """The Q-values, of shape (states, actions)."""
        return self.table.array[..., : self.actions]

    @property
    def memory(self) -> Array:
        """The exploration rule's statistics, with one row per state."""
        return self.table.array[..., self.actions :]


@component
class TabularQ(Agent):
    """Tabular Q-learning with any exploration rule.

        Q(state, action) += learning_rate * schedule(clock) * td_error

    The task needs integer observations and discrete actions. A run's `agent_state.q` is the
    Q-table, of shape (states, actions).

    Args:
        learning_rate: Initial step size. Default: 0.1.
        discount: Discount factor. Default: 0.9.
        exploration: Action selection rule; `Boltzmann()` by default.
        schedule: Multiplier of `learning_rate` over time; `Constant()` by default.

    Examples:
        >>> import jax
        >>> import jaxchaos as jc
        >>> run = jc.train(jc.TabularQ(), jc.GridWorld(), jax.random.key(0), episodes=20)
        >>> run.agent_state.q.shape
        (121, 4)

        The annealing of Der and Herrmann:

        >>> jc.TabularQ(schedule=jc.PowerLaw(), exploration=jc.Boltzmann(schedule=jc.Linear()))
        TabularQ(exploration=Boltzmann(schedule=Linear()), schedule=PowerLaw())
    """

    learning_rate: float = field(0.1, at_least=0)
    discount: float = field(0.9, at_least=0, at_most=1)
    exploration: Exploration = Boltzmann()
    schedule: Schedule = Constant()

    def draws(self, spec: Spec) -> int:
        return self.exploration.draws

    def init(self, weights: None, spec: Spec) -> TabularState:
        q = jnp.full(spec.choices, self.exploration.get_initial_value(), float)
        table = StateTable.create_filled(spec.inputs, q, self.exploration.init_memory(spec.choices))
        return TabularState(table, jnp.int32(0), spec.choices)

    def step(
        self, weights: None, state: TabularState, now: TimeStep, draws: Array
    ) -> tuple[TabularState, Array, Array]:
        action_count = state.actions
        q, memory = state.table.row[:action_count], state.table.row[action_count:].array
        next_entry = state.table.read_row(now.observation)

        next_value = next_entry.row[:action_count].max()
        td_error = compute_td_error(now, self.discount, next_value, q[state.action])
        q_update = self.learning_rate * self.schedule(now.clock) * td_error
        q = q.at[state.action].add(q_update)
        memory = self.exploration.update_memory(
            memory, jnp.arange(action_count) == state.action, q_update
        )

        table = state.table.write_and_seek(q, memory, when=now.learn, to=next_entry)
        action = self.exploration.select_action(
            table.row[:action_count].array, now, draws, table.row[action_count:].array
        )
        return TabularState(table, action, action_count), action, jnp.isfinite(q[state.action])

    def signals(self, state: TabularState) -> dict[str, Array]:
        return {"outputs": state.table.row[: state.actions].array}

    def check(self, spec: Spec) -> None:
        require_discrete_states(self, spec)
