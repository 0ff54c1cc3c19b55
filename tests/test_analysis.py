"""Exploration probes, reservoir exponents and exact values."""

import jax
import numpy as np
import pytest
from helpers import KEY, ConstantAgent, record_steps
from scipy import stats

import jaxchaos as jc

EXPONENT_PROBES = {
    "free": jc.FreeExponent(),
    "driven": jc.DrivenExponent(),
    "closed_loop": jc.ClosedLoopExponent(),
}
EXPLORATION_PROBES = {
    "visits": jc.Visits(),
    "coverage": jc.Coverage(),
    "cumulative_coverage": jc.Coverage(cumulative=True),
    "entropy": jc.ActionEntropy(),
    "excess_steps": jc.ExcessSteps(),
}


def test_probes_give_one_value_per_episode():
    agent, probes = (
        jc.SelfTuningChaoticQ(units=20, density=0.3),
        EXPONENT_PROBES | EXPLORATION_PROBES,
    )
    records = jax.eval_shape(
        lambda key: jc.train(agent, jc.GridWorld(), key, episodes=3, record=probes).records, KEY
    )
    shapes = {name: record.shape for name, record in records.items()}
    assert shapes == dict.fromkeys(probes, (3,)) | {"visits": (3, 121)}


@pytest.mark.slow
def test_reservoir_exponents_match_explicit_jacobians(x64):
    agent = jc.ChaoticQ(units=20, density=0.3, learning_rate=0, readout_scale=0.5)
    run = record_steps(
        agent,
        jc.GridWorld(max_steps=30),
        activity=lambda step: step.next_agent_state.activity,
        **EXPONENT_PROBES,
    )
    records = jax.device_get(run.records)
    recurrent = 1.4 * np.asarray(run.weights.features.recurrent.matrix).T
    feedback = np.asarray(run.weights.features.feedback).T
    readout = np.asarray(run.agent_state.readout.from_hidden)
    initial = np.random.default_rng(0).uniform(-1, 1, 24)
    free_state = initial[:20]
    tangents = {"free": initial[:20], "driven": initial[:20], "closed_loop": initial}
    for step, activity in enumerate(records["activity"]):
        free_state = np.tanh(recurrent @ free_state)
        activity_jacobian = np.diag(1 - activity**2) @ np.hstack([recurrent, feedback])
        jacobians = {
            "free": np.diag(1 - free_state**2) @ recurrent,
            "driven": activity_jacobian[:, :20],
            "closed_loop": np.vstack([activity_jacobian, readout @ activity_jacobian]),
        }
        for name, jacobian in jacobians.items():
            tangents[name] = jacobian @ tangents[name] / np.linalg.norm(tangents[name])
            expected = np.log(np.linalg.norm(tangents[name]))
            assert records[name][step] == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_reservoir_at_default_gain_is_chaotic_only_without_input():
    probes = {name: EXPONENT_PROBES[name] for name in ("free", "driven")}
    results = jc.sweep(
        jc.ChaoticQ(), jc.GridWorld(), grid={"gain": [1.4, 2]}, seeds=16, episodes=30, record=probes
    )
    medians = results.mean("episode").median("seed")
    np.testing.assert_allclose(medians["driven"], [-0.05, 0.11], atol=0.02)
    assert medians["free"][0] == pytest.approx(0.02, abs=0.02)


@pytest.mark.slow
def test_exponent_of_uncoupled_leaky_units_is_the_slowest_decay_rate():
    agent = jc.ChaoticQ(units=20, density=0.3, gain=0, feedback_scale=0, leak=jc.MixedTimeScales())
    options = {"steps": 3000, "record": EXPONENT_PROBES}
    batched = jc.sweep(agent, jc.CartPole(), seeds=4, **options)
    single = jax.device_get(jc.train(agent, jc.CartPole(), KEY, **options).records)
    for name in EXPONENT_PROBES:
        exponents = np.append(batched[name].isel(window=-1), single[name][-1])
        np.testing.assert_allclose(exponents, np.log(1 - 70**-0.95), rtol=0.01)


@pytest.mark.slow
def test_exploration_probes_match_counts_from_trajectory():
    env = jc.GridWorld.from_text("S..\n.#.\nS.G", max_steps=25)
    agent = jc.TabularQ(learning_rate=0)
    run = jc.sweep(agent, env, seeds=[3], episodes=12, record=EXPLORATION_PROBES).sel(seed=3)
    trajectory = jc.replay(agent, env, run).to_dataframe().xs(0, level="choice")
    visited_states = set()
    for episode, steps in trajectory.groupby("episode"):
        records = run.sel(episode=episode)
        states = steps["observation"]
        visited_states |= set(states)
        total_entropy = sum(
            len(actions) * stats.entropy(actions.value_counts(), base=2)
            for _, actions in steps.groupby("observation")["action"]
        )
        np.testing.assert_array_equal(records["visits"], np.bincount(states, minlength=9))
        expected = {
            "coverage": states.nunique() / 9,
            "cumulative_coverage": len(visited_states) / 9,
            "entropy": total_entropy / len(steps),
            "excess_steps": len(steps) - {0: 4, 6: 2}[states.iloc[0]],
        }
        actual = {name: records[name].item() for name in expected}
        assert actual == pytest.approx(expected, abs=1e-5)


def test_excess_steps_use_the_shortest_path_of_the_active_map():
    maze = jc.blocking_maze(2, max_steps=30)
    run = jc.train(ConstantAgent(3), maze, KEY, episodes=4, record={"excess": jc.ExcessSteps()})
    assert run.records["excess"].tolist() == [20, 20, 14, 14]


@pytest.mark.parametrize(
    ("probe", "message"),
    [
        (jc.Visits(), "Binned"),
        (jc.ExcessSteps(), "shortest paths"),
        (jc.FreeExponent(), "reservoir agent"),
    ],
)
def test_probe_rejects_unsupported_agent_or_task(probe, message):
    with pytest.raises(ValueError, match=message):
        jc.train(ConstantAgent(), jc.CartPole(), KEY, steps=1, record={"probe": probe})


def test_exact_values_of_corridor_are_powers_of_discount():
    env = jc.GridWorld.from_text("S..G")
    assert jc.optimal_values(env, 0.5).tolist() == [0.25, 0.5, 1, 0]
    np.testing.assert_allclose(jc.policy_values(env, [[0, 1, 0, 0]] * 4, 0.5)[:3], [0.25, 0.5, 1])


def test_replicator_step_increases_the_probability_with_higher_fitness():
    probabilities = jc.replicator_step(np.array([0.5, 0.5]), np.array([0.0, 1.0]), tau=2)
    assert probabilities.tolist() == [0.375, 0.625]
