"""The replicator dynamics that `FisherEigen` approximates.

Equation numbers are those of Der and Herrmann, "Self-adjusting reinforcement learning".
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.agents.fisher_eigen import FisherEigen
from jaxchaos.analysis.exact import get_transitions
from jaxchaos.backend.leaves import is_concrete
from jaxchaos.backend.rows import Row
from jaxchaos.core.components import check_integer
from jaxchaos.core.interfaces import Task


def replicator_step(probabilities: Array, fitness: Array, tau: float | Array) -> Array:
    """Take one Euler step of the replicator (Fisher-Eigen) equation.

    These are equations 5 and 6 of Der and Herrmann, "Self-adjusting reinforcement learning":

        p_i <- p_i + p_i (f_i - sum_j p_j f_j) / tau

    Args:
        probabilities: The distribution `p`, of shape (..., species).
        fitness: The fitness `f` of each species, of shape (..., species).
        tau: The time constant in steps, above 0.

    Returns:
        The next distribution, of shape (..., species).

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxchaos as jc
        >>> jc.replicator_step(jnp.array([0.5, 0.5]), jnp.array([0.0, 1.0]), tau=2).tolist()
        [0.375, 0.625]
    """
    if is_concrete(tau) and not np.all(np.asarray(tau) > 0):
        raise ValueError(f"tau must be above 0, not {tau}")
    mean_fitness = (probabilities * fitness).sum(axis=-1, keepdims=True)
    return probabilities + probabilities * (fitness - mean_fitness) / tau


def averaged_fisher_eigen(
    agent: FisherEigen, env: Task, steps: int, *, visits: Callable[[Array], Array] | None = None
) -> tuple[Array, Array]:
    """Iterate the expected update of `FisherEigen` in every state of a known finite task.

    These are equations 12 to 14 of Der and Herrmann, "Self-adjusting reinforcement learning":

        f(s, a) = E[r + discount V(s') | s, a]
        p(s, a) <- p(s, a) + p(s, a) (f(s, a) - sum_b p(s, b) f(s, b)) / tau_p
        V(s) <- V(s) + (sum_a p(s, a) f(s, a) - V(s)) / tau_v

    The paper also interprets them as a neural network, with the values as firing rates and the
    probabilities as synaptic weights.

    Args:
        agent: The agent whose time constants, discount and probability floor are used.
        env: A `FiniteTask`.
        steps: The number of synchronous updates.
        visits: A function from the policy to its state visitation distribution, of shape
            (states,). It scales each state's update to the rate of the online rule. None updates
            every state at the full rate.

    Returns:
        The probabilities, of shape (states, actions), and the values, of shape (states,).

    Examples:
        >>> import jaxchaos as jc
        >>> env = jc.GridWorld.from_text("S..G")
        >>> probabilities, values = jc.averaged_fisher_eigen(jc.FisherEigen(), env, 1000)
        >>> env.action_names[int(probabilities[0].argmax())]
        'east'
    """
    agent.check(env.spec)
    steps = check_integer("steps", steps, 0)
    with jax.ensure_compile_time_eval():
        table = jax.tree.map(jnp.asarray, get_transitions(env))

    def update_state(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        probabilities, values = state
        rates = jnp.ones_like(values) if visits is None else visits(probabilities)
        next_values = jnp.where(table.terminal, 0, values[table.next_state])
        fitness = (table.probability * (table.reward + agent.discount * next_values)).sum(axis=2)
        updated = replicator_step(probabilities, rates[:, None] * fitness, agent.tau_p)
        values += rates * ((probabilities * fitness).sum(axis=1) - values) / agent.tau_v
        return jax.vmap(lambda row: agent.normalize(Row.from_values(row)).array)(updated), values

    initial_state = agent.init(None, env.spec)
    return lax.fori_loop(
        0, steps, update_state, (initial_state.probabilities, initial_state.values)
    )
