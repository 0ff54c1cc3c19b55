"""Complete training runs, compared with results from independent implementations."""

import numpy as np
import pytest

import jaxchaos as jc

pytestmark = pytest.mark.slow

EPISODE_RANGES = [(0, 20), (190, 210), (450, 500), (500, 520), (950, 1000), (1950, 2000)]
OPTIMAL_STEP_COUNT = 8 * 2000  # For 2,000 episodes of the default grid world.


@pytest.mark.parametrize(
    ("agent", "reference_medians"),
    [
        (jc.ChaoticQ(), [154, 13.6, 11.2, 160, 11.5, 11.6]),
        (jc.RandomVectorQ(), [161, 127, 83, 188, 64, 64]),
    ],
    ids=["chaotic", "random-vector"],
)
def test_episode_length_medians_match_reference(agent, reference_medians):
    """Each reference is a median of 128 seeds, so about half of our 128 seeds lie below it."""
    lengths = jc.sweep(agent, jc.GridWorld(), seeds=128, episodes=2000)["episode_length"].values
    fractions_below = [
        (lengths[:, start:stop].mean(axis=1) < median).mean()
        for (start, stop), median in zip(EPISODE_RANGES, reference_medians, strict=True)
    ]
    np.testing.assert_allclose(fractions_below, 0.5, atol=0.19)  # Three standard errors.


def test_network_excess_step_count_matches_reference():
    results = jc.sweep(jc.NetworkQ(), jc.GridWorld(), seeds=32, episodes=2000)
    excess_steps = float(results["steps"].median()) - OPTIMAL_STEP_COUNT
    assert excess_steps == pytest.approx(17_900, rel=0.12)


def test_fisher_eigen_balances_boxed_cart_pole():
    agent = jc.FisherEigen(tau_p=3, tau_v=30, discount=0.99)
    results = jc.sweep(agent, jc.CartPole().boxed(), seeds=16, steps=500_000)
    assert results["episode_length"][:, -10:].mean() >= 250


def test_fisher_eigen_stabilizes_period_1_orbit_of_mackey_glass():
    def measure_period(run):
        record = {"period": lambda step: step.next_env_state.cycle}
        periods = jc.evaluate(run, steps=100, record=record).records["period"][50:]
        return {"period_mean": periods.mean(), "period_std": periods.std()}

    medians = jc.sweep(
        jc.FisherEigen(), jc.MackeyGlassControl(), seeds=8, steps=20_000, measure=measure_period
    ).median("seed")
    assert medians["period_mean"].item() == pytest.approx(46.7, abs=0.1)
    assert medians["period_std"] < 0.3


def test_self_tuning_agent_finds_short_paths_across_learning_rates():
    grid = {"learning_rate": [0.00004, 0.0004, 0.004]}
    results = jc.sweep(jc.SelfTuningChaoticQ(), jc.GridWorld(), grid=grid, seeds=8, episodes=2000)
    assert not results["diverged"].any()
    assert ((results["steps"] - OPTIMAL_STEP_COUNT).median("seed") < [40_000, 9_000, 40_000]).all()
    assert results["episode_length"][1, :, -50:].mean("episode").median() <= 8.8


def test_self_tuning_agent_solves_t_maze():
    results = jc.sweep(jc.SelfTuningChaoticQ(), jc.TMaze(10), seeds=8, episodes=2000)
    assert (results["episode_return"][:, -200:] > 0.5).mean("episode").median() >= 0.9
