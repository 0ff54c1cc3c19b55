"""`ChaoticActorCritic` and its exploration noise."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY

import jaxchaos as jc
from jaxchaos.core.components import precompute_properties

SMALL_AGENT = jc.ChaoticActorCritic(units=8, landmarks=24, products=66, megabytes=1)


@jc.component
class ContextualBandit(jc.Task):
    """The best action is linear in a random observation or, with `lag=1`, in the previous one."""

    observation_scale: float = 1.0
    reward_scale: float = 1.0
    action_scale: float = 1.0
    lag: float = 0.0

    @property
    def spec(self):
        box = jc.Box([0, -self.action_scale], [4 * self.action_scale, self.action_scale])
        return jc.Spec(box, features=1, max_steps=50, reset_draws=1, step_draws=1)

    def reset(self, draws):
        return jnp.append(draws, 0.5)

    def observe(self, state):
        return self.observation_scale * state[:1]

    def step(self, state, action, draws):
        context = state[0] + self.lag * (state[1] - state[0])
        error = action / self.action_scale - jnp.array([1 + 2 * context, 0.3])
        return jnp.append(draws, state[0]), -self.reward_scale * (error**2).sum(), False


def get_noise_std(step):
    return step.agent_state.noise_std


@jax.jit
def train_agent(agent, env):
    return jc.train(agent, env, KEY, steps=20_000, record={"noise_std": get_noise_std})


def train_and_trace(agent, env):
    """Return the run, and the unscaled observations and actions of a greedy episode."""
    run = train_agent(agent, env)
    trace = jc.trace(run)
    observations = trace["observation"].values[:, 0] / env.observation_scale
    return run, observations, trace["action"].values / env.action_scale


@pytest.mark.parametrize(
    "env",
    [
        ContextualBandit(),
        pytest.param(ContextualBandit(1e-4, 1e5, 50.0), marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_learns_the_best_actions_in_any_units_and_reduces_its_noise(env):
    run, observations, actions = train_and_trace(SMALL_AGENT, env)
    assert abs(actions[:, 0] - (1 + 2 * observations)).mean() < 0.15
    assert abs(actions[:, 1] - 0.3).mean() < 0.1
    noise_stds = np.asarray(run.records["noise_std"])
    assert noise_stds[-1] < 0.7 * noise_stds[0]


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "has_memory"), [(0.0, False), (SMALL_AGENT.gain, True)])
def test_memory_requires_recurrent_weights(gain, has_memory):
    agent = dataclasses.replace(SMALL_AGENT, gain=gain)
    _, observations, actions = train_and_trace(agent, ContextualBandit(lag=1.0))
    assert (np.corrcoef(observations[:-1], actions[1:, 0])[0, 1] > 0.6) == has_memory


@pytest.mark.slow
def test_saved_run_takes_the_same_actions_in_a_controller(tmp_path):
    run, observations, expected = train_and_trace(SMALL_AGENT, ContextualBandit())
    jc.save_run(run, tmp_path / "run.npz")
    controller = jc.Controller.of(jc.load_run(tmp_path / "run.npz"), learn=False)
    first, second = observations[:2, None]
    actions = [controller.reset(first), controller.step(second, 0.0, False, False)]
    np.testing.assert_allclose(actions, expected[:2], atol=1e-4)


@pytest.mark.slow
def test_stabilizes_a_system_that_diverges_during_exploration():
    fields = {"near": [0], "window": 0.1, "max_steps": 100}
    env = jc.FlowControl(lambda x, u: x + u, jc.Box(-1, 1), 0.1, [[-0.5, 0.5]], **fields)
    agent = jc.ChaoticActorCritic()
    results = jc.sweep(agent, env, seeds=5, steps=10_000, measure=jc.evaluate_control)
    assert results["fraction_on_target"].median() > 0.9


@jax.jit
def generate_noise(process, slow_weight):
    weights, state = process.build(KEY, 1, 4)
    weights = jax.tree.map(precompute_properties, weights, is_leaf=dataclasses.is_dataclass)

    def step(state, samples):
        return process.step(weights, state, jnp.zeros(1), slow_weight, samples)

    return jax.lax.scan(step, state, jax.random.uniform(KEY, (20_000, process.count_samples(4))))[1]


@pytest.mark.parametrize(
    ("process", "slow_weight", "expected_correlation"),
    [
        (jc.Chaos(), 0, 0),
        (jc.Chaos(), 1, 0.8 * (29 / 30) ** 5),
        (jc.Noise(), 1, 0),
        (jc.Noise(10), 1, 0.9**5),
    ],
    ids=str,
)
def test_noise_has_unit_variance_and_the_expected_autocorrelation(
    process, slow_weight, expected_correlation
):
    noise = np.asarray(generate_noise(process, slow_weight))
    np.testing.assert_allclose(noise.std(0), 1, atol=0.4)
    assert abs(noise.mean()) < 0.2
    correlation = (noise[5:] * noise[:-5]).mean() / noise.var()
    assert correlation == pytest.approx(expected_correlation, abs=0.08)


@pytest.mark.slow
def test_exploration_is_chaotic_and_uses_no_random_numbers():
    chaos, spec = jc.Chaos(), ContextualBandit().spec
    weights, state = jax.jit(lambda key: chaos.build(key, 1, 2))(KEY)
    exponents = jc.lyapunov_spectrum(
        lambda state: chaos.step(weights, state, jnp.zeros(1), 1, None)[0], state, 500, k=1
    )
    assert exponents[0] > 0.2
    assert SMALL_AGENT.draws(spec) == 0

    def step_and_update(weights):
        timestep = jc.TimeStep(jnp.zeros(1), 0.0, False, False, True, False, None)
        state = SMALL_AGENT.step(weights, SMALL_AGENT.init(weights, spec), timestep, None)[0]
        return SMALL_AGENT.update(weights, state, 0)

    jaxpr = jax.make_jaxpr(step_and_update)(jax.eval_shape(SMALL_AGENT.build, KEY, spec))
    assert "random" not in str(jaxpr)


def test_rejects_discrete_and_unbounded_actions():
    with pytest.raises(ValueError, match="needs continuous actions.*LeastSquaresQ"):
        jc.train(SMALL_AGENT, jc.CartPole(), KEY, steps=1)
    with pytest.raises(ValueError, match="needs actions with bounds"):
        jc.Controller(SMALL_AGENT, jc.Spec(jc.Box(0, np.inf), features=1), KEY)
