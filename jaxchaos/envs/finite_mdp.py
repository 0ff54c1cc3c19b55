"""A finite task defined by arrays, or by a Gymnasium environment's transition table."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.core.components import component, derived, field
from jaxchaos.core.interfaces import Spec
from jaxchaos.envs.adapters.gymnasium_table import read_transition_table
from jaxchaos.envs.finite import DEFAULT_MAX_STEPS, FiniteTask, Transitions, compute_shortest_paths


@component
class FiniteMDP(FiniteTask):
    """A finite Markov decision process, stored as a sparse transition table.

    Create one with `from_arrays`, `from_outcomes` or `from_gymnasium`, which validate their input.

    Args:
        table: The arrays `probability`, `next_state`, `reward` and `terminal`, each of shape
            (states, actions, outcomes).
        start: Initial state distribution, of shape (states,).
        shortest_paths: Minimum number of steps from each state to a terminal transition with the
            highest reachable terminal reward, of shape (states,).
        max_steps: Time limit of an episode. Default: 1000.

    Examples:
        >>> import jaxchaos as jc
        >>> transitions = [[[1, 0], [0.3, 0.7]], [[1, 0], [0, 1]]]
        >>> jc.FiniteMDP.from_arrays(transitions, rewards=[0, 1], terminal=[False, True])
        FiniteMDP(2 states, 2 actions)
    """

    table: Transitions
    start: Any
    shortest_paths: Any
    max_steps: int = field(DEFAULT_MAX_STEPS, at_least=1, at_most=10**9)

    @classmethod
    def from_outcomes(
        cls,
        probability: Any,
        next_state: Any,
        reward: Any,
        terminal: Any = False,
        *,
        start: Any = 0,
        max_steps: int = DEFAULT_MAX_STEPS,
    ) -> "FiniteMDP":
        """Create an MDP from a list of outcomes for each state and action.

        `next_state`, `reward` and `terminal` have shape (states, actions), or broadcast to the
        shape of `probability`.

        Args:
            probability: Outcome probabilities, of shape (states, actions, outcomes).
            next_state: Each outcome's next state index.
            reward: Each outcome's reward.
            terminal: Whether each outcome terminates the episode. Default: False.
            start: Initial state index, or a distribution of shape (states,). Default: 0.
            max_steps: Time limit of an episode. Default: 1000.

        Returns:
            The task.

        Raises:
            ValueError: If a shape, a probability or a state index is invalid.
        """
        probability = _check_distributions("probability", probability, ndim=3)
        state_count = len(probability)
        next_state = _broadcast_finite("next_state", next_state, probability.shape)
        if not np.isin(next_state, np.arange(state_count)).all():
            raise ValueError(f"next_state must contain integers from 0 to {state_count - 1}")
        table = Transitions(
            probability,
            next_state.astype(np.int32),
            _broadcast_finite("reward", reward, probability.shape),
            _broadcast_finite("terminal", terminal, probability.shape) != 0,
        )
        if np.ndim(start) == 0:
            if start not in range(state_count):
                raise ValueError(
                    f"start must be a state from 0 to {state_count - 1}, not {start!r}"
                )
            start = np.arange(state_count) == start
        start = _check_distributions("start", start, ndim=1)
        start = _broadcast_finite("start", start, (state_count,))
        return cls(table, start, _compute_goal_distances(table, start), max_steps)

    @classmethod
    def from_arrays(
        cls,
        transitions: Any,
        rewards: Any,
        terminal: Any = False,
        *,
        start: Any = 0,
        max_steps: int = DEFAULT_MAX_STEPS,
    ) -> "FiniteMDP":
        """Create an MDP from a dense transition tensor.

        Args:
            transitions: Probabilities, indexed by (state, action, next state).
            rewards: A scalar, or an array indexed by (next state), (state, action) or
                (state, action, next state).
            terminal: Whether a transition terminates the episode, in any form that `rewards`
                accepts. Default: False.
            start: Initial state index, or a distribution of shape (states,). Default: 0.
            max_steps: Time limit of an episode. Default: 1000.

        Returns:
            The task.

        Raises:
            ValueError: If a shape, a probability or a state index is invalid.
        """
        transitions = _check_distributions("transitions", transitions, ndim=3)
        if (shape := transitions.shape)[0] != shape[2]:
            raise ValueError(f"transitions must have shape (states, actions, states), not {shape}")
        outcome_count = np.count_nonzero(transitions, axis=2).max()
        next_state = np.argsort(transitions == 0, axis=2, kind="stable")[..., :outcome_count]
        dense_arrays = {"transitions": transitions, "rewards": rewards, "terminal": terminal}
        probability, reward, terminal = (
            np.take_along_axis(_broadcast_finite(name, values, shape), next_state, axis=2)
            for name, values in dense_arrays.items()
        )
        return cls.from_outcomes(
            probability, next_state, reward, terminal, start=start, max_steps=max_steps
        )

    @classmethod
    def from_gymnasium(
        cls, env: Any, *, max_steps: int | None = None, **options: Any
    ) -> "FiniteMDP":
        """Create an MDP from a Gymnasium environment's transition table and start distribution.

        Args:
            env: An environment with a table, such as FrozenLake, CliffWalking or Taxi, or its id.
            max_steps: Time limit of an episode. None uses the environment's, or 1,000 if it has
                none.
            **options: Keyword arguments of `gymnasium.make`, if `env` is an id.

        Returns:
            The task.

        Raises:
            ValueError: If `env` has no table, or has behaviour that the table omits: an overridden
                `step` or `reset`, a wrapper that alters transitions, or Taxi's fickle passenger.
        """
        outcomes, start, time_limit = read_transition_table(env, options)
        max_steps = (time_limit or DEFAULT_MAX_STEPS) if max_steps is None else max_steps
        return cls.from_outcomes(*outcomes, start=start, max_steps=max_steps)

    @property
    def spec(self) -> Spec:
        state_count, action_count, outcome_count = self.table.probability.shape
        return Spec(
            action_count,
            state_count,
            max_steps=self.max_steps,
            reset_draws=1,
            step_draws=int(outcome_count > 1),
        )

    @derived
    def _start_cdf(self) -> Array:
        """The cumulative sum of `start`, exactly flat at zero probabilities despite rounding."""
        start = jnp.asarray(self.start)
        return jnp.maximum.accumulate(jnp.where(start > 0, jnp.cumsum(start), 0))

    def reset(self, draws: Array) -> Array:
        cdf = self._start_cdf
        return jnp.searchsorted(cdf, draws[0] * cdf[-1], side="right", method="scan_unrolled")

    def chances(self, state: Array, action: Array) -> Array:
        return jnp.asarray(self.table.probability)[state, action]

    def outcome(self, state: Array, action: Array, which: Array) -> tuple[Array, Array, Array]:
        entry = jax.tree.map(lambda x: jnp.asarray(x)[state, action, which], self.table)
        return entry.next_state, entry.reward, entry.terminal

    def __repr__(self) -> str:
        return f"FiniteMDP({self.spec.states} states, {self.spec.actions} actions)"


def _compute_goal_distances(table: Transitions, start: np.ndarray) -> np.ndarray:
    """Return each state's distance to a terminal transition with the highest terminal reward.

    That reward is the maximum over the states that are reachable from `start`.
    """
    state_count = len(table.reward)
    is_terminal = (table.probability > 0) & table.terminal
    is_continuing = (table.probability > 0) & ~table.terminal
    distance_from_start = compute_shortest_paths(
        state_count, table.next_state[is_continuing], is_continuing.nonzero()[0], start.nonzero()[0]
    )
    is_reachable = is_terminal & np.isfinite(distance_from_start)[:, None, None]
    is_goal = is_terminal & (table.reward == table.reward[is_reachable].max(initial=-np.inf))
    # Goal transitions lead to one extra node, whose index is `state_count`.
    is_edge = is_goal | is_continuing
    targets = np.where(is_goal, state_count, table.next_state)[is_edge]
    return compute_shortest_paths(
        state_count + 1, is_edge.nonzero()[0], targets, goals=np.array([state_count])
    )[:-1]


def _broadcast_finite(name: str, values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Broadcast finite `values` to `shape`. A matrix fills the first two of three axes."""
    values = np.asarray(values, float)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, but contains {values[~np.isfinite(values)][0]}")
    if values.ndim == 2 and len(shape) == 3:
        values = values[..., None]
    try:
        return np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(
            f"{name} has shape {values.shape}, which does not broadcast to {shape}"
        ) from None


def _check_distributions(name: str, values: Any, ndim: int) -> np.ndarray:
    """Return `values` as an array with a probability distribution along its last axis."""
    values = np.asarray(values, float)
    if values.ndim != ndim or not values.size:
        raise ValueError(f"{name} must be an array with {ndim} axes, not of shape {values.shape}")
    is_invalid = ~np.isclose(values.sum(-1), 1, atol=1e-5) | (values < 0).any(-1)
    if is_invalid.any():
        index = np.argwhere(is_invalid)[0].tolist() if ndim > 1 else []
        raise ValueError(
            f"{name}{index or ''} must be probabilities that sum to 1, not {values[tuple(index)]}"
        )
    return values
