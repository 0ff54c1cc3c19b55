"""Exact state values of finite tasks, by dynamic programming in 64-bit NumPy."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy  # Its submodules load on first use.

from jaxchaos.core.components import check_integer, require_component
from jaxchaos.core.components.validation import check_number
from jaxchaos.core.interfaces import Clock, Task
from jaxchaos.envs.finite import FiniteTask, Transitions

_MAX_ITERATIONS = 200_000


def get_task_at(env: Task, episode: int = 0, step: int = 0) -> Task:
    """Return the version of `env` that is active after `episode` episodes or `step` steps."""
    require_component("env", env, Task)
    step, episode = check_integer("step", step, 0), check_integer("episode", episode, 0)
    return env.prepare().at(Clock(jnp.int32(step), jnp.int32(episode), jnp.zeros(())))


def get_transitions(env: Task, episode: int = 0, step: int = 0) -> Transitions:
    """Return the transition table of a finite task after `episode` episodes or `step` steps."""
    if not isinstance(active_task := get_task_at(env, episode, step), FiniteTask):
        raise TypeError(f"{env!r} is not a finite task with a known transition table")
    return active_task.transitions()


def optimal_values(env: Task, discount: float, *, episode: int = 0, step: int = 0) -> np.ndarray:
    """Compute the optimal state values of a finite task by value iteration.

    The values ignore the episode's time limit, and solve Bellman's optimality equation:

        V(s) = max_a sum_s' P(s' | s, a) (r + discount V(s'))

    Args:
        env: A `FiniteTask`, or a task that switches between finite tasks.
        discount: The discount factor, from 0 to 1.
        episode: The episode at which to take a non-stationary task. Default: 0.
        step: The step at which to take a task that changes by step count. Default: 0.

    Returns:
        A float64 array of shape (states,).

    Raises:
        ValueError: If value iteration does not converge, because the return is unbounded.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.optimal_values(jc.GridWorld.from_text("S..G"), discount=0.5).tolist()
        [0.25, 0.5, 1.0, 0.0]
    """
    check_number("discount", discount, {"at least": 0, "at most": 1})
    reward, transition_matrix = _build_linear_model(get_transitions(env, episode, step))
    values = np.zeros(transition_matrix.shape[1])
    for _ in range(_MAX_ITERATIONS):
        previous_values = values
        values = (reward + discount * (transition_matrix @ values)).reshape(-1, len(values)).max(0)
        if np.abs(values - previous_values).max() <= 1e-12 * np.abs(values).max():
            return values
    raise ValueError(
        f"value iteration did not converge at discount {discount}: the return may be unbounded, "
        "so lower discount"
    )


def policy_values(env: Task, probabilities: Any, discount: float) -> np.ndarray:
    """Compute the state values of a stochastic policy on a finite task (exact policy evaluation).

    With the policy's transition matrix `M` and mean reward `r`, these are equations 17 to 20 of
    Der and Herrmann, "Self-adjusting reinforcement learning":

        V = (I - discount M)^-1 r

    Args:
        env: A `FiniteTask`.
        probabilities: The policy, of shape (states, actions). Each row sums to 1.
        discount: The discount factor, at least 0 and below 1.

    Returns:
        A float64 array of shape (states,).

    Examples:
        >>> import jaxchaos as jc
        >>> always_east = [[0, 1, 0, 0]] * 4
        >>> jc.policy_values(jc.GridWorld.from_text("S..G"), always_east, 0.5)[:3].tolist()
        [0.25, 0.5, 1.0]
    """
    check_number("discount", discount, {"at least": 0, "at most": 1})
    if discount == 1:
        raise ValueError("policy_values needs a discount below 1")
    table = get_transitions(env)
    probabilities = np.asarray(probabilities, float)
    if probabilities.shape != table.reward.shape[:2] or not np.allclose(
        probabilities.sum(1), 1, atol=1e-4
    ):
        raise ValueError(f"probabilities must be {table.reward.shape[:2]}, with rows that sum to 1")
    reward, transition_matrix = _build_linear_model(table)
    policy = scipy.sparse.hstack([scipy.sparse.diags_array(column) for column in probabilities.T])
    system = scipy.sparse.eye_array(len(probabilities)) - discount * policy @ transition_matrix
    return scipy.sparse.linalg.spsolve(system.tocsc(), policy @ reward)


def _build_linear_model(table: Transitions) -> tuple[np.ndarray, Any]:
    """Return the mean rewards and the sparse matrix of non-terminal transition probabilities.

    Both have a row per (action, state) pair.
    """
    state_count = len(table.reward)
    probability = table.probability / table.probability.sum(axis=2, keepdims=True, dtype=float)
    is_continuing = (probability > 0) & ~table.terminal
    state, action, _ = np.nonzero(is_continuing)
    indices = action * state_count + state, table.next_state[is_continuing]
    reward = (probability * table.reward).sum(axis=2).T.ravel()
    return reward, scipy.sparse.csr_array(
        (probability[is_continuing], indices), shape=(len(reward), state_count)
    )
