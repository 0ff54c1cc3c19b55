"""Continuous actions: `Box`, `Levels` and `normal`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ConstantAgent, ConstantForceAgent, PointMass, record_steps
from scipy import stats

import jaxchaos as jc


@jc.component
class TabularAgent(ConstantAgent):
    """Uses `spec.actions` as an array size, which is invalid for a `Box`."""

    def init(self, weights, spec):
        return jnp.zeros(spec.actions)


def test_actions_are_clipped_to_current_bounds():
    env = jc.Changing.of(PointMass(), "action_limit", [1, 2], every=1)
    for force, expected in (
        (3, [[1, 0.5]] * 5 + [[2, 0.5]] * 5),
        (-3, [[-1, 0]] * 5 + [[-2, 0]] * 5),
    ):
        run = record_steps(
            ConstantForceAgent(force),
            env,
            10,
            action=lambda step: step.action,
            reward=lambda step: step.now.reward,
        )
        assert run.records["action"].tolist() == expected
        # The reward is the sum of the action that the task received.
        assert run.records["reward"].tolist() == np.sum(expected, axis=1).tolist()


@pytest.mark.slow
def test_task_with_changing_bounds_passes_conformance_check():
    jc.check(
        ConstantForceAgent(noise=1), jc.Changing.of(PointMass(), "action_limit", [1, 2], every=1)
    )


@pytest.mark.slow
def test_continuous_task_can_be_swept_stored_and_replayed(tmp_path):
    agent, grid = ConstantForceAgent(0, noise=1), {"action_limit": [0.5, 1, 9]}
    results = jc.sweep(agent, PointMass(), grid=grid, seeds=2, episodes=40, store=tmp_path)
    trace = jc.replay(agent, PointMass(), jc.load(tmp_path).sel(action_limit=0.5, seed=1))
    assert trace["action"].dims == ("step", "actuator")
    assert trace["action"].min("step").values.tolist() == [-0.5, 0]
    np.testing.assert_allclose(
        trace["next_observation"] - trace["observation"], trace["action"], atol=1e-6
    )
    assert (results["episode_return"].std(["seed", "episode"]).diff("action_limit") > 0).all()


@pytest.mark.slow
def test_nan_action_marks_run_as_diverged():
    @jc.component
    class NanAgent(ConstantForceAgent):
        def step(self, weights, state, now, draws):
            return state, jnp.full(2, jnp.nan), True

    assert jc.train(NanAgent(), PointMass(), KEY, steps=3).diverged


def test_levels_enumerates_grid_in_row_major_order():
    env = jc.Levels(PointMass(2), levels=3)
    assert env.spec.actions == 9
    move_from_origin = jax.jit(jax.vmap(lambda action: env.step(jnp.zeros(2), action, None)[0]))
    expected = [[x, y] for x in (-2, 0, 2) for y in (0, 0.25, 0.5)]
    assert move_from_origin(np.arange(9)).tolist() == expected


@pytest.mark.slow
def test_tabular_agent_learns_best_level():
    env = jc.Binned(jc.Levels(PointMass(2), levels=3), jc.Partition([[], []]))
    run = jc.train(jc.TabularQ(0.5, exploration=jc.Optimistic(30)), env, KEY, episodes=400)
    assert jc.evaluate(run, episodes=1).episode_return.tolist() == [12.5]


@pytest.mark.parametrize(
    "agent",
    [
        jc.ChaoticQ(),
        jc.RandomVectorQ(),
        jc.NetworkQ(),
        jc.TabularQ(),
        jc.FisherEigen(),
        ConstantAgent(),
        TabularAgent(),
    ],
    ids=repr,
)
def test_discrete_agent_on_continuous_task_raises_error_suggesting_levels(agent):
    message = f"{type(agent).__name__}.*continuous.*Levels"
    with pytest.raises(ValueError, match=message):
        jc.check(agent, PointMass())
    with pytest.raises(ValueError, match=message):
        jc.sweep(agent, PointMass(), steps=1)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: jc.Box([0, 0], [1, 1, 1]), "broadcast to one shape"),
        (lambda: jc.Box([1], [0]), "low <= high"),
        (lambda: jc.Box([np.nan], [0]), "low <= high"),
        (lambda: jc.Box([[0]], [[1]]), "non-empty vectors"),
        (lambda: jc.Spec(actions=[0, 1], features=1), "actions must be a number"),
        (lambda: jc.Levels(jc.CartPole()), "needs continuous actions"),
        (lambda: jc.Levels(PointMass(), 101), "over 10,000 actions"),
    ],
)
def test_rejects_invalid_action_space(create, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create()


def test_normal_is_finite_symmetric_and_normally_distributed():
    draws = np.random.default_rng(0).integers(2**23, size=20_000) / 2**23
    samples = np.asarray(jax.jit(jc.normal)(np.append([0, 1 - 2**-23], draws)))
    assert -samples[0] == samples[1] < 6
    assert stats.kstest(samples[2:], "norm").pvalue > 0.001
