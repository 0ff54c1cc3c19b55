"""Fitted Q iteration by ridge regression, with no learning rate and no schedule."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.agents.common.td_learning import require_discrete_actions
from jaxchaos.agents.least_squares.action_ridge import (
    ActionRidge,
    accumulate_grams,
    compute_xty,
    predict_outputs,
)
from jaxchaos.agents.least_squares.change_detection import DynamicsChangeDetector
from jaxchaos.agents.least_squares.chaotic_generator import generate_uniforms
from jaxchaos.agents.least_squares.features import (
    FeatureStatistics,
    FeatureWeights,
    FourierFeatureMap,
)
from jaxchaos.agents.least_squares.fitted_q import (
    ERROR_SAMPLE_COUNT,
    EXPLORATORY,
    GREEDY,
    FittedQIteration,
    Readout,
)
from jaxchaos.agents.least_squares.planner import Planner, PlannerState
from jaxchaos.backend.batching import tree_where, update_where
from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Agent, Spec, TimeStep
from jaxchaos.learning.normalization import Standardizer
from jaxchaos.learning.replay_buffer import SEGMENT_LENGTH, RefitSchedule, ReplayBuffer, Transition
from jaxchaos.learning.returns import compute_constant_return
from jaxchaos.reservoirs.reservoir import MixedTimeScales, Reservoir
from jaxchaos.reservoirs.wirings import Orthogonal, Wiring

RECOMPUTE_GROWTH_RATE = 1  # Features are recomputed whenever the amount of data has doubled.


class LeastSquaresWeights(NamedTuple):
    features: FeatureWeights
    max_steps: Array


class LeastSquaresState(NamedTuple):
    readout: Readout
    planner: PlannerState | None  # For an integer observation.
    feature_statistics: FeatureStatistics | None  # For a vector observation.
    buffer: ReplayBuffer
    schedule: RefitSchedule
    grams: Array  # (actions, features, features)
    change_detector: DynamicsChangeDetector | None  # For a vector observation.
    generator_state: Array
    uniform_samples: Array  # (states, actions) for the planner, or else (SEGMENT_LENGTH,).
    sample_index: Array
    features: Array
    outputs: Array  # The action values, in the units of the reward.
    action: Array


@component
class LeastSquaresQ(Agent):
    """Fitted Q iteration on reservoir and random Fourier features, for discrete actions.

    A linear readout is refitted by ridge regression to Peng's λ-returns over a replay buffer. There
    is no learning rate, and the units of the reward and of the observation do not matter.

        x           = (z-scores, random Fourier features, 1, reservoir state)
        G[t]        = reward + discount * (V + decay * exp(-cut * regret / rms) * (G[t + 1] - V))
        w[a]        = ridge regression of G on x, over the transitions with action a
        h[a]        = x^T (Gram[a] + own_penalty)^-1 x, the leverage
        greedy      = w[a] x - caution * rms * sqrt(h[a])
        exploratory = w'[a] x + bonus * h[a]

    `V` is the best value after the transition, `regret` the best value minus that of the next
    action, and `rms` the root mean square residual. The greedy and the exploratory head each have
    their own weights and returns. Training follows the exploratory head, and evaluation the greedy
    one. Rewards are centred and divided by their largest magnitude, and outliers are rejected.

    An integer observation also gets a count-based model, on which value iteration computes both
    heads. The readout then fits its residuals, such as those that need memory. When a change
    detector finds that the dynamics or the rewards have changed, the agent discards all its data.

    Args:
        units: The number of reservoir units. Default: 192.
        waves: The number of features before the reservoir state, for a vector observation: its
            z-scores, a constant, and random Fourier features for the rest. Default: 64.
        frequency: The scale of the frequencies of the Fourier features. Default: 1.0.
        change_scale: The input gain of the observation's first difference. Default: 0.6.
        megabytes: The capacity of the replay buffer. Default: 16.
        discount: The discount factor. For a vector observation it is at most
            `1 - 1 / max_steps`. Default: 0.99.
        decay: The trace decay λ. Default: 0.96.
        cut: The coefficient that cuts the trace after a non-greedy action. Default: 0.6.
        shared_penalty: The ridge penalty of the fit that all actions share. Default: 0.6.
        own_penalty: The ridge penalty of each action's difference from that fit. Default: 0.4.
        bonus: The upper confidence bound (UCB) coefficient, for a vector observation. Default: 1.5.
        dither: The largest ε of ε-greedy exploration, for a vector observation. A random action
            `a` is taken with probability `min(h[a], dither)`. Default: 0.15.
        caution: The lower confidence bound coefficient, for a vector observation. Default: 1.0.
        optimism: The planner's bonus for an unseen successor, in units of the largest reward, for
            an integer observation. Default: 17.0.
        gain: The spectral radius of the recurrent matrix. Default: 0.9.
        wiring: The topology of the recurrent matrix, by default `Orthogonal()`.
        density: The fraction of non-zero recurrent weights, if `wiring` is sparse. Default: 0.1.
        input_scale: The scale of the reservoir's input weights. Default: 1.5.
        feedback_scale: The scale of the weights from the previous action. Default: 0.05.
        leak: The time scales of the units, by default up to 50 steps. With None, no unit is slow.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.LeastSquaresQ(units=64, discount=0.999)
        LeastSquaresQ(units=64, discount=0.999)
    """

    units: int = field(192, at_least=1, at_most=2000)
    waves: int = field(64, at_least=0, at_most=2000)
    frequency: float = field(1.0, at_least=0)
    change_scale: float = field(0.6, at_least=0)
    megabytes: int = field(16, at_least=1, at_most=2000)
    discount: float = field(0.99, at_least=0, at_most=1)
    decay: float = field(0.96, at_least=0, at_most=1)
    cut: float = field(0.6, at_least=0)
    shared_penalty: float = field(0.6, above=0)
    own_penalty: float = field(0.4, above=0)
    bonus: float = field(1.5, at_least=0)
    dither: float = field(0.15, at_least=0, at_most=1)
    caution: float = field(1.0, at_least=0)
    optimism: float = field(17.0, at_least=0)
    gain: float = field(0.9, at_least=0)
    wiring: Wiring = Orthogonal()
    density: float = field(0.1, above=0, at_most=1)
    input_scale: float = field(1.5, at_least=0)
    feedback_scale: float = field(0.05, at_least=0)
    leak: MixedTimeScales | None = MixedTimeScales(slowest=50.0)

    def build(self, key: Array, spec: Spec) -> LeastSquaresWeights:
        return LeastSquaresWeights(self._feature_map.build(key, spec), jnp.float32(spec.max_steps))

    def init(self, weights: LeastSquaresWeights, spec: Spec) -> LeastSquaresState:
        action_count, observation = spec.choices, spec.make_zero_observation()
        reservoir, frequencies = weights.features.reservoir, weights.features.frequencies
        size = sum(frequencies.shape) + 1 + self.units
        generator_state, samples = generate_uniforms(
            reservoir, reservoir.input[0] % 1, action_count, ERROR_SAMPLE_COUNT, size
        )
        zeros = jnp.zeros((action_count, 2, size))
        weight_errors = _standardize_uniforms(samples) / self.own_penalty**0.5
        state = LeastSquaresState(
            readout=Readout(zeros, zeros, weight_errors, jnp.ones(2)),
            planner=None,
            feature_statistics=None,
            buffer=ReplayBuffer.create_empty(observation, jnp.int32(0), size, self.megabytes),
            schedule=RefitSchedule(jnp.int32(0)),
            grams=jnp.zeros((action_count, size, size)),
            change_detector=None,
            generator_state=generator_state,
            uniform_samples=jnp.resize(samples, (SEGMENT_LENGTH,)),
            sample_index=jnp.int32(0),
            features=jnp.zeros(size),
            outputs=jnp.zeros(action_count),
            action=jnp.int32(0),
        )
        if spec.states:
            return state._replace(
                planner=PlannerState.create_empty(spec.states, action_count),
                uniform_samples=jnp.zeros((spec.states, action_count)),
            )
        return state._replace(
            feature_statistics=FeatureStatistics(
                Standardizer(observation, observation), jnp.zeros(len(frequencies))
            ),
            change_detector=DynamicsChangeDetector.create_empty(action_count, size, spec.inputs),
        )

    def step(
        self, weights: LeastSquaresWeights, state: LeastSquaresState, now: TimeStep, draws: Array
    ) -> tuple[LeastSquaresState, Array, Array]:
        transition = Transition.from_timestep(now, state.features, state.action)
        features = self._feature_map.step(
            weights.features, state.feature_statistics, state.features, transition
        )
        open_segment, last_index = state.buffer.open_segment, state.buffer.last_index
        state = state._replace(
            buffer=state.buffer.add_transition(transition._replace(features=features)),
            features=features,
            sample_index=jnp.where(now.first, last_index, state.sample_index + 1) % SEGMENT_LENGTH,
        )
        rule, planner_values = self._make_rule(weights, state), None
        if state.planner is not None:
            is_outlier = state.buffer.reward_statistics.is_outlier(transition.reward)
            planner, planner_values = self._make_planner(rule).step(
                state.planner,
                open_segment.observation[last_index],
                transition._replace(is_valid=transition.is_valid & ~is_outlier),
            )
            state, planner_values = state._replace(planner=planner), planner_values.T
        state = self._select_action(rule, state, planner_values, now.greedy)
        return state, state.action, jnp.isfinite(state.outputs.sum() + transition.reward)

    def _select_action(
        self,
        rule: FittedQIteration,
        state: LeastSquaresState,
        planner_values: Array | None,
        is_greedy: bool,
    ) -> LeastSquaresState:
        readout = state.readout
        if is_greedy:
            readout = readout._replace(weights=readout.ema_weights)
        outputs, leverage = readout.predict(state.features)
        values = rule.compute_action_values(readout, outputs, leverage, planner_values)
        values = values[:, GREEDY if is_greedy else EXPLORATORY]
        action = jnp.argmax(values)
        if planner_values is None and not is_greedy:
            # One sample gives both a random action and the test of whether to take it.
            index, sample = jnp.divmod(len(values) * state.uniform_samples[state.sample_index], 1)
            random_action = jnp.minimum(index.astype(int), len(values) - 1)
            epsilon = jnp.minimum(leverage[random_action], self.dither)
            action = jnp.where(sample < epsilon, random_action, action)
        offset = compute_constant_return(rule.reward_offset, rule.discount)
        return state._replace(outputs=rule.reward_scale * values + offset, action=jnp.int32(action))

    def update(
        self, weights: LeastSquaresWeights, state: LeastSquaresState, turn: Array
    ) -> LeastSquaresState:
        state = _reset_if_changed(state)
        generator_state, uniform_samples = generate_uniforms(
            weights.features.reservoir, state.generator_state, *state.uniform_samples.shape
        )
        grams, detector = _add_segments(
            state.grams, state.change_detector, state.buffer.open_segment
        )
        state = state._replace(
            buffer=state.buffer.commit_segment(),
            schedule=state.schedule.advance(state.buffer, RECOMPUTE_GROWTH_RATE),
            grams=grams,
            change_detector=detector,
            generator_state=generator_state,
            uniform_samples=uniform_samples,
        )
        if state.planner is not None:
            model = state.planner.model.clear_outliers(*state.buffer.reward_statistics.get_bounds())
            planner = self._make_planner(self._make_rule(weights, state))
            state = state._replace(
                planner=planner.plan(state.planner._replace(model=model), uniform_samples)
            )
        state, transfer_xty = self._recompute_statistics(weights, state)
        readout, detector, generator_state = update_where(
            state.schedule.is_refit_due(state.buffer),
            partial(self._refit_readout, weights, state, transfer_xty),
            (state.readout, state.change_detector, state.generator_state),
        )
        return state._replace(
            readout=readout, change_detector=detector, generator_state=generator_state
        )

    def _recompute_statistics(
        self, weights: LeastSquaresWeights, state: LeastSquaresState
    ) -> tuple[LeastSquaresState, Array]:
        """Refit the normaliser, and recompute the features and sufficient statistics, if due.

        Also return X^T y for the new features X and the old predictions y. Solving for it transfers
        the readout to the new features.
        """
        is_due = state.schedule.is_recompute_due(state.buffer)
        statistics, feature_fn = state.feature_statistics, None
        if statistics is not None:
            fit_fn = partial(self._feature_map.fit_statistics, weights.features, statistics)
            statistics = update_where(is_due, partial(fit_fn, state.buffer.segments), statistics)
            feature_fn = partial(self._feature_map.recompute, weights.features, statistics)

        def add_block(sums: Any, old: Transition, new: Transition) -> Any:
            action_mask = new.get_action_mask(len(state.grams))
            outputs = predict_outputs(state.readout.weights, old.float_features)
            predictions = (action_mask[:, None] * outputs).sum(0)
            xty = compute_xty(new.float_features, action_mask, predictions)
            return *_add_segments(sums[0], sums[1], new), sums[2] + xty

        detector = state.change_detector
        initial = (
            state.grams * ~is_due,
            detector and detector._replace(xty=detector.xty * ~is_due),
            jnp.zeros_like(state.readout.weights),
        )
        buffer, (grams, detector, transfer_xty) = state.buffer.update_features(
            is_due, feature_fn, add_block, initial
        )
        return state._replace(
            feature_statistics=statistics, buffer=buffer, grams=grams, change_detector=detector
        ), transfer_xty

    def _refit_readout(
        self, weights: LeastSquaresWeights, state: LeastSquaresState, transfer_xty: Array
    ) -> tuple[Readout, DynamicsChangeDetector | None, Array]:
        """Return the refitted readout and change detector, and the next generator state."""
        buffer, detector = state.buffer, state.change_detector
        ridge = ActionRidge.from_grams(state.grams, self.shared_penalty, self.own_penalty)
        xty = jnp.concatenate([transfer_xty, detector.xty], 1) if detector else transfer_xty
        transferred_weights, detector_weights = jnp.split(ridge.solve(xty), [2], 1)
        readout = tree_where(
            state.schedule.is_recompute_due(buffer),
            state.readout._replace(weights=transferred_weights, ema_weights=transferred_weights),
            state.readout,
        )
        generator_state, samples = generate_uniforms(
            weights.features.reservoir, state.generator_state, *readout.weight_errors.shape
        )
        rule, q_table = self._make_rule(weights, state), None
        if state.planner is not None:
            q_table = self._make_planner(rule).compute_action_values(state.planner)[GREEDY]
        weight_errors = ridge.sample_weight_errors(_standardize_uniforms(samples))
        readout = lax.fori_loop(
            0,
            state.schedule.count_iterations(buffer),
            lambda _, readout: rule.fit_readout(readout, q_table, ridge, buffer),
            readout._replace(weight_errors=weight_errors),
        )
        return readout, detector and detector._replace(weights=detector_weights), generator_state

    @property
    def _feature_map(self) -> FourierFeatureMap:
        reservoir = Reservoir.from_agent(self, input_density=1.0, feedback_density=1.0)
        return FourierFeatureMap(reservoir, self.waves, self.frequency, self.change_scale)

    def _make_rule(
        self, weights: LeastSquaresWeights, state: LeastSquaresState
    ) -> FittedQIteration:
        # There are no data beyond the time limit, so a longer horizon would only extrapolate.
        max_discount = 1 - 1 / weights.max_steps if state.feature_statistics else 1
        rewards = state.buffer.reward_statistics
        low, high = rewards.get_bounds()
        # A constant cost is not subtracted, since it makes the initial values optimistic.
        offset = jnp.where((low == high) & (high < 0), 0, rewards.get_offset())
        return FittedQIteration(
            discount=jnp.minimum(self.discount, max_discount),
            trace_decay=self.decay,
            trace_cut=self.cut,
            ucb_coefficient=self.bonus,
            lcb_coefficient=self.caution,
            reward_bounds=rewards.get_centered_bounds(offset),
            reward_offset=offset,
        )

    def _make_planner(self, rule: FittedQIteration) -> Planner:
        return Planner(self.discount, self.optimism, rule.reward_scale, rule.reward_offset)

    def signals(self, state: LeastSquaresState) -> dict[str, Array]:
        activity = self._feature_map.get_activity(state.features)
        return {"outputs": state.outputs, "activity": activity}

    def validate(self) -> None:
        """Raise `ValueError` if the fields of the reservoir are inconsistent."""
        self._feature_map.reservoir.validate()

    def check(self, spec: Spec) -> None:
        require_discrete_actions(self, spec)


def _reset_if_changed(state: LeastSquaresState) -> LeastSquaresState:
    """Discard all that was learned if the dynamics model or the CUSUM statistic detects a change.

    The weight errors stay until the next refit.
    """
    readout, planner, detector = state.readout, state.planner, state.change_detector
    has_changed = jnp.bool(False)
    if detector is not None:
        _, leverage = readout.predict(state.buffer.open_segment.float_features)
        detector, has_changed = detector.detect_change(state.buffer.open_segment, leverage)
    if planner is not None:
        has_changed = planner.has_changed
        empty_planner = PlannerState.create_empty(*planner.unseen_probability.shape)
        planner = tree_where(has_changed, empty_planner, planner)
    zeros = jnp.zeros_like(readout.weights)
    empty_readout = Readout(zeros, zeros, readout.weight_errors, jnp.ones(2))
    return state._replace(
        readout=tree_where(has_changed, empty_readout, readout),
        planner=planner,
        buffer=state.buffer.clear_if(has_changed),
        grams=state.grams * ~has_changed,
        change_detector=jax.tree.map(lambda x: x * ~has_changed, detector),
    )


def _add_segments(
    grams: Array, detector: DynamicsChangeDetector | None, segments: Transition
) -> tuple[Array, DynamicsChangeDetector | None]:
    """Add `segments` to the sufficient statistics."""
    grams = accumulate_grams(grams, segments.float_features, segments.get_action_mask(len(grams)))
    return grams, detector and detector.add_segments(segments)


def _standardize_uniforms(samples: Array) -> Array:
    return 12**0.5 * (samples - 0.5)
