"""The small tasks, finite MDPs, wrappers, and subclasses of built-in tasks."""

import sys

import gymnasium
import jax
import numpy as np
import pytest
from helpers import KEY, ConstantAgent, record_steps
from hypothesis import given, strategies as st
from scipy import integrate, stats

import jaxchaos as jc

NO_DRAWS = np.zeros(0)
TAXI = max(name for name in gymnasium.registry if name.startswith("Taxi"))
FrozenLakeEnv = type(gymnasium.make("FrozenLake-v1").unwrapped)


def test_cart_pole_step_matches_gymnasium():
    reference = gymnasium.make("CartPole-v1").unwrapped
    reference.reset(seed=0)
    step = jax.jit(jc.CartPole().step)
    rng = np.random.default_rng(0)
    failure_count = 0
    for _ in range(600):
        state = tuple(map(np.float32, reference.state))
        action = int(rng.integers(2))
        expected, _, terminated, _, _ = reference.step(action)
        actual, reward, is_terminal = jax.device_get(step(state, action, NO_DRAWS))
        np.testing.assert_allclose(actual, expected, atol=1e-5)
        assert (is_terminal, reward) == (terminated, -terminated)
        if terminated:
            failure_count += 1
            reference.reset()
            reference.state[:2] = rng.uniform(-2.4, 2.4, 2)
    assert failure_count > 20


def test_boxed_cart_pole_numbers_162_cells_in_row_major_order():
    env = jc.CartPole().boxed()
    samples_by_axis = (
        [-1, 0, 1],
        [-0.6, 0.4, 0.6],
        np.radians([-7, -2, -0.5, 0.5, 5, 7]),
        [-0.9, 0.8, 0.9],
    )
    states = np.stack(np.meshgrid(*samples_by_axis, indexing="ij")).reshape(4, -1)
    assert env.spec.states == 162
    assert jax.jit(jax.vmap(env.observe))(tuple(states)).tolist() == list(range(162))


apply_partition = jax.jit(jc.Partition.__call__)


@given(
    st.sampled_from([(0.0,), (0, 1, 2, 3), (0, 1, 5), tuple(np.arange(20.0) ** 2)]),
    st.integers(-40, 4000),
)
def test_partition_matches_digitize(edges, tenths):
    value = tenths / 10 + 0.01
    actual = apply_partition(jc.Partition([edges]), np.array([value]))
    assert int(actual) == np.digitize(value, edges)


@pytest.mark.parametrize(("draw", "cue", "correct", "incorrect"), [(0.2, 0, 0, 2), (0.7, 1, 2, 0)])
def test_t_maze_rewards_turn_in_cued_direction(draw, cue, correct, incorrect):
    env = jc.TMaze(length=3)
    step, observe = jax.jit(jc.TMaze.step), jax.jit(jc.TMaze.observe)
    state = env.reset(np.array([draw]))
    outcomes = []
    for action in (3, 1, 0, 1, 1, 1):
        state, reward, is_terminal = step(env, state, action, NO_DRAWS)
        assert not is_terminal
        outcomes.append((int(observe(env, state)), round(float(reward), 3)))
    assert outcomes == [(cue, -0.1), (2, 0), (2, -0.1), (2, 0), (3, 0), (3, -0.1)]
    assert jax.device_get(step(env, state, correct, NO_DRAWS)[1:]) == (1, True)
    assert jax.device_get(step(env, state, incorrect, NO_DRAWS)[1:]) == (pytest.approx(-0.1), True)


def test_step_schedule_nests_in_episode_schedule():
    base = jc.Centering(radius=1, max_steps=3, offset=1)
    inner = [jc.Changing.of(base, "reward", [k, 10 * k], after=[7], unit="steps") for k in (1, 2)]
    env = jc.Changing(inner, every=1)
    run = record_steps(ConstantAgent(), env, 12, reward=lambda step: step.env.reward)
    assert run.records["reward"].tolist() == [1, 1, 1, 2, 2, 2, 1, 10, 10, 20, 20, 20]


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: jc.Changing([jc.TMaze(2), jc.TMaze(3)], every=5), "may differ only"),
        (lambda: jc.Changing([jc.TMaze()] * 2), "either every or after"),
        (lambda: jc.Changing([jc.TMaze()] * 3, after=[5, 5]), "2 strictly increasing"),
        (lambda: jc.Changing.of(jc.CartPole(), "gravty", [1], every=1), "did you mean 'gravity'"),
        (lambda: jc.Binned(jc.CartPole(), jc.Partition([[0]])), "1 axes.*has length 4"),
        (lambda: jc.Partition([[1, 0]]), "strictly increasing"),
        (lambda: jc.LogisticControl(r=3.95), "moves the state out of the range"),
        (
            lambda: jc.FiniteMDP.from_arrays([[[0.5, 0.4]], [[0, 1]]], 0),
            r"transitions\[0, 0\].*sum to 1",
        ),
        (lambda: jc.FiniteMDP.from_arrays([[[1]]], [1, 2]), r"rewards has shape \(2,\)"),
        (lambda: jc.FiniteMDP.from_arrays([[[1]]], np.nan), "rewards must be finite"),
        (lambda: jc.FiniteMDP.from_arrays([[[1]]], 0, start=-1), "start must be a state"),
        (lambda: jc.FiniteMDP.from_outcomes([[[1]]], -1, 0), "next_state must contain integers"),
        (lambda: jc.FiniteMDP.from_gymnasium("CartPole-v1"), "no transition table"),
        (lambda: jc.FiniteMDP.from_gymnasium("FrozenLak-v1"), "FrozenLake"),
        (lambda: jc.FiniteMDP.from_gymnasium("FrozenLake-v1", map_name="9x9"), "map_name.*9x9"),
        (lambda: jc.replicator_step(np.ones(2) / 2, np.ones(2), tau=-1), "tau must be above 0"),
        (lambda: jc.FiniteMDP.from_gymnasium(TAXI, fickle_passenger=True), "fickle passenger"),
        (
            lambda: jc.FiniteMDP.from_gymnasium(
                gymnasium.wrappers.ClipReward(gymnasium.make(TAXI), 0, 1)
            ),
            "wrapper ClipReward",
        ),
    ],
)
def test_rejects_invalid_arguments(create, message):
    with pytest.raises(ValueError, match=message):
        create()


@pytest.mark.parametrize(
    ("name", "options", "time_limit"),
    [
        ("FrozenLake-v1", {}, 100),
        pytest.param("CliffWalking-v1", {"is_slippery": True}, 1000, marks=pytest.mark.slow),
        pytest.param(TAXI, {}, 200, marks=pytest.mark.slow),
    ],
)
def test_imported_table_matches_gymnasium_samples(name, options, time_limit):
    reference = gymnasium.make(name, **options)
    env = jc.FiniteMDP.from_gymnasium(reference)
    assert env.spec.max_steps == time_limit
    table = env.transitions()
    all_outcomes = np.stack([table.next_state, table.reward, table.terminal], axis=-1)
    rng = np.random.default_rng(0)
    state, _ = reference.reset(seed=0)
    likelihood_sum = expected_likelihood_sum = 0
    for _ in range(3000):
        action = int(rng.integers(env.spec.actions))
        next_state, reward, terminated, truncated, _ = reference.step(action)
        outcomes, probabilities = all_outcomes[state, action], table.probability[state, action]
        likelihood = probabilities @ (outcomes == (next_state, reward, terminated)).all(axis=1)
        assert likelihood > 0
        likelihood_sum += likelihood
        is_same_outcome = (outcomes[:, None] == outcomes[None]).all(axis=2)
        expected_likelihood_sum += probabilities @ is_same_outcome @ probabilities
        state = reference.reset()[0] if terminated or truncated else next_state
    assert likelihood_sum == pytest.approx(expected_likelihood_sum, rel=0.03)

    draws = np.linspace(0, 1 - 2**-23, 30_000)[:, None]
    starts = jax.jit(lambda env, draws: jax.vmap(env.prepare().reset)(draws))(env, draws)
    frequencies = np.bincount(starts, minlength=env.spec.states) / len(draws)
    np.testing.assert_allclose(frequencies, reference.unwrapped.initial_state_distrib, rtol=0.03)


def test_optimal_values_match_known_solutions():
    lake_values = jc.optimal_values(jc.FiniteMDP.from_gymnasium("FrozenLake-v1"), 0.99)
    assert lake_values[0] == pytest.approx(0.542026, abs=1e-6)
    lake_as_grid = jc.GridWorld.from_text(
        ["SFFF", "FHFH", "FFFH", "HFFG"], slip=2 / 3, bump_reward=0, hole_reward=0
    )
    np.testing.assert_allclose(jc.optimal_values(lake_as_grid, 0.99), lake_values, atol=1e-5)
    cliff = jc.FiniteMDP.from_gymnasium("CliffWalking-v1")
    assert jc.optimal_values(cliff, 1)[36] == -13 == -cliff.shortest_paths[36]
    assert jc.optimal_values(jc.GridWorld(), 0.9, episode=500)[12] == pytest.approx(0.9**7)


def test_outcomes_with_same_next_state_are_not_merged():
    taxi = jc.FiniteMDP.from_gymnasium(TAXI).transitions()
    assert set(taxi.next_state[taxi.terminal]) & set(taxi.next_state[~taxi.terminal])
    env = jc.FiniteMDP.from_outcomes([[[0.25, 0, 0.75]]], 0, [[[-100, 5, -1]]], max_steps=1)
    returns = np.asarray(jc.train(ConstantAgent(0), env, KEY, episodes=4000).episode_return)
    assert set(returns.tolist()) == {-100, -1}
    assert stats.binomtest(int((returns == -100).sum()), 4000, 0.25).pvalue > 0.001


def test_shortest_paths_ignore_terminal_rewards_of_unreachable_states():
    """The table is that of `reward_schedule=(-1, -100, -1)`, an option Gymnasium 1.2.0 lacks."""
    lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
    cells = lake.unwrapped.desc.ravel()
    for state, outcomes in lake.unwrapped.P.items():
        for action, [(probability, next_state, _, terminated)] in outcomes.items():
            if cells[state] not in b"GH":
                reward = -100 if cells[next_state] == b"H" else -1
                outcomes[action] = [(probability, next_state, reward, terminated)]
    assert jc.FiniteMDP.from_gymnasium(lake).shortest_paths[0] == 6


@pytest.mark.slow
def test_mackey_glass_matches_adaptive_solver():
    def compute_history(t):
        return 1 + 0.2 * np.sin(t / 3)

    def compute_derivative(t, x):
        delayed = compute_history(t)
        return 0.202 * delayed / (1 + delayed**10) - 0.1 * x

    env = jc.MackeyGlass()
    times = np.arange(171) / 10
    solution = integrate.solve_ivp(
        compute_derivative, (0, 17), [compute_history(17)], t_eval=times, rtol=1e-9
    )
    actual = jax.jit(env.flow)(compute_history(times), 0.002)
    np.testing.assert_allclose(actual, solution.y[0], atol=1e-4)

    starts = jax.device_get(jax.jit(lambda env: env.starts)(env))
    assert starts.cycle.mean() == pytest.approx(49.9, abs=0.7)
    assert starts.cycle.std() == pytest.approx(5.7, abs=0.6)
    assert (starts.history[:, -2] >= 0.9).all()
    assert (starts.history[:, -1] < 0.9).all()


@pytest.mark.parametrize(
    ("module", "create"),
    [("gymnasium", jc.FiniteMDP.from_gymnasium), ("gymnax", jc.GymnaxTask.make)],
)
def test_missing_package_error_gives_install_command(module, create, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"pip install {module}"):
        create("Anything-v0")


@pytest.mark.parametrize(
    ("base", "instantiate"),
    [
        pytest.param(jc.LogisticControl, lambda cls: cls(), marks=pytest.mark.slow),
        pytest.param(
            jc.MapControl,
            lambda cls: cls(**vars(jc.LogisticControl().inner.env)),
            marks=pytest.mark.slow,
        ),
        pytest.param(jc.MackeyGlass, lambda cls: cls(), marks=pytest.mark.slow),
        pytest.param(jc.GridWorld, lambda cls: cls()),
        pytest.param(
            jc.FiniteMDP, lambda cls: cls.from_arrays([[[1.0], [1.0]]], 0), marks=pytest.mark.slow
        ),
        pytest.param(
            jc.Binned, lambda cls: cls(**vars(jc.CartPole().boxed())), marks=pytest.mark.slow
        ),
    ],
)
def test_training_uses_step_overridden_by_subclass(base, instantiate):
    @jc.component
    class ConstantReward(base):
        def step(self, state, action, draws):
            state, _, is_terminal = super().step(state, action, draws)
            return state, 7.0, is_terminal

    env = instantiate(ConstantReward)
    run = record_steps(ConstantAgent(), env, 3, reward=lambda step: step.now.reward)
    assert run.records["reward"].tolist() == [7, 7, 7]


def test_transition_table_rejects_overridden_step():
    @jc.component
    class CustomGrid(jc.GridWorld):
        def step(self, state, action, draws):
            return state, 1.0, False

    with pytest.raises(TypeError, match="override outcome"):
        jc.optimal_values(CustomGrid(), 0.9)


def test_from_gymnasium_rejects_overridden_step():
    class CustomLake(FrozenLakeEnv):
        def step(self, action):
            return 0, 1.0, False, False, {}

    with pytest.raises(ValueError, match="CustomLake.step is overridden.*attribute P"):
        jc.FiniteMDP.from_gymnasium(CustomLake())


def test_from_gymnasium_rejects_overridden_reset():
    class CustomLake(FrozenLakeEnv):
        def reset(self, **options):
            super().reset(**options)
            self.s = 14
            return self.s, {}

    with pytest.raises(ValueError, match="CustomLake.reset is overridden.*initial_state_distrib"):
        jc.FiniteMDP.from_gymnasium(CustomLake())


@pytest.mark.slow
def test_schedule_applies_to_task_nested_in_custom_task():
    @jc.component
    class DoubledReward(jc.Task):
        base: jc.Task

        @property
        def spec(self):
            return self.base.spec

        def reset(self, draws):
            return self.base.reset(draws)

        def step(self, state, action, draws):
            state, reward, is_terminal = self.base.step(state, action, draws)
            return state, 2 * reward, is_terminal

    env = DoubledReward(jc.GridWorld.from_text("SG", rotate_every=2, max_steps=1, bump_reward=0))
    results = jc.sweep(ConstantAgent(), env, grid={"goal_reward": [1, 3]}, episodes=4)
    assert results["episode_return"][:, 0].values.tolist() == [[2, 2, 0, 0], [6, 6, 0, 0]]
