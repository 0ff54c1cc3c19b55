"""Ablations of the least-squares learners and of the self-tuning agent.

python -m studies.ablations
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxchaos as jc
from studies.chaos_control import make_rossler_task
from studies.heuristics import SwitchableAgent
from studies.league import (
    BUILTIN_BENCHMARKS,
    SELF_TUNING,
    STANDARD_BENCHMARKS,
    format_score,
    run_benchmark,
)
from studies.report import parse_options, print_row


def generate_threefry_uniforms(weights, state, *shape):
    keys = jax.random.split(jax.random.key((state[0] * 2**30).astype(int)))
    return jax.random.uniform(keys[0], state.shape), jax.random.uniform(keys[1], shape)


def replace_generator():
    path = "jaxchaos.agents.least_squares_q.generate_uniforms"
    return mock.patch(path, generate_threefry_uniforms)


@jc.component
class ThreefryQ(jc.LeastSquaresQ):
    """Takes its random numbers from JAX's generator."""

    def init(self, weights, spec):
        with replace_generator():
            return super().init(weights, spec)

    def update(self, weights, state, turn):
        with replace_generator():
            return super().update(weights, state, turn)


@jc.component
class NoPlannerQ(jc.LeastSquaresQ):
    """Uses its readout alone for integer observations, as it does for vectors."""

    def init(self, weights, spec):
        state = super().init(weights, spec)
        return state._replace(planner=None, uniform_samples=jnp.zeros(128))


replace_self_tuning = functools.partial(dataclasses.replace, SELF_TUNING)
NO_INPUT = {"input_scale": 0, "feedback_scale": 0}
LEAST_SQUARES_AGENTS = {
    "defaults": jc.LeastSquaresQ(),
    "no reservoir input": jc.LeastSquaresQ(**NO_INPUT),
    "chaotic reservoir (`gain=2`)": jc.LeastSquaresQ(gain=2),
    "no slow units": jc.LeastSquaresQ(leak=jc.MixedTimeScales(slowest=1)),
    "no first differences (`change_scale=0`)": jc.LeastSquaresQ(change_scale=0),
    "no Fourier features (`frequency=0`)": jc.LeastSquaresQ(frequency=0),
    "no UCB bonus (`bonus=0`)": jc.LeastSquaresQ(bonus=0),
    "no ε-greedy actions (`dither=0`)": jc.LeastSquaresQ(dither=0),
    "no lower confidence bound (`caution=0`)": jc.LeastSquaresQ(caution=0),
    "no trace cutting (`cut=0`)": jc.LeastSquaresQ(cut=0),
    "Threefry in place of the chaotic generator": ThreefryQ(),
    "`Diagonals`": jc.LeastSquaresQ(wiring=jc.Diagonals()),
    "`Ring`": jc.LeastSquaresQ(wiring=jc.Ring()),
}
SELF_TUNING_AGENTS = {
    "defaults": SELF_TUNING,
    "no reservoir input": replace_self_tuning(**NO_INPUT),
    "contractive reservoir (`gain=0.5`)": replace_self_tuning(gain=0.5),
    "no optimistic initialisation": replace_self_tuning(optimism=0),
    "one learning rate (`table_boost=1`)": replace_self_tuning(table_boost=1),
    "no slow units": replace_self_tuning(leak=jc.MixedTimeScales(slowest=1)),
    "no eligibility traces": replace_self_tuning(traces=jc.Traces(0)),
    "no horizon extension (`patience=0`)": replace_self_tuning(
        reward_scaling=jc.RewardScaling(patience=0)
    ),
    "no reward scaling": replace_self_tuning(reward_scaling=None),
    "no input scaling": replace_self_tuning(scaling=None),
    "`Random`": replace_self_tuning(wiring=jc.Random()),
    "`Ring`": replace_self_tuning(wiring=jc.Ring()),
}


def limit_steps(name, steps):
    return STANDARD_BENCHMARKS[name]._replace(
        budget=STANDARD_BENCHMARKS[name].budget | {"steps": steps}
    )


# Each part is the agents, the number of seeds and the benchmarks.
FIELD_ABLATIONS = {
    "least-squares": (
        LEAST_SQUARES_AGENTS,
        24,
        {
            "Acrobot": limit_steps("Acrobot", 30_000),
            "MountainCar": limit_steps("MountainCar", 20_000),
            "CartPole-no-velocities": limit_steps("CartPole-no-velocities", 20_000),
        },
    ),
    "least-squares-sparse-rewards": (
        LEAST_SQUARES_AGENTS,
        8,
        {
            "DeepSea-14": STANDARD_BENCHMARKS["DeepSea-14"],
            "TMaze-50": limit_steps("TMaze-50", 100_000),
        },
    ),
    "self-tuning": (
        SELF_TUNING_AGENTS,
        8,
        {
            "Changing grid": BUILTIN_BENCHMARKS["grid"],
            "T-maze": BUILTIN_BENCHMARKS["t-maze"],
            "CartPole": limit_steps("CartPole", 100_000),
            "Acrobot": limit_steps("Acrobot", 100_000),
        },
    ),
}


@jc.component
class Steering(jc.Task):
    """A point moves by `-step_size` or `step_size`, at a cost of its distance from 0."""

    step_size: float = 0.2

    @property
    def spec(self):
        return jc.Spec(2, features=2, max_steps=10, reset_draws=1)

    def reset(self, draws):
        return 2 * draws[0] - 1

    def step(self, state, action, draws):
        state = state + self.step_size * (2 * action - 1)
        return state, -jnp.abs(state), False

    def observe(self, state):
        return jnp.stack([state, 7.0])


@jc.component
class Bandit(jc.Task):
    """Of four actions, `best_action` has a mean reward of 1, and the others of 0."""

    best_action: float = 0.0
    noise_std: float = 0.0

    @property
    def spec(self):
        return jc.Spec(4, states=1, max_steps=10, step_draws=1)

    def reset(self, draws):
        return jnp.int32(0)

    def step(self, state, action, draws):
        return state, (action == self.best_action) + self.noise_std * jc.normal(draws)[0], False


class Experiment(NamedTuple):
    agent: jc.Agent
    make_env: Callable[[], jc.Task]
    budget: dict
    score_fn: Callable  # Maps a run to a number, of which more is better.
    seed_count: int
    heuristics: str  # Keys of `studies.heuristics.HEURISTICS`, separated by spaces.
    first_seed: int = 1000  # The other pages report seeds from 0.


def make_greedy_score(episodes):
    return lambda run: jc.evaluate(run, episodes=episodes).episode_return.mean()


def make_training_score(start):
    return lambda run: run.episode_return[start:].mean()


def measure_fraction_on_target(run):
    return jc.evaluate_control(run, episodes=10).fraction_on_target


def make_actor_critic(megabytes):
    return jc.ChaoticActorCritic(units=16, landmarks=64, products=84, megabytes=megabytes)


def make_swapped_steering():
    return jc.Changing.of(Steering(), "step_size", [0.2, -0.2], after=[1000])


VECTOR_AGENT = jc.LeastSquaresQ(units=64, waves=48, megabytes=3)
TABULAR_AGENT = jc.LeastSquaresQ(units=32, megabytes=1)
BANDIT_AGENT = jc.LeastSquaresQ(units=8, megabytes=1)
READOUT_KEYS = (
    "weight-averaging time-limit-bootstrap value-clipping repeated-fits biased-eviction "
    "weight-transfer scale-covers-inliers stored-reservoir-state segment-error-test"
)
PLANNER_KEYS = (
    "reward-error-bonus sampled-concentration unvisited-bound online-backup cusum-start-test "
    "cusum-increment-limit"
)
ACTOR_CRITIC_KEYS = (
    "noise-ratio-slow-noise noise-ratio-penalty noise-ratio-step-size noise-ratio-uncertainty "
    "noise-ratio-multistep reward-curvature linear-slope-penalty repeated-fits"
)
ACTOR_CRITIC_GROUPS = (
    "noise-ratio-slow-noise+noise-ratio-penalty+noise-ratio-step-size "
    "reward-curvature+linear-slope-penalty+penalty-growth"
)
EXPERIMENTS = {
    name: Experiment(
        VECTOR_AGENT,
        STANDARD_BENCHMARKS[task].make_env,
        {"steps": steps},
        make_greedy_score(episodes),
        *rest,
    )
    for name, task, steps, episodes, *rest in (
        ("mountain-car", "MountainCar", 20_000, 10, 13, f"{READOUT_KEYS} constant-cost"),
        ("acrobot", "Acrobot", 20_000, 10, 10, f"{READOUT_KEYS} constant-cost"),
        ("no-velocities", "CartPole-no-velocities", 15_000, 5, 17, READOUT_KEYS),
        ("cart-pole", "CartPole", 4000, 5, 48, "repeated-fits weight-transfer"),
    )
} | {
    "swapped-actions": Experiment(
        jc.LeastSquaresQ(units=16, waves=16, megabytes=1),
        make_swapped_steering,
        {"episodes": 2000},
        make_training_score(500),
        15,
        "dynamics-detector leverage-filter segment-error-test time-limit-bootstrap discount-limit "
        "weight-transfer reliable-error*4 failure-error/4 failure-count*4 error-average/4 "
        "refits/4 max-leverage/10 recompute-interval/2",
    ),
    "changing-grid": Experiment(
        TABULAR_AGENT,
        jc.GridWorld,
        {"episodes": 1100, "record": {"excess": jc.ExcessSteps()}},
        lambda run: -run.records["excess"].sum(),
        8,
        f"planner cusum-detector cusum-threshold*2 changed-likelihood/4 {PLANNER_KEYS}",
    ),
    "t-maze": Experiment(
        TABULAR_AGENT,
        lambda: jc.TMaze(10),
        {"steps": 25_000},
        make_greedy_score(40),
        10,
        PLANNER_KEYS,
    ),
    "frozen-lake": Experiment(
        TABULAR_AGENT,
        STANDARD_BENCHMARKS["FrozenLake"].make_env,
        {"steps": 30_000},
        make_greedy_score(300),
        12,
        PLANNER_KEYS,
    ),
    "logistic": Experiment(
        TABULAR_AGENT,
        jc.LogisticControl,
        {"steps": 30_000},
        lambda run: run.episode_return[-20:].mean() / run.env.max_steps,
        7,
        PLANNER_KEYS,
    ),
    "long-t-maze": Experiment(
        TABULAR_AGENT,
        lambda: jc.TMaze(30),
        {"steps": 100_000},
        make_greedy_score(40),
        9,
        "cusum-start-test",
        first_seed=2000,
    ),
    "changing-bandit": Experiment(
        BANDIT_AGENT,
        lambda: jc.Changing.of(Bandit(), "best_action", [0.0, 2.0], after=[300]),
        {"episodes": 600},
        make_training_score(300),
        12,
        "reward-likelihood",
    ),
    "noisy-bandit": Experiment(
        BANDIT_AGENT,
        lambda: Bandit(best_action=2, noise_std=2),
        {"episodes": 600},
        make_training_score(300),
        24,
        "reward-error-bonus",
    ),
    "lorenz": Experiment(
        make_actor_critic(8),
        jc.LorenzControl,
        {"steps": 40_000},
        measure_fraction_on_target,
        7,
        f"{ACTOR_CRITIC_KEYS} penalty-growth",
    ),
    "rossler": Experiment(
        make_actor_critic(4),
        make_rossler_task,
        {"steps": 20_000},
        measure_fraction_on_target,
        9,
        f"{ACTOR_CRITIC_KEYS} regret-correction",
    ),
    "pendulum": Experiment(
        make_actor_critic(2),
        lambda: jc.GymnaxTask.make("Pendulum-v1"),
        {"steps": 9000},
        make_greedy_score(20),
        8,
        f"{ACTOR_CRITIC_KEYS} regret-correction",
    ),
    "full-rossler": Experiment(
        jc.ChaoticActorCritic(),
        make_rossler_task,
        {"steps": 50_000},
        measure_fraction_on_target,
        12,
        ACTOR_CRITIC_GROUPS,
    ),
    "full-lorenz": Experiment(
        jc.ChaoticActorCritic(),
        jc.LorenzControl,
        {"steps": 100_000},
        measure_fraction_on_target,
        8,
        ACTOR_CRITIC_GROUPS,
    ),
    "full-ks": Experiment(
        jc.ChaoticActorCritic(),
        jc.KuramotoSivashinsky,
        {"steps": 100_000},
        make_greedy_score(5),
        5,
        ACTOR_CRITIC_GROUPS,
    ),
}


def make_score_fn(experiment):
    """Return a function from an agent and a seed to the score, which is NaN after divergence."""
    env = experiment.make_env()

    @jax.jit
    def compute_score(agent, seed):
        run = jc.train(agent, env, jax.random.key(seed), **experiment.budget)
        return jnp.where(run.diverged, jnp.nan, experiment.score_fn(run))

    return compute_score


def print_heuristic_ablations(name, is_quick):
    """Print the mean change in score, paired by seed, and its standard error."""
    experiment = EXPERIMENTS[name]
    seeds = experiment.first_seed + np.arange(2 if is_quick else experiment.seed_count)
    keys = experiment.heuristics.split()
    switched_keys = [key for key in keys if key != "planner"]
    compute_score = make_score_fn(experiment)

    def compute_scores(key):
        index = switched_keys.index(key) if key in switched_keys else -1
        agent = SwitchableAgent(experiment.agent, " ".join(switched_keys), index)
        if key == "planner":  # This changes the layout of the state, so it compiles separately.
            agent = NoPlannerQ(**vars(experiment.agent))
        return np.array([compute_score(agent, seed) for seed in seeds])

    baseline = compute_scores(None)
    print_row(
        f"{name}, {len(seeds)} seeds", f"{baseline.mean():.4g}", "Changed runs", is_header=True
    )
    for key in keys:
        differences = compute_scores(key) - baseline
        standard_error = differences.std(ddof=1) / len(seeds) ** 0.5
        print_row(
            key, f"{differences.mean():+.3g} ± {standard_error:.2g}", np.count_nonzero(differences)
        )


def print_field_ablations(name, is_quick):
    agents, seed_count, benchmarks = FIELD_ABLATIONS[name]
    seed_count = 2 if is_quick else seed_count
    print_row("Agent", *benchmarks, is_header=True)
    for label, agent in agents.items():
        print_row(
            label, *(format_score(run_benchmark(agent, x, seed_count)) for x in benchmarks.values())
        )


def main():
    arguments = parse_options(__doc__, parts=FIELD_ABLATIONS | EXPERIMENTS)
    for name in arguments.parts:
        print_fn = print_heuristic_ablations if name in EXPERIMENTS else print_field_ablations
        print_fn(name, arguments.quick)


if __name__ == "__main__":
    main()
