"""Train one of rejax's algorithms on every core, and print each seed's greedy returns as JSON.

rejax needs gymnax < 1, so this runs in an environment of its own, without jaxchaos:

    python -m venv peer && peer/bin/pip install rejax 'gymnax<1'
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

# Based on the settings that rejax's authors tuned for Acrobot and, for SAC, Pendulum.
_SHARED_SETTINGS = {
    "gamma": 0.99,
    "num_epochs": 5,
    "max_grad_norm": 10,
    "normalize_observations": True,
}
SETTINGS = {
    "ppo": _SHARED_SETTINGS
    | {"num_envs": 5, "num_steps": 100, "num_minibatches": 5, "max_grad_norm": 0.5}
    | {"learning_rate": 0.00075, "agent_kwargs": {"activation": "tanh"}},
    "dqn": _SHARED_SETTINGS
    | {"num_envs": 10, "buffer_size": 10_000, "fill_buffer": 1000, "batch_size": 100}
    | {"learning_rate": 0.001, "target_update_freq": 200, "polyak": 0, "exploration_fraction": 0.5}
    | {"agent": "DuelingQNetwork", "normalize_observations": False},
    "sac": {"num_envs": 1, "buffer_size": 10_000, "fill_buffer": 256, "batch_size": 256}
    | {"learning_rate": 0.01, "polyak": 0.98, "gamma": 0.99, "normalize_observations": True}
    | {"agent_kwargs": {"activation": "swish"}},
}


def run_in_interpreter(python, **job):
    """Run `train_and_evaluate(**job)` in the interpreter `python`, and return its result."""
    process = subprocess.run(
        [python, __file__, json.dumps(job)], stdout=subprocess.PIPE, check=True
    )
    return json.loads(process.stdout.splitlines()[-1])


def train_and_evaluate(
    algorithm,
    task,
    steps,
    seeds,
    rate_multipliers=(1,),
    evaluation_count=1,
    observed_indices=None,
    episodes=20,
):
    """Return the greedy returns, of shape (rate_multipliers, seeds, evaluation_count).

    `rate_multipliers` scale the learning rate. The evaluations are evenly spaced. The agent
    observes only the components `observed_indices`, or all if that is None.
    """
    import gymnax
    import jax
    import rejax
    from gymnax.environments.spaces import Box
    from rejax.evaluate import evaluate

    env, params = gymnax.make(task)

    class PartiallyObservedEnv(type(env)):
        def observation_space(self, params):
            return Box(-float("inf"), float("inf"), (len(observed_indices),))

        def get_obs(self, *args, **kwargs):
            return super().get_obs(*args, **kwargs)[jax.numpy.array(observed_indices)]

    def measure_greedy_return(agent, state, key):
        select_action = agent.make_act(state)
        if algorithm == "ppo":

            def select_action(observation, _):
                def get_mode(actor, observation):
                    return actor._action_dist(observation).mode()[0]

                observation = agent.normalize_obs(state.obs_rms_state, observation)[None]
                return agent.actor.apply(state.actor_ts.params, observation, method=get_mode)

        max_steps = agent.env_params.max_steps_in_episode
        _, returns = evaluate(select_action, key, agent.env, agent.env_params, episodes, max_steps)
        return returns.mean()

    agent = rejax.get_algo(algorithm).create(
        env=PartiallyObservedEnv() if observed_indices else env,
        env_params=params,
        total_timesteps=steps,
        eval_freq=steps // evaluation_count,
        skip_initial_evaluation=True,
        **SETTINGS[algorithm],
    )

    def train(rate_multiplier, seed):
        overrides = {
            "learning_rate": rate_multiplier * agent.learning_rate,
            "eval_callback": measure_greedy_return,
        }
        return agent.replace(**overrides).train(jax.random.PRNGKey(seed))[1]

    compiled = jax.jit(train).lower(1.0, 0).compile()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return [
            list(threads.map(lambda seed, x=float(x): compiled(x, seed).tolist(), seeds))
            for x in rate_multipliers
        ]


if __name__ == "__main__":
    sys.path.pop(0)  # The modules beside this one must not shadow rejax's dependencies.
    print(json.dumps(train_and_evaluate(**json.loads(sys.argv[1]))))
