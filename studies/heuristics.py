"""Switches that disable the internal heuristics of the least-squares learners, for the ablations.

A switch patches a constant or a function of the package while an agent's method is traced. The
switches are traced fields, so one compiled program serves every variant.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxchaos as jc
from jaxchaos.agents import chaotic_actor_critic, least_squares_q
from jaxchaos.agents.actor_critic.critic import Critic, get_outgoing_actions
from jaxchaos.agents.actor_critic.policy_iteration import FittedPolicyIteration
from jaxchaos.agents.least_squares import change_detection, features, fitted_q, planner
from jaxchaos.agents.least_squares.planner import Planner
from jaxchaos.agents.least_squares.tabular_model import TabularModel
from jaxchaos.core.components.decorator import replace_unchecked
from jaxchaos.learning import normalization, replay_buffer


def select_leaves(is_disabled, replacement, original):
    return jax.tree.map(
        lambda new, old: old if new is old else jnp.where(is_disabled, new, old),
        replacement,
        original,
    )


def replace_constant(module, name, value):
    return lambda is_disabled: mock.patch.object(
        module, name, jnp.where(is_disabled, value, getattr(module, name))
    )


def wrap_function(owner, name, argument_fn=None, result_fn=None):
    """Replace arguments by `argument_fn(*arguments)`, a dict by position, or the result by
    `result_fn(result, *arguments)`."""

    def make_patch(is_disabled):
        function = getattr(owner, name)

        def wrapper(*arguments):
            arguments = list(arguments)
            for index, value in (argument_fn(*arguments) if argument_fn else {}).items():
                arguments[index] = select_leaves(is_disabled, value, arguments[index])
            result = function(*arguments)
            if result_fn:
                return select_leaves(is_disabled, result_fn(result, *arguments), result)
            return result

        return mock.patch.object(owner, name, wrapper)

    return make_patch


def reset_noise_ratio(readout):
    return readout._replace(noise_to_signal=1.0)


def step_initial_state(segment, state, step_fn, output_fn):
    return {1: step_fn(state, jax.tree.map(lambda x: x[0], segment))}


def remove_constant_cost(rule, agent, weights, state):
    rewards = state.buffer.reward_statistics
    offset = rewards.get_offset()
    bounds = rewards.get_centered_bounds(offset)
    return replace_unchecked(rule, reward_offset=offset, reward_bounds=bounds)


def restore_step_size(rule, readout, *_):
    return {0: replace_unchecked(rule, step_size=rule.step_size * readout.noise_to_signal**0.5)}


def restore_multistep_weight(rule, readout, *_):
    ratio = jnp.maximum(readout.noise_to_signal, 1.001)  # The factor to cancel is 0 at 1.
    rule = replace_unchecked(rule, multistep_scale=rule.multistep_scale / (1 - 1 / ratio))
    return {0: rule, 1: readout._replace(noise_to_signal=ratio)}


def set_linear_slope_penalty(penalties, agent, state):
    start, action_size = len(state.features), len(state.action)
    end = start + (start - agent.units - agent.landmarks) * action_size
    growth = jnp.maximum(state.buffer.size / chaotic_actor_critic.PENALTY_GROWTH_SIZE, 1)
    return penalties.at[start:end].set(agent.slope_penalty * growth)


HEURISTICS = {
    # Shared by both learners.
    "repeated-fits": replace_constant(replay_buffer, "MAX_ITERATIONS", 1),
    "biased-eviction": wrap_function(
        replay_buffer, "get_write_index", result_fn=lambda _, count, capacity: count % capacity
    ),
    "scale-covers-inliers": replace_constant(normalization, "MAX_Z_SCORE", 1e9),
    "refits/4": replace_constant(replay_buffer, "REFITS_PER_BUFFER", 8),
    # `LeastSquaresQ`.
    "weight-averaging": replace_constant(fitted_q, "EMA_TIME_SCALE", 1),
    "time-limit-bootstrap": wrap_function(
        fitted_q.FittedQIteration,
        "compute_residuals",
        lambda *x: {3: x[3]._replace(is_first=jnp.zeros_like(x[3].is_first))},
    ),
    "value-clipping": wrap_function(
        fitted_q, "compute_constant_return", result_fn=lambda *_: jnp.array([-1e30, 1e30])
    ),
    "discount-limit": wrap_function(
        jc.LeastSquaresQ, "_make_rule", lambda *x: {1: x[1]._replace(max_steps=jnp.inf)}
    ),
    "constant-cost": wrap_function(jc.LeastSquaresQ, "_make_rule", result_fn=remove_constant_cost),
    "weight-transfer": wrap_function(
        jc.LeastSquaresQ,
        "_refit_readout",
        lambda *x: {2: x[2]._replace(schedule=replay_buffer.RefitSchedule(-1))},
    ),
    "stored-reservoir-state": wrap_function(features, "recompute_features", step_initial_state),
    "max-leverage/10": replace_constant(fitted_q, "MAX_LEVERAGE", 10),
    "recompute-interval/2": replace_constant(least_squares_q, "RECOMPUTE_GROWTH_RATE", 0.5),
    # Its dynamics change detector.
    "dynamics-detector": replace_constant(change_detection, "MIN_FAILURE_COUNT", jnp.inf),
    "leverage-filter": replace_constant(change_detection, "MAX_TESTED_LEVERAGE", jnp.inf),
    "segment-error-test": replace_constant(change_detection, "MIN_SEGMENT_ERROR", 0),
    "reliable-error*4": replace_constant(change_detection, "MAX_RELIABLE_ERROR", 0.08),
    "failure-error/4": replace_constant(change_detection, "MIN_FAILURE_ERROR", 0.125),
    "failure-count*4": replace_constant(change_detection, "MIN_FAILURE_COUNT", 32),
    "error-average/4": replace_constant(change_detection, "EMA_TIME_SCALE", 4),
    # Its planner.
    "cusum-detector": replace_constant(planner, "CUSUM_THRESHOLD", jnp.inf),
    "cusum-start-test": replace_constant(planner, "CUSUM_START_COUNT", jnp.inf),
    "cusum-increment-limit": replace_constant(planner, "MAX_CUSUM_INCREMENT", 1000),
    "cusum-threshold*2": replace_constant(planner, "CUSUM_THRESHOLD", 40),
    "changed-likelihood/4": replace_constant(planner, "CHANGED_LIKELIHOOD", 0.0625),
    "reward-likelihood": wrap_function(
        TabularModel, "compute_likelihood", lambda model, *_: {2: model.reward_mean}
    ),
    "reward-error-bonus": wrap_function(
        TabularModel, "estimate_reward_error", result_fn=lambda *_: 0.0
    ),
    "sampled-concentration": wrap_function(Planner, "plan", lambda *_: {2: 1 - np.exp(-1)}),
    "unvisited-bound": wrap_function(
        Planner, "compute_action_values", lambda *x: {1: x[1]._replace(concentration=1e9)}
    ),
    "online-backup": wrap_function(
        Planner, "step", result_fn=lambda y, *x: (y[0]._replace(values=x[1].values), y[1])
    ),
    # `ChaoticActorCritic`.
    "noise-ratio-slow-noise": replace_constant(chaotic_actor_critic, "SLOW_NOISE_THRESHOLD", 1e9),
    "noise-ratio-penalty": wrap_function(
        jc.ChaoticActorCritic,
        "_compute_penalties",
        lambda _, state: {1: state._replace(readout=reset_noise_ratio(state.readout))},
    ),
    "noise-ratio-step-size": wrap_function(FittedPolicyIteration, "fit_critic", restore_step_size),
    "noise-ratio-uncertainty": wrap_function(
        chaotic_actor_critic, "sample_slope_errors", lambda *x: {0: reset_noise_ratio(x[0])}
    ),
    "noise-ratio-multistep": wrap_function(
        FittedPolicyIteration, "fit_critic", restore_multistep_weight
    ),
    "reward-curvature": wrap_function(
        FittedPolicyIteration,
        "update_actor",
        lambda rule, _: {0: replace_unchecked(rule, reward_curvature=0.0)},
    ),
    "linear-slope-penalty": wrap_function(
        jc.ChaoticActorCritic, "_compute_penalties", result_fn=set_linear_slope_penalty
    ),
    "penalty-growth": replace_constant(chaotic_actor_critic, "PENALTY_GROWTH_SIZE", 1e9),
    "regret-correction": wrap_function(
        Critic, "predict", result_fn=lambda y, *x: (*y[:3], get_outgoing_actions(x[1])[1])
    ),
}


@jc.component
class SwitchableAgent(jc.Agent):
    """Runs `agent` without the heuristic `keys[disabled_index]`, or with all if the index is -1."""

    agent: jc.Agent
    keys: str  # Separated by spaces. Keys that are joined by + are disabled together.
    disabled_index: float

    def build(self, key, spec):
        return self.agent.build(key, spec)

    def init(self, weights, spec):
        return self.agent.init(weights, spec)

    def step(self, weights, state, now, draws):
        with self.apply_patches():
            return self.agent.step(weights, state, now, draws)

    def update(self, weights, state, turn):
        with self.apply_patches():
            return self.agent.update(weights, state, turn)

    @contextlib.contextmanager
    def apply_patches(self):
        with contextlib.ExitStack() as stack:
            for index, group in enumerate(self.keys.split()):
                for key in group.split("+"):
                    stack.enter_context(HEURISTICS[key](self.disabled_index == index))
            yield
