"""`Controller`, the `Agent.update` hook, and `trace`."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import (
    KEY,
    ConstantAgent,
    ConstantForceAgent,
    Lorenz,
    PointMass,
    get_type_name,
    skip_llvm_optimization,
)

import jaxchaos as jc

GRID_WORLD = jc.GridWorld.from_text("S.G\n.#.\nS.*", max_steps=6, slip=0.3)
STEP_COUNT = 1000


@jc.component
class UpdatingAgent(ConstantAgent):
    """Its state changes only in `update`, and determines its action."""

    def step(self, weights, state, now, draws):
        return state, state % 4, True

    def update(self, weights, state, turn):
        return state + turn // 128


@jc.component
class TransitionLog(jc.Probe):
    """Records one row per transition, reshaped to the 100 windows of the run."""

    def make_row(self, step):
        scalars = step.length, step.now.reward, step.now.terminal, step.ended
        observations = step.env.observe(step.env_state), step.now.observation
        return jnp.hstack([*scalars, step.action, *observations]).astype(float)

    def init(self, step, slots):
        return jnp.zeros((STEP_COUNT, len(self.make_row(step))))

    def update(self, record, step):
        # The write is dropped for a reset, whose index is out of bounds.
        index = jnp.where(step.moved, step.now.clock.step, STEP_COUNT)
        return record.at[index].set(self.make_row(step))

    def result(self, record):
        return record.reshape(100, -1)


@pytest.mark.parametrize(
    ("agent", "env"),
    [
        pytest.param(jc.ChaoticQ(gain=2), jc.GridWorld(), marks=pytest.mark.slow),
        pytest.param(jc.SelfTuningChaoticQ(), jc.CartPole(), marks=pytest.mark.slow),
        pytest.param(jc.RandomVectorQ(units=20), GRID_WORLD, marks=pytest.mark.slow),
        pytest.param(jc.NetworkQ(units=20, learning_rate=0.01), Lorenz(), marks=pytest.mark.slow),
        pytest.param(jc.FisherEigen(tau_p=2), GRID_WORLD, marks=pytest.mark.slow),
        pytest.param(
            jc.TabularQ(exploration=jc.Boltzmann(0.3, jc.Linear())),
            GRID_WORLD,
            marks=pytest.mark.slow,
        ),
        (UpdatingAgent(), GRID_WORLD),
        pytest.param(ConstantForceAgent(0, noise=1), PointMass(), marks=pytest.mark.slow),
    ],
    ids=get_type_name,
)
def test_controller_reproduces_actions_of_train_given_its_observations(agent, env):
    run = jc.train(agent, env, KEY, steps=STEP_COUNT, record={"log": TransitionLog()})
    log = np.asarray(run.records["log"]).reshape(STEP_COUNT, -1)
    spec = env.spec
    controller = jc.Controller(agent, spec, KEY, steps=STEP_COUNT)
    action_size = len(spec.box) if spec.box else 1
    for length, reward, is_terminal, has_ended, *columns in log:
        observation, next_observation = (
            array if spec.features else int(array[0])
            for array in np.split(np.array(columns[action_size:]), 2)
        )
        if length == 1:
            action = controller.reset(observation)
        np.testing.assert_array_equal(action, columns[:action_size])
        is_truncated = has_ended > is_terminal
        action = controller.step(next_observation, reward, bool(is_terminal), is_truncated)
    assert len(np.unique(log[:, 4])) > 1  # The actions are not constant.
    snapshot = controller.run
    assert (snapshot.steps, snapshot.episodes) == (run.steps, run.episodes)
    for leaf, expected_leaf in zip(
        jax.tree.leaves(snapshot.agent_state), jax.tree.leaves(run.agent_state), strict=True
    ):
        np.testing.assert_allclose(leaf, expected_leaf, atol=1e-4)


@pytest.mark.slow
def test_trained_agent_balances_gymnasium_cart_pole(tmp_path):
    agent, env = jc.TabularQ(0.5, 0.99, jc.CountBonus(0.03)), jc.CartPole().boxed()
    runs = [jc.train(agent, env, jax.random.key(seed), episodes=1000) for seed in range(4)]
    best_run = max(runs, key=lambda run: jc.evaluate(run).episode_length.mean())
    jc.save_run(best_run, tmp_path / "run.npz")
    controller = jc.Controller.of(jc.load_run(tmp_path / "run.npz"))
    discretize = jax.jit(env.partition.__call__)
    gymnasium_env = gymnasium.make("CartPole-v1")
    for seed in range(5):
        action = controller.reset(discretize(gymnasium_env.reset(seed=seed)[0]))
        terminated = truncated = False
        while not (terminated or truncated):
            observation, reward, terminated, truncated, _ = gymnasium_env.step(action)
            action = controller.step(discretize(observation), reward, terminated, truncated)
    assert np.median(controller.run.episode_length) == 500
    np.testing.assert_array_equal(controller.run.agent_state.q, best_run.agent_state.q)


def test_invalid_call_leaves_the_agent_unchanged():
    controller, reference = (
        jc.Controller(jc.NetworkQ(units=5), jc.CartPole().spec, KEY) for _ in range(2)
    )
    observation = [0.1, 0.2, 0.3, 0.4]
    with pytest.raises(ValueError, match="call reset"):
        controller.step(observation, 0, False, False)
    assert controller.reset(observation) == reference.reset(observation)
    for arguments, message in [
        ((observation[:3], 0, False, False), r"vector of 4.*shape \(3,\)"),
        (((np.array(observation), {}), 0, False, False), "without Gymnasium's info"),
        (([np.nan] * 4, 0, False, False), "observation .* not finite"),
        (([1e300] * 4, 0, False, False), "not finite"),
        ((observation, np.inf, False, False), "reward inf is not finite"),
        ((observation, None, False, False), "reward must be a scalar"),
        ((observation, 0, False, {}), "truncated must be True or False"),
    ]:
        with pytest.raises(ValueError, match=message):
            controller.step(*arguments)
    assert type(controller.step(observation, 1, True, False)) is int
    assert type(reference.step(observation, 1, True, False)) is int
    with pytest.raises(ValueError, match="call reset"):
        controller.step(observation, 0, False, False)
    jax.tree.map(
        np.testing.assert_array_equal, controller.run.agent_state, reference.run.agent_state
    )


def test_rejects_state_out_of_range():
    with pytest.raises(ValueError, match="integer from 0 to 8, not 9"):
        jc.Controller(jc.TabularQ(), GRID_WORLD.spec, KEY).reset(9)


def test_linear_schedule_requires_a_budget():
    with pytest.raises(ValueError, match="schedule over its budget"):
        jc.Controller(jc.TabularQ(schedule=jc.Linear()), GRID_WORLD.spec, KEY)


def test_passing_the_timestep_through_cond_requires_no_budget():
    @jc.component
    class RewardSumAgent(jc.Agent):
        def init(self, weights, spec):
            return jnp.zeros(())

        def step(self, weights, state, now, draws):
            return (
                jax.lax.cond(now.learn, lambda x: state + x.reward, lambda x: state, now),
                0,
                True,
            )

    controller = jc.Controller(RewardSumAgent(), GRID_WORLD.spec, KEY)
    controller.reset(0)
    controller.step(1, 2.5, False, False)
    assert controller.run.agent_state == 2.5


def test_step_raises_on_divergence():
    controller = jc.Controller(jc.TabularQ(learning_rate=1e30), GRID_WORLD.spec, KEY)
    controller.reset(0)
    with pytest.raises(ValueError, match="has diverged"):
        controller.step(0, 1e30, False, False)
    assert controller.run.diverged


@pytest.mark.slow
def test_run_is_a_snapshot_that_can_be_saved_resumed_and_evaluated(tmp_path):
    controller = jc.Controller(ConstantForceAgent(), PointMass().spec, KEY)
    np.testing.assert_array_equal(controller.reset([0, 0]), [1, 0.5])
    for _ in range(7):  # More than `spec.max_steps`.
        controller.step([0, 0], 0.5, False, False)
    snapshot = controller.run
    controller.step([0, 0], 0.5, False, True)
    assert (snapshot.steps, snapshot.agent_state.tolist()) == (7, [3, 3])
    jc.save_run(controller.run, tmp_path / "run.npz")
    loaded = jc.load_run(tmp_path / "run.npz")
    assert (loaded.episode_length.tolist(), loaded.episode_return.tolist()) == ([8], [4])
    assert jc.Controller.of(loaded, learn=True).run.trained == (8, 1)
    assert jc.evaluate(loaded, env=PointMass(), episodes=1).episode_return.tolist() == [7.5]
    with pytest.raises(TypeError, match="your own loop.*pass env="):
        jc.evaluate(loaded)


def test_agent_step_can_be_jitted():
    agent = jc.TabularQ()
    state = agent.init(None, GRID_WORLD.spec)
    timestep = jc.TimeStep(0, 0.0, True, False, False, True, jc.Clock(0, 0, 0.0))
    assert jax.jit(agent.step)(None, state, timestep, jnp.array([0.6]))[1] == 2


def test_update_runs_after_each_chunk_of_training_but_not_in_evaluation():
    run = jc.train(UpdatingAgent(), jc.TMaze(10**6, max_steps=10**6), KEY, steps=400)
    assert run.agent_state == 1 + 2 + 3
    assert jc.evaluate(run, steps=400).agent_state == 6


@pytest.mark.slow
def test_trace_matches_evaluate(tmp_path):
    with skip_llvm_optimization():  # `trace` and `evaluate` share one executable.
        run = jc.train(jc.ChaoticQ(gain=2), GRID_WORLD, KEY, episodes=30)
        jc.save_run(run, tmp_path / "run.npz")
        loaded = jc.load_run(tmp_path / "run.npz")
        trace, evaluation = jc.trace(loaded, episodes=40), jc.evaluate(loaded, episodes=40)
    episode_rewards = trace["reward"].groupby(trace["episode"])
    np.testing.assert_array_equal(episode_rewards.count(), evaluation.episode_length)
    np.testing.assert_allclose(episode_rewards.sum(), evaluation.episode_return, atol=1e-6)
    np.testing.assert_array_equal(trace["outputs"].argmax("choice"), trace["action"])
    assert jc.plot.visits(trace, GRID_WORLD).images
