"""Exploration rules: behaviour policies that select an action from a state's Q-values."""

from abc import ABC, abstractmethod
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxchaos.agents.common.schedules import Constant, Schedule
from jaxchaos.agents.common.td_learning import get_greedy_mask
from jaxchaos.backend.numerics import sample_index
from jaxchaos.backend.rows import reduce_max, reduce_sum
from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Clock, TimeStep


class Exploration(ABC):
    """Base class of action selection rules. A subclass implements `weights`.

    A rule may keep a vector of statistics per state, its memory, which only `TabularQ` stores.
    Every built-in rule except `Greedy` breaks ties at random.

    Attributes:
        draws: Number of uniform random samples that `select_action` needs.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxchaos as jc
        >>> @jc.component
        ... class Uniform(jc.Exploration):
        ...     def weights(self, values, memory, clock):
        ...         return jnp.ones_like(values)
        >>> jc.TabularQ(exploration=Uniform())
        TabularQ(exploration=Uniform())
    """

    draws = 1

    def init_memory(self, action_count: int) -> Array:
        """Create the memory of an unvisited state.

        Args:
            action_count: Number of actions.

        Returns:
            A vector, which is empty by default.
        """
        return jnp.zeros(0)

    def get_initial_value(self) -> float:
        """Return the initial Q-value."""
        return 0.0

    def update_memory(self, memory: Array, action_mask: Array, q_update: Array) -> Array:
        """Update a state's memory after a Q-learning step.

        Args:
            memory: The state's memory.
            action_mask: One-hot mask of the action taken, of shape (actions,).
            q_update: The scalar that was added to that action's Q-value.

        Returns:
            The new memory, of the same shape.
        """
        return memory

    @abstractmethod
    def weights(self, values: Array, memory: Array, clock: Clock) -> Array:
        """Compute unnormalised action probabilities.

        Args:
            values: The state's Q-values, of shape (actions,).
            memory: The state's memory.
            clock: The training time, for schedules.

        Returns:
            Non-negative weights, of shape (actions,).
        """

    def select_action(self, values: Array, now: TimeStep, draws: Array, memory: Any = ()) -> Array:
        """Sample an action from `weights`, or from the greedy actions if `now.greedy` is set.

        Args:
            values: The state's Q-values, of shape (actions,).
            now: The current time step.
            draws: Uniform samples on [0, 1), of which the last is used.
            memory: The state's memory; empty by default.

        Returns:
            The action index, a scalar.
        """
        weights = get_greedy_mask(values) if now.greedy else self.weights(values, memory, now.clock)
        return sample_index(weights, draws[-1])

    def require_no_table(self) -> None:
        """Raise `ValueError` if this rule has per-state memory or non-zero initial Q-values."""
        if self.init_memory(1).size or self.get_initial_value():
            raise ValueError(f"exploration={self!r} needs a table: use it with TabularQ")


@component
class Greedy(Exploration):
    """Deterministic greedy selection: the first action with the highest Q-value.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.TabularQ(exploration=jc.Greedy())
        TabularQ(exploration=Greedy())
    """

    draws = 0

    def weights(self, values: Array, memory: Array, clock: Clock) -> Array:
        return jnp.arange(len(values)) == jnp.argmax(values)

    def select_action(self, values: Array, now: TimeStep, draws: Array, memory: Any = ()) -> Array:
        return jnp.argmax(values).astype(jnp.int32)


@component
class EpsilonGreedy(Exploration):
    """A uniformly random action with probability `epsilon * schedule`, otherwise a greedy one.

    Args:
        epsilon: Initial probability of a random action. Default: 0.2.
        schedule: Multiplier of `epsilon` over time; `Constant()` by default.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.EpsilonGreedy(1, schedule=jc.Linear(end=0.05))
        EpsilonGreedy(epsilon=1.0, schedule=Linear(end=0.05))
    """

    epsilon: float = field(0.2, at_least=0, at_most=1)
    schedule: Schedule = Constant()

    def weights(self, values: Array, memory: Array, clock: Clock) -> Array:
        return _compute_epsilon_greedy(values, jnp.minimum(self.epsilon * self.schedule(clock), 1))


@component
class Boltzmann(Exploration):
    """Softmax selection: probabilities proportional to `exp(Q / (temperature * schedule))`.

    Args:
        temperature: Initial temperature, in reward units; 0 is greedy. Default: 1.0.
        schedule: Multiplier of `temperature` over time; `Constant()` by default.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.Boltzmann(0.5, schedule=jc.Linear())
        Boltzmann(temperature=0.5, schedule=Linear())
    """

    temperature: float = field(1.0, at_least=0)
    schedule: Schedule = Constant()

    def weights(self, values: Array, memory: Array, clock: Clock) -> Array:
        temperature = jnp.maximum(self.temperature * self.schedule(clock), 1e-30)
        return jnp.exp((values - reduce_max(values)) / temperature)


@component
class Optimistic(Exploration):
    """Greedy selection with optimistic initial values, for `TabularQ`.

    Args:
        value: Initial Q-value, in reward units. Default: 1.0.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.TabularQ(exploration=jc.Optimistic(10))
        TabularQ(exploration=Optimistic(value=10.0))
    """

    value: float = 1.0

    def get_initial_value(self) -> float:
        return self.value

    def weights(self, values: Array, memory: Array, clock: Clock) -> Array:
        return get_greedy_mask(values)


@component
class VDBE(Exploration):
    """Tokic's value-difference based exploration, for `TabularQ`.

    Epsilon-greedy selection with one epsilon per state, which starts at 1 and follows the size of
    that state's Q-value updates:

        epsilon += (tanh(|q_update| / (2 * sensitivity)) - epsilon) / actions

    Args:
        sensitivity: Scale of an update, in reward units. Lower values explore more. Default: 0.1.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.TabularQ(exploration=jc.VDBE(0.3))
        TabularQ(exploration=VDBE(sensitivity=0.3))
    """

    sensitivity: float = field(0.1, above=0)

    def init_memory(self, action_count: int) -> Array:
        return jnp.ones(1)

    def update_memory(self, memory: Array, action_mask: Array, q_update: Array) -> Array:
        target_epsilon = jnp.tanh(jnp.abs(q_update) / (2 * self.sensitivity))
        return memory + (target_epsilon - memory) / len(action_mask)

    def weights(self, values: Array, memory: Array, clock: Clock) -> Array:
        return _compute_epsilon_greedy(values, memory[0])


@component
class CountBonus(Exploration):
    """Greedy selection with a count-based bonus, for `TabularQ`.

        action = argmax(Q(state, action) + bonus / sqrt(1 + visit_count(state, action)))

    Args:
        bonus: The bonus of an untried action, in reward units. Default: 0.3.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.TabularQ(exploration=jc.CountBonus(1))
        TabularQ(exploration=CountBonus(bonus=1.0))
    """

    bonus: float = field(0.3, at_least=0)

    def init_memory(self, action_count: int) -> Array:
        return jnp.zeros(action_count)

    def update_memory(self, memory: Array, action_mask: Array, q_update: Array) -> Array:
        return memory + action_mask

    def weights(self, values: Array, memory: Array, clock: Clock) -> Array:
        return get_greedy_mask(values + self.bonus / jnp.sqrt(1 + memory))


def _compute_epsilon_greedy(values: Array, epsilon: Array) -> Array:
    """Return the action probabilities, with `1 - epsilon` divided among the greedy actions."""
    greedy_mask = get_greedy_mask(values)
    return epsilon / len(values) + greedy_mask * ((1 - epsilon) / reduce_sum(greedy_mask))
