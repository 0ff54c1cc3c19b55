"""Tasks with finitely many states, their sparse transition table, and shortest paths."""

from abc import abstractmethod

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.numerics import sample_index
from jaxchaos.backend.tracing import call_compiled
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import Task

DEFAULT_MAX_STEPS = 1000


@component
class Transitions:
    """A transition table, in which each array has shape (states, actions, outcomes).

    Outcomes with the same next state are not merged: their rewards and terminal flags may differ.
    """

    probability: np.ndarray
    next_state: np.ndarray
    reward: np.ndarray
    terminal: np.ndarray


class FiniteTask(Task):
    """Base class of fully observable tasks with a known finite transition model.

    The state is an integer, and is the observation. In place of `step`, a subclass implements
    `outcome`. A stochastic one also implements `chances`, and sets `step_draws=1` in its `spec`.
    `optimal_values` and `policy_values` accept such a task.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxchaos as jc
        >>> @jc.component
        ... class Chain(jc.FiniteTask):
        ...     spec = jc.Spec(actions=2, states=3)
        ...     def reset(self, draws):
        ...         return jnp.int32(0)
        ...     def outcome(self, state, action, which):
        ...         next_state = jnp.minimum(state + action, 2)
        ...         return next_state, -1.0, next_state == 2
        >>> Chain().transitions().next_state[..., 0].tolist()
        [[0, 1], [1, 2], [2, 2]]
    """

    def chances(self, state: Array, action: Array) -> Array:
        """Compute the probability of each outcome of an action.

        Args:
            state: The state index.
            action: The action index.

        Returns:
            Probabilities of shape (outcomes,). The default is a single outcome.
        """
        return jnp.ones(1)

    @abstractmethod
    def outcome(self, state: Array, action: Array, which: Array) -> tuple[Array, Array, Array]:
        """Compute one outcome of an action.

        Args:
            state: The state index.
            action: The action index.
            which: The outcome's index in the result of `chances`.

        Returns:
            The next state, the reward and the terminal flag, all scalars.
        """

    def step(self, state: Array, action: Array, draws: Array) -> tuple[Array, Array, Array]:
        index = sample_index(self.chances(state, action), draws[0]) if len(draws) else jnp.int32(0)
        return self.outcome(state, action, index)

    def transitions(self) -> Transitions:
        """Tabulate the transition model, as it is before any scheduled change.

        Returns:
            The NumPy arrays `probability`, `next_state`, `reward` and `terminal`, each of shape
            (states, actions, outcomes).

        Raises:
            TypeError: If a subclass overrides `step`.
        """
        if type(self).step is not FiniteTask.step:
            raise TypeError(
                f"{type(self).__name__} overrides step, which its transition table cannot "
                "represent: override outcome and chances instead"
            )
        return Transitions(*map(np.asarray, call_compiled(_compute_table, self)))


def _compute_table(env: FiniteTask) -> tuple[Array, ...]:
    def compute_entry(state: Array, action: Array) -> tuple[Array, ...]:
        probabilities = env.chances(state, action)
        indices = jnp.arange(len(probabilities))
        return probabilities, *jax.vmap(env.outcome, (None, None, 0))(state, action, indices)

    compute_entries = jax.vmap(jax.vmap(compute_entry, (None, 0)), (0, None))
    return compute_entries(jnp.arange(env.spec.inputs), jnp.arange(env.spec.actions))


def compute_shortest_paths(
    state_count: int, sources: np.ndarray, targets: np.ndarray, goals: np.ndarray
) -> np.ndarray:
    """Return each state's distance to the nearest of `goals`, or infinity if none is reachable.

    The graph has a directed edge of length 1 from each of `sources` to its entry in `targets`.
    """
    from scipy.sparse import coo_array, csgraph

    reversed_edges = (targets.astype(np.int32), sources.astype(np.int32))
    graph = coo_array((np.ones(len(sources)), reversed_edges), shape=(state_count, state_count))
    distances = csgraph.dijkstra(graph.tocsr(), indices=goals, unweighted=True, min_only=True)
    return distances.astype(np.float32)
