"""Each agent against a float64 NumPy reference implementation of its equations, step by step.

The reference receives only the initial weights and the observations, rewards and actions of a run.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import KEY, record_steps

import jaxchaos as jc

pytestmark = pytest.mark.usefixtures("x64")

# Episodes are short, and end both by termination and by truncation.
GRID = jc.GridWorld.from_text("S.G\n.#.\nS.*", max_steps=6, slip=0.3)
CART_POLE = jc.CartPole(max_steps=5, max_angle=0.05)
PAPER_AGENT = jc.ChaoticQ()


def get_step_values(step):
    values = {
        "observation": step.env.observe(step.env_state),
        "action": step.action,
        "reward": step.now.reward,
        "next_observation": step.now.observation,
        "is_terminal": step.now.terminal,
        "is_first": step.length == 1,
    }
    if isinstance(step.agent, jc.ChaoticQ | jc.RandomVectorQ):
        values["q"] = step.agent_state.outputs
        values["activity"] = step.agent_state.activity
        values["next_activity"] = step.next_agent_state.activity
    return values


@functools.cache
def record_transitions(agent, env):
    """Train, and return the weights, the final agent state and one dict per step, in NumPy."""
    column_indices = {}

    def pack_step_values(step):
        """Concatenate the values, because one probe compiles faster than nine."""
        values = get_step_values(step)
        start = 0
        for name, value in values.items():
            column_indices[name] = start + np.arange(value.size).reshape(value.shape)
            start += value.size
        return jnp.hstack(list(values.values()), dtype=float)

    run = record_steps(agent, env, 100, packed=pack_step_values)
    weights, state, rows = jax.tree.map(
        np.array, (run.weights, run.agent_state, run.records["packed"])
    )
    steps = [{name: row[columns] for name, columns in column_indices.items()} for row in rows]
    termination_count = sum(step["is_terminal"] for step in steps)
    assert 0 < termination_count < sum(step["is_first"] for step in steps) - 1
    return weights, state, steps


def encode_observation(observation, env):
    return observation if env.spec.features else np.eye(env.spec.states)[int(observation)]


def compute_td_target(step, discount, next_value):
    return step["reward"] + (0 if step["is_terminal"] else discount * next_value)


def get_indices(step):
    return tuple(int(step[name]) for name in ("observation", "action", "next_observation"))


def stack_readout(layers):
    return np.hstack([layers.from_input.T, layers.from_hidden])


@pytest.mark.parametrize(
    ("agent", "env"),
    [
        (PAPER_AGENT, GRID),
        pytest.param(
            jc.ChaoticQ(units=30, density=0.3, gain=2, input_scale=0.7, feedback_scale=0.4),
            CART_POLE,
            marks=pytest.mark.slow,
        ),
        (jc.RandomVectorQ(units=30), GRID),
    ],
    ids=["chaotic-grid", "chaotic-cart-pole", "random-vector-grid"],
)
def test_readout_agent_matches_reference(agent, env):
    weights, final_state, steps = record_transitions(agent, env)
    w_out = 0.01 * stack_readout(weights.initial_readout)

    def compute_forward(observation, activity, q, noise):
        inputs = encode_observation(observation, env)
        if isinstance(agent, jc.ChaoticQ):
            activity = np.tanh(
                agent.gain * activity @ weights.features.recurrent.matrix
                + agent.input_scale * inputs @ weights.features.input
                + agent.feedback_scale * q @ weights.features.feedback
            )
        else:
            activity = noise
        return inputs, activity, w_out @ np.append(inputs, activity)

    for step in steps:
        if step["is_first"]:
            inputs, activity, q = compute_forward(
                step["observation"], np.zeros(agent.units), np.zeros(len(w_out)), step["activity"]
            )
        np.testing.assert_allclose(step["activity"], activity, atol=1e-9)
        np.testing.assert_allclose(step["q"], q, atol=1e-9)
        assert step["action"] == q.argmax()
        next_inputs, next_activity, next_q = compute_forward(
            step["next_observation"], activity, q, step["next_activity"]
        )
        td_error = compute_td_target(step, 0.9, next_q.max()) - q.max()
        w_out[q.argmax()] += 0.01 * td_error * np.append(inputs, activity)
        inputs, activity, q = next_inputs, next_activity, next_q
    np.testing.assert_allclose(stack_readout(final_state.readout), w_out, atol=1e-9)


@pytest.mark.parametrize(
    "env", [pytest.param(GRID, marks=pytest.mark.slow), CART_POLE], ids=["grid", "cart-pole"]
)
def test_self_tuning_agent_matches_reference(env):
    agent = jc.SelfTuningChaoticQ(
        units=40,
        density=0.3,
        learning_rate=0.0005,
        table_boost=1000,
        reward_scaling=None,
        scaling=jc.InputScaling(),
    )
    weights, final_state, steps = record_transitions(agent, env)
    is_vector = env is CART_POLE
    input_readout = 0.002 * weights.initial_readout.from_input + (0 if is_vector else 1)
    hidden_readout = 0.002 * weights.initial_readout.from_hidden
    rate_multiplier = 1 if is_vector else 1000
    input_gain = 12 if is_vector else 1
    leak_rate = np.minimum(70.0 ** (2 * (np.arange(40) + 0.5) / 40 - 1), 1)
    reservoir = weights.features
    squared_observations = []

    def compute_forward(observation, activity=None, q=None):
        inputs = encode_observation(observation, env)
        if is_vector:
            rms = np.sqrt(np.mean(squared_observations, axis=0)) if squared_observations else np.inf
            inputs = np.append(np.clip(inputs / rms, -10, 10) / 2, 0.25)
        drive = input_gain * inputs @ reservoir.input
        if activity is None:
            activity = np.tanh(drive)
        else:
            drive += 2 * activity @ reservoir.recurrent.matrix + 0.2 * q @ reservoir.feedback
            activity = activity + leak_rate * (np.tanh(drive) - activity)
        return inputs, activity, inputs @ input_readout + hidden_readout @ activity

    for step in steps:
        if step["is_first"]:
            inputs, activity, q = compute_forward(step["observation"])
            trace = np.zeros_like(hidden_readout)
        np.testing.assert_allclose(step["q"], q, atol=1e-8)
        squared_observations.append(step["next_observation"] ** 2)
        next_inputs, next_activity, next_q = compute_forward(step["next_observation"], activity, q)
        trace *= 0.93 * 0.5
        trace[q.argmax()] += activity
        norm_squared = rate_multiplier * inputs @ inputs + activity @ activity / (1 - 0.93 * 0.5)
        td_error = compute_td_target(step, 0.93, next_q.max()) - q.max()
        update = 0.0005 * td_error / (1 + 0.0005 * norm_squared)
        input_readout[:, q.argmax()] += rate_multiplier * update * inputs
        hidden_readout += update * trace
        inputs, activity, q = next_inputs, next_activity, next_q
    np.testing.assert_allclose(final_state.readout.from_hidden, hidden_readout, atol=1e-8)


@pytest.mark.parametrize(
    ("env", "momentum"),
    [
        pytest.param(GRID, 0, marks=pytest.mark.slow),
        pytest.param(CART_POLE, 0, marks=pytest.mark.slow),
        (GRID, 0.5),
    ],
    ids=["grid", "cart-pole", "grid-momentum"],
)
def test_network_agent_matches_reference(env, momentum):
    optimizer = (lambda rate: optax.sgd(rate, momentum)) if momentum else optax.sgd
    agent = jc.NetworkQ(units=20, optimizer=optimizer, exploration=jc.EpsilonGreedy(0.8))
    weights, final_state, steps = record_transitions(agent, env)
    w_in, w_out = 0.3 * weights.from_input, 0.01 * weights.from_hidden
    velocity_in = velocity_out = 0
    for step in steps:
        inputs = encode_observation(step["observation"], env)
        action = int(step["action"])
        hidden = np.tanh(inputs @ w_in)
        next_q = w_out @ np.tanh(encode_observation(step["next_observation"], env) @ w_in)
        td_error = compute_td_target(step, 0.9, next_q.max()) - w_out[action] @ hidden
        output_errors = np.eye(len(w_out))[action] * td_error
        hidden_errors = (output_errors @ w_out) * (1 - hidden**2)
        velocity_in = momentum * velocity_in + np.outer(inputs, hidden_errors)
        velocity_out = momentum * velocity_out + np.outer(output_errors, hidden)
        w_in += 0.1 * velocity_in
        w_out += 0.1 * velocity_out
    np.testing.assert_allclose(final_state.layers.from_input, w_in, atol=1e-10)
    np.testing.assert_allclose(final_state.layers.from_hidden, w_out, atol=1e-10)


@pytest.mark.parametrize(
    "exploration",
    [
        pytest.param(jc.Boltzmann(), marks=pytest.mark.slow),
        jc.VDBE(0.3),
        pytest.param(jc.CountBonus(), marks=pytest.mark.slow),
        pytest.param(jc.Optimistic(2), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_tabular_agent_matches_reference(exploration):
    agent = jc.TabularQ(0.5, 0.8, exploration, schedule=jc.PowerLaw(time_scale=20))
    _, final_state, steps = record_transitions(agent, GRID)
    q = np.full((9, 4), exploration.get_initial_value())
    visit_counts = np.zeros((9, 4))
    epsilon = np.ones((9, 1))
    for t, step in enumerate(steps):
        state, action, next_state = get_indices(step)
        if isinstance(exploration, jc.CountBonus | jc.Optimistic):
            scores = q[state] + getattr(exploration, "bonus", 0) / np.sqrt(1 + visit_counts[state])
            assert scores[action] == pytest.approx(scores.max())
        td_error = compute_td_target(step, 0.8, q[next_state].max()) - q[state, action]
        update = 0.5 * (1 + t / 20) ** -0.5 * td_error
        q[state, action] += update
        visit_counts[state, action] += 1
        decay = np.exp(-abs(update) / 0.3)
        epsilon[state] = (1 - decay) / (1 + decay) / 4 + epsilon[state] * 3 / 4
    np.testing.assert_allclose(final_state.q, q, atol=1e-6)
    if isinstance(exploration, jc.VDBE):
        np.testing.assert_allclose(final_state.memory, epsilon, atol=1e-6)


# A row of 20 actions is too long to be unrolled, and takes another code path.
@pytest.mark.parametrize("action_count", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_fisher_eigen_matches_reference(action_count):
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.ones(5), (5, action_count))
    rewards = rng.normal(size=(5, action_count))
    env = jc.FiniteMDP.from_arrays(transitions, rewards, np.arange(5) == 4, max_steps=4)
    _, final_state, steps = record_transitions(jc.FisherEigen(tau_p=3, tau_v=5, floor=0.02), env)
    policy = np.full((5, action_count), 1 / action_count)
    values = np.zeros(5)
    for step in steps:
        state, action, next_state = get_indices(step)
        td_error = compute_td_target(step, 0.9, values[next_state]) - values[state]
        values[state] += td_error / 5
        policy[state, action] += td_error / 3
        excess = np.maximum(policy[state] - 0.02, 1e-12)
        policy[state] = 0.02 + (1 - 0.02 * action_count) * excess / excess.sum()
    np.testing.assert_allclose(final_state.probabilities, policy, atol=1e-9)
    np.testing.assert_allclose(final_state.values, values, atol=1e-9)
    assert final_state.probabilities.min() == pytest.approx(0.02)


def test_default_weights_have_the_distributions_in_the_paper():
    (reservoir, readout, _), _, _ = record_transitions(PAPER_AGENT, GRID)
    recurrent = reservoir.recurrent.matrix
    assert np.abs(np.linalg.eigvals(recurrent)).max() == pytest.approx(1, abs=1e-4)
    assert (recurrent != 0).mean() == pytest.approx(0.1, abs=0.005)
    for weights, density in (
        (reservoir.input, 0.5),
        (reservoir.feedback, 0.5),
        (readout.from_hidden, 1),
    ):
        assert (weights != 0).mean() == pytest.approx(density, abs=0.05)
        quartiles = np.quantile(weights[weights != 0], [0, 0.25, 0.5, 0.75, 1])
        np.testing.assert_allclose(quartiles, [-1, -0.5, 0, 0.5, 1], atol=0.12)


@pytest.mark.slow
def test_stacked_reservoir_connects_input_to_first_layer_and_each_layer_to_next():
    weights = jax.jit(jc.ChaoticQ(units=90, layers=3).build)(KEY, GRID.spec)
    reservoir = jax.tree.map(np.asarray, weights.features)
    is_connected = reservoir.recurrent.matrix.reshape(3, 30, 3, 30).any(axis=(1, 3))
    assert is_connected.tolist() == [[True, True, False], [False, True, True], [False, False, True]]
    receives_input = reservoir.input.reshape(-1, 3, 30).any(axis=(0, 2))
    assert receives_input.tolist() == [True, False, False]
