"""`save_run` and `load_run`, and the samples of format 1."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from helpers import KEY, compile_unoptimized

import jaxchaos as jc

SAMPLE_DIRECTORY = Path(__file__).parent / "samples"


@compile_unoptimized
def evaluate_greedily(run):
    return jc.evaluate(run, episodes=5)


@pytest.mark.parametrize(
    "name",
    [
        "table-1",
        "table-2",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("reservoir-1", "reservoir-2", "fisher-eigen-1", "network-1")
        ),
    ],
)
def test_sample_restores_curves_and_policy(name):
    run = jc.load_run(SAMPLE_DIRECTORY / f"{name}.npz")
    assert run.trained.episode == len(run.episode_length) == 200
    assert evaluate_greedily(run).episode_length.tolist() == [3] * 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected_lengths", "expected_returns"),
    [
        ("self-tuning", [12, 10, 11, 10, 10, 11], [-1] * 6),
        ("self-tuning-maze", [5, 15, 15, 7, 5, 9], [1, 1, 1, 0.7, 0.6, 1]),
        ("random-vector", [12, 14, 12, 10, 18, 20], [0.6, 0.6, 1, 0.9, 0.9, 0.4]),
        ("counts", [13, 2, 9, 5, 2, 8], [0] * 6),
        ("wide", [50] * 6, [0, 0, 1, 1, 0, 2]),
    ],
)
def test_format_1_sample_reproduces_recorded_evaluation_and_training(
    name, expected_lengths, expected_returns
):
    run = jc.load_run(SAMPLE_DIRECTORY / f"{name}-1.npz")
    assert jc.evaluate(run, episodes=6, greedy=False).episode_length.tolist() == expected_lengths
    resumed = jc.train(run.agent, run.env, run.key, episodes=6, start=run)
    np.testing.assert_allclose(resumed.episode_return, expected_returns, atol=1e-6)


@pytest.mark.slow
def test_loaded_run_resumes_identically_on_another_task(tmp_path):
    agent = jc.SelfTuningChaoticQ(units=30, density=0.3, optimizer=optax.adam)
    env = jc.Changing.of(jc.CartPole(), "gravity", [9.8, 5], every=7)
    run = jc.train(agent, env, KEY, episodes=10, record={"reward": lambda step: step.now.reward})
    jc.save_run(run, tmp_path / "run.npz")
    loaded = jc.load_run(tmp_path / "run.npz")
    assert (repr(loaded.agent), repr(loaded.env)) == (repr(agent), repr(env))
    np.testing.assert_array_equal(loaded.records["reward"], run.records["reward"])
    states = [
        jc.train(start.agent, jc.CartPole(force=5), start.key, episodes=10, start=start).agent_state
        for start in (run, loaded)
    ]
    jax.tree.map(np.testing.assert_array_equal, *states)


def test_rejects_incompatible_task_or_agent():
    path = SAMPLE_DIRECTORY / "self-tuning-1.npz"
    run = jc.load_run(path)
    with pytest.raises(ValueError, match="trained on 4 features and 2 actions; env has 4 states"):
        jc.evaluate(run, env=jc.TMaze())
    with pytest.raises(ValueError, match="cannot resume"):
        jc.train(jc.ChaoticQ(), run.env, KEY, episodes=1, start=run)
    with pytest.raises(ValueError, match="is incompatible with ChaoticQ"):
        jc.load_run(path, agent=jc.ChaoticQ())


def test_rejects_corrupt_file(tmp_path):
    (tmp_path / "run.npz").write_bytes(b"PK no")
    with pytest.raises(ValueError, match="damaged|corrupt"):
        jc.load_run(tmp_path / "run.npz")


def test_user_function_must_be_passed_to_load_run(tmp_path):
    def make_optimizer(learning_rate):
        return optax.sgd(learning_rate, 0.5)

    agent = jc.NetworkQ(units=3, optimizer=make_optimizer)
    jc.save_run(jc.train(agent, jc.TMaze(), KEY, episodes=1), tmp_path / "run")
    with pytest.raises(ValueError, match="pass agent="):
        jc.load_run(tmp_path / "run")
    assert jc.load_run(tmp_path / "run", agent=agent).episodes == 1


@pytest.mark.slow
def test_saves_optax_partial_functions_and_prng_keys(tmp_path):
    @jc.component
    class KeyWeightsAgent(jc.NetworkQ):
        def build(self, key, spec):
            return super().build(key, spec), key

        def init(self, weights, spec):
            return super().init(weights[0], spec)

    run = jc.train(KeyWeightsAgent(units=3, optimizer=optax.nadam), jc.TMaze(), KEY, episodes=1)
    jc.save_run(run, tmp_path / "run")
    loaded = jc.load_run(tmp_path / "run")
    assert loaded.agent.optimizer is optax.nadam
    assert loaded.weights[1] == run.weights[1]
