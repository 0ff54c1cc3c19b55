"""Standard benchmark tasks: eleven that `LeastSquaresQ` was tuned on, and ten held out."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.special import ndtri

import jaxchaos as jc
from jaxchaos.envs.wrappers.base import Wrapper


@jc.component
class ModifiedTask(Wrapper):
    """A task with a partial and rescaled observation, and with noisy and rescaled rewards.

    The noise is Gaussian, with standard deviation `reward_noise`, and is added before scaling.
    """

    env: jc.Task
    observed_indices: tuple[int, ...] | None = None
    observation_scale: float = 1.0
    reward_scale: float = 1.0
    reward_noise: float = 0.0

    @property
    def spec(self):
        spec = self.inner.spec
        features = len(self.observed_indices) if self.observed_indices else spec.features
        draws = spec.reset_draws, spec.step_draws + 1
        return jc.Spec(spec.actions, spec.states, features, spec.max_steps, *draws)

    def observe(self, state):
        observation = self.inner.observe(state)
        if self.spec.states:
            return observation
        return self.observation_scale * (
            observation[jnp.array(self.observed_indices)] if self.observed_indices else observation
        )

    def step(self, state, action, draws):
        state, reward, terminal = self.inner.step(state, action, draws[:-1])
        noise = self.reward_noise * ndtri(jnp.clip(draws[-1], 1e-6, 1 - 1e-6))
        return state, self.reward_scale * (reward + noise), terminal


def measure_greedy_return(run, episodes=20):
    """Return the mean greedy return, without reward scaling or reward noise."""
    env = run.env
    if isinstance(env, ModifiedTask):
        env = ModifiedTask(env.env, env.observed_indices, env.observation_scale)
    return jc.evaluate(run, episodes=episodes, env=env).episode_return.mean()


def measure_greedy_return_precisely(run):
    return measure_greedy_return(run, episodes=1000)


def measure_final_fraction_on_target(run):
    return run.episode_return[-10:].mean() / run.env.max_steps


def measure_excess_steps(run):
    return run.records["excess"].sum()


class TaskConfig(NamedTuple):
    make_env: Callable[[], jc.Task]
    budget: dict
    target_score: float  # For a held-out task, the optimal or best known return.
    score_fn: Callable = measure_greedy_return
    minimize: bool = False


def make_gymnax_factory(name, options=None, **modifications):
    def make_env():
        env = jc.GymnaxTask.make(name, options)
        return ModifiedTask(env, **modifications) if modifications else env

    return make_env


def make_gymnasium_factory(name, options=None, **modifications):
    def make_env():
        env = jc.FiniteMDP.from_gymnasium(name, **(options or {}))
        return ModifiedTask(env, **modifications) if modifications else env

    return make_env


TUNING_TASKS = {
    "CartPole": TaskConfig(make_gymnax_factory("CartPole-v1"), {"steps": 25_000}, 495),
    "Acrobot": TaskConfig(make_gymnax_factory("Acrobot-v1"), {"steps": 50_000}, -85),
    "MountainCar": TaskConfig(make_gymnax_factory("MountainCar-v0"), {"steps": 60_000}, -105),
    "CartPole-no-velocities": TaskConfig(
        make_gymnax_factory("CartPole-v1", observed_indices=(0, 2)), {"steps": 100_000}, 475
    ),
    "CliffWalking": TaskConfig(make_gymnasium_factory("CliffWalking-v1"), {"steps": 20_000}, -13),
    "Taxi": TaskConfig(
        make_gymnasium_factory("Taxi-v4"), {"steps": 100_000}, 7, measure_greedy_return_precisely
    ),
    "FrozenLake": TaskConfig(
        make_gymnasium_factory("FrozenLake-v1"),
        {"steps": 100_000},
        0.7,
        measure_greedy_return_precisely,
    ),
    "DeepSea-14": TaskConfig(
        make_gymnax_factory("DeepSea-bsuite", {"size": 14}), {"episodes": 2000}, 0.98
    ),
    "TMaze-50": TaskConfig(lambda: jc.TMaze(50), {"steps": 400_000}, 0.9),
    "LogisticControl": TaskConfig(
        jc.LogisticControl, {"steps": 100_000}, 0.8, measure_final_fraction_on_target
    ),
    "changing-grid": TaskConfig(
        jc.GridWorld,
        {"episodes": 2000, "record": {"excess": jc.ExcessSteps()}},
        5000,
        measure_excess_steps,
        minimize=True,
    ),
}

HELD_OUT_TASKS = {
    "Catch-rewards-x1000": TaskConfig(
        make_gymnax_factory("Catch-bsuite", reward_scale=1000), {"steps": 20_000}, 1
    ),
    "MemoryChain": TaskConfig(make_gymnax_factory("MemoryChain-bsuite"), {"steps": 20_000}, 1),
    "UmbrellaChain": TaskConfig(
        make_gymnax_factory("UmbrellaChain-bsuite"),
        {"steps": 20_000},
        1,
        measure_greedy_return_precisely,
    ),
    "DiscountingChain": TaskConfig(
        make_gymnax_factory("DiscountingChain-bsuite"), {"steps": 20_000}, 1.1
    ),
    "FourRooms": TaskConfig(make_gymnax_factory("FourRooms-misc"), {"steps": 30_000}, 1),
    "Breakout-MinAtar": TaskConfig(
        make_gymnax_factory("Breakout-MinAtar"), {"steps": 30_000}, float("nan")
    ),
    "CartPole-noisy-rescaled": TaskConfig(
        make_gymnax_factory(
            "CartPole-v1", observation_scale=1000, reward_scale=0.001, reward_noise=1
        ),
        {"steps": 25_000},
        500,
    ),
    "FrozenLake-8x8": TaskConfig(
        make_gymnasium_factory("FrozenLake8x8-v1"),
        {"steps": 100_000},
        float("nan"),
        measure_greedy_return_precisely,
    ),
    "CliffWalking-slippery": TaskConfig(
        make_gymnasium_factory("CliffWalking-v1", {"is_slippery": True}),
        {"steps": 50_000},
        float("nan"),
        measure_greedy_return_precisely,
    ),
    "Taxi-rainy-noisy": TaskConfig(
        make_gymnasium_factory("Taxi-v4", {"is_rainy": True}, reward_scale=0.001, reward_noise=1),
        {"steps": 100_000},
        float("nan"),
        measure_greedy_return_precisely,
    ),
}
