"""The plain JAX baseline: the reservoir agent in the conventional style.

It is a `scan` over the steps of an auto-resetting environment, under `vmap` over runs that each
hold their own weights.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def to_grid_arrays(env):
    """Return a grid world's next cells, rewards, terminal flags and start cells as arrays."""
    table = env.transitions()
    no_slip = (table.next_state[..., 1], table.reward[..., 1], table.terminal[..., 1])
    return *map(np.ascontiguousarray, no_slip), env.map.starts


def estimate_spectral_radius(power):
    """Estimate the spectral radius by repeated squaring, at a tenth of the cost of `eigvals`."""
    log_radius = 0.0
    for k in range(12):
        norm = np.abs(power).max()
        power, log_radius = power / norm, log_radius + np.log(norm) / 2**k
        power = power @ power if k < 11 else power
    return np.exp(log_radius)


def sample_network(seed, inputs=121, units=200):
    """Sample the recurrent, input and feedback weights, and the two readout matrices."""
    rng = np.random.default_rng(seed)

    def sample_weights(row_count, density):
        values, mask_samples = rng.random((2, row_count, units), np.float32)
        return (2 * values - 1) * (mask_samples < density)

    recurrent = sample_weights(units, 0.1)
    recurrent /= estimate_spectral_radius(recurrent)
    readouts = rng.uniform(-0.01, 0.01, (inputs, 4)), rng.uniform(-0.01, 0.01, (4, units))
    return tuple(
        np.float32(x)
        for x in (recurrent, sample_weights(inputs, 0.5), sample_weights(4, 0.5), *readouts)
    )


@functools.partial(jax.jit, static_argnames="steps")
def train(networks, keys, arrays, steps):
    """Train each network for `steps` steps, and return how many episodes each finished."""
    next_cells, rewards, terminals, starts = arrays

    def train_one(weights, key):
        recurrent, from_input, feedback, input_readout, readout = weights

        def compute_outputs(params, cell, activity, outputs):
            activity = jnp.tanh(1.4 * activity @ recurrent + from_input[cell] + outputs @ feedback)
            return activity, params[0][cell] + params[1] @ activity

        def reset_episode(params, key):
            cell = jax.random.choice(key, starts)
            activity = jnp.tanh(from_input[cell])
            return cell, activity, params[0][cell] + params[1] @ activity, 0

        def step(carry, _):
            params, (cell, activity, outputs, episode_length), key, episodes = carry
            key, reset_key = jax.random.split(key)
            action = jnp.argmax(outputs)
            next_cell, terminal = next_cells[cell, action], terminals[cell, action]
            next_state = (
                next_cell,
                *compute_outputs(params, next_cell, activity, outputs),
                episode_length + 1,
            )
            target = rewards[cell, action] + jnp.where(terminal, 0, 0.9 * next_state[2].max())
            update = 0.01 * (target - outputs[action])
            params = (
                params[0].at[cell, action].add(update),
                params[1].at[action].add(update * activity),
            )
            is_done = terminal | (episode_length + 1 >= 200)
            state = jax.tree.map(
                lambda a, b: jnp.where(is_done, a, b), reset_episode(params, reset_key), next_state
            )
            return (params, state, key, episodes + is_done), None

        params = input_readout, readout
        return jax.lax.scan(step, (params, reset_episode(params, key), key, 0), length=steps)[0][3]

    return jax.vmap(train_one)(networks, keys)
