"""Reading a Gymnasium environment's transition table."""

from typing import Any

import numpy as np

from jaxchaos.core.optional_imports import import_optional
from jaxchaos.envs.adapters.construction import translate_constructor_errors


def has_transition_table(env: Any) -> bool:
    """Return whether `env` has a table in the format of Gymnasium's toy-text environments.

    That needs discrete spaces, `initial_state_distrib`, and in `P[state][action]` a list of
    (probability, next state, reward, terminated). An attribute `P` alone may be anything, such as
    a pressure or a covariance matrix.
    """
    base_env = getattr(env, "unwrapped", env)
    try:
        states, actions = (
            range(space.start, space.start + space.n)
            for space in (base_env.observation_space, base_env.action_space)
        )
        rows = (base_env.P[state][action] for state in states for action in actions)
        is_table = all(len(outcome) == 4 for row in rows for outcome in row)
    except (AttributeError, LookupError, TypeError):
        return False
    return is_table and hasattr(base_env, "initial_state_distrib")


def read_transition_table(
    env: Any, options: dict[str, Any]
) -> tuple[np.ndarray, np.ndarray, int | None]:
    """Return the outcomes, the start distribution and the time limit of an environment or an id.

    The outcomes have shape (4, states, actions, outcomes): the first four arguments of
    `FiniteMDP.from_outcomes`.
    """
    gymnasium = import_optional("gymnasium", extra="gymnasium")
    if isinstance(env, str):
        with translate_constructor_errors("Gymnasium", env, options):
            env = gymnasium.make(env, **options)
    elif options:
        raise TypeError(f"the option {min(options)} needs env to be an id, not an environment")
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"env must be a Gymnasium environment or its id, not {env!r}")
    time_limit = _find_time_limit(env, gymnasium.wrappers)
    env = env.unwrapped
    if not has_transition_table(env):
        raise ValueError(
            f"{env} has no transition table: that needs initial_state_distrib, and in every "
            "P[state][action] a list of (probability, next state, reward, terminated)"
        )
    for method, attribute in (("step", "P"), ("reset", "initial_state_distrib")):
        owners = [owner for owner in (env, *type(env).__mro__) if method in vars(owner)]
        if any(owner.__module__.startswith("gymnasium.envs.") for owner in owners[1:]):
            raise ValueError(
                f"{type(env).__name__}.{method} is overridden, which the transition table cannot "
                f"represent: change the attribute {attribute} instead"
            )
    if getattr(env, "fickle_passenger", False):
        raise ValueError(
            "Taxi's transition table omits the fickle passenger's change of destination: "
            "create the environment with fickle_passenger=False"
        )
    if env.observation_space.start or env.action_space.start:
        raise ValueError(f"{env} must number its states and actions from 0")
    state_count, action_count = env.observation_space.n, env.action_space.n
    rows = [env.P[state][action] for state in range(state_count) for action in range(action_count)]
    outcome_count = max(map(len, rows))
    padded = np.array([[*row, *[(0, 0, 0, 0)] * (outcome_count - len(row))] for row in rows], float)
    outcomes = np.moveaxis(padded.reshape(state_count, action_count, outcome_count, 4), -1, 0)
    return outcomes, env.initial_state_distrib, time_limit


def _find_time_limit(env: Any, wrappers: Any) -> int | None:
    """Return the smallest time limit of `env`'s wrappers. Reject any that can alter transitions."""
    allowed_wrappers = (
        wrappers.TimeLimit,
        wrappers.OrderEnforcing,
        wrappers.PassiveEnvChecker,
        wrappers.RecordEpisodeStatistics,
        wrappers.RenderCollection,
        wrappers.HumanRendering,
    )
    time_limits = []
    while env is not env.unwrapped:
        if not isinstance(env, allowed_wrappers):
            raise ValueError(
                f"the transition table cannot represent the wrapper {type(env).__name__}: "
                "pass the environment without it"
            )
        if isinstance(env, wrappers.TimeLimit):
            time_limits.append(env._max_episode_steps)
        env = env.env
    return min(time_limits, default=None)
