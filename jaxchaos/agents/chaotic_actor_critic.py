"""Fitted policy iteration by ridge regression for continuous actions, with chaotic exploration."""

from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.agents.actor_critic.critic import Critic
from jaxchaos.agents.actor_critic.exploration_noise import Chaos, ExplorationNoise
from jaxchaos.agents.actor_critic.features import (
    FeatureStatistics,
    FeatureWeights,
    RadialFeatureMap,
)
from jaxchaos.agents.actor_critic.policy_iteration import (
    ERROR_SAMPLE_COUNT,
    FittedPolicyIteration,
    Readout,
    sample_slope_errors,
)
from jaxchaos.backend import threefry
from jaxchaos.backend.batching import tree_where, update_where
from jaxchaos.backend.leaves import is_concrete
from jaxchaos.backend.numerics import compute_safe_sqrt, dot, sample_normal
from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Agent, Box, PyTree, Spec, TimeStep
from jaxchaos.learning.normalization import Standardizer
from jaxchaos.learning.replay_buffer import RefitSchedule, ReplayBuffer, Transition
from jaxchaos.learning.returns import compute_constant_return
from jaxchaos.learning.ridge import Ridge
from jaxchaos.reservoirs.reservoir import MixedTimeScales, Reservoir
from jaxchaos.reservoirs.wirings import Orthogonal, Wiring

RECOMPUTE_GROWTH_RATE = 0.5  # Features are recomputed whenever the data have grown by half.
SLOW_NOISE_THRESHOLD = 2  # Above this noise-to-signal ratio, low-frequency noise is reduced.
PENALTY_GROWTH_SIZE = 140  # Beyond this many segments, the slope penalty grows with the buffer.
# Multiplies the penalty on the reservoir state, which otherwise lets the fit infer the action from
# the policy's earlier actions.
RESERVOIR_PENALTY_SCALE = 100


class ActorCriticWeights(NamedTuple):
    features: FeatureWeights
    exploration: PyTree
    initial_noise_state: Array
    normal_samples: Array  # (advantage weights, ERROR_SAMPLE_COUNT)


class ActorCriticState(NamedTuple):
    readout: Readout
    feature_statistics: FeatureStatistics
    buffer: ReplayBuffer
    schedule: RefitSchedule
    gram: Array  # See `Critic.compute_gram`.
    features: Array
    action: Array  # Normalised to [-1, 1], as everywhere inside the agent.
    action_transform: Array  # (2, action size): the centre and half-width of the task's bounds.
    noise_state: Array
    saved_noise_state: Array  # As of the last learning step. The next episode starts from it.
    noise_std: Array


@component
class ChaoticActorCritic(Agent):
    """An actor-critic for continuous actions, fitted by ridge regression to a replay buffer.

    It runs fitted policy iteration with an advantage that is quadratic in the action. The units of
    the reward, the observation and the action do not matter, and outliers are rejected.

        x        = (1, z-scores, reservoir state, radial basis functions)
        G[t]     = reward + discount * (V' + decay * (G[t + 1] - V'))
        A(x, a)  = baseline x + a (slope x) - curvature a^2 / 2, fitted to the TD error
        V(x)     = value x, fitted to G + A(x, actor(x)) - A(x, a)
        actor(x) = slope x / (caution * curvature + softness * mean |slope x|), within the bounds
        action   = actor(x) + noise * min(boldness * standard error of slope x, 1) * exploration

    `V'` is the value after the transition. Under partial observability TD errors are
    autocorrelated, and the target of `A` then moves from the one-step return towards `G`. The
    standard error falls where data accumulate, and the exploration noise falls with it.

    Args:
        units: The number of units in the contractive reservoir that provides memory. Default: 32.
        landmarks: The number of radial basis functions, whose centres are sampled from the replay
            buffer. Default: 160.
        products: The approximate number of state-action interaction features. The slopes and the
            actor use the first `products // action_size` features. Default: 200.
        megabytes: The capacity of the replay buffer. Default: 32.
        discount: The discount factor. Default: 0.98.
        decay: The trace decay λ. Default: 0.75.
        foresight: The gain from the autocorrelation of TD errors to the weight of `G` in the target
            of `A`. Default: 2.2.
        pace: The step size by which a refit moves `A` towards its least-squares solution. It is
            reduced while the residuals exceed the slopes. Default: 0.3.
        caution: The scale on the fitted curvature in the actor. Default: 0.3.
        softness: The damping of the actor, relative to the mean slope magnitude. Default: 0.2.
        value_penalty: The ridge penalty on the value and the baseline. Default: 1.0.
        slope_penalty: The ridge penalty on the slopes. Default: 10.0.
        noise: The largest standard deviation of the exploration noise, relative to half of the
            action's range. Default: 1.0.
        boldness: The gain from the slope's standard error to that noise. Default: 14.0.
        recall: The weight of the reservoir state in the radial distances. Default: 1.0.
        exploration: The noise process: `Chaos()` by default, or `Noise(time_scale)`.
        gain: The spectral radius of the recurrent matrix. Default: 0.7.
        wiring: The topology of the recurrent matrix, by default `Orthogonal()`.
        density: The fraction of non-zero recurrent weights, if `wiring` is sparse. Default: 0.1.
        input_scale: The scale of the reservoir's input weights. Default: 0.7.
        feedback_scale: The scale of the weights from the previous action. Default: 0.0.
        leak: The time scales of the units. By default no unit is slow.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.ChaoticActorCritic(landmarks=64, discount=0.99)
        ChaoticActorCritic(landmarks=64, discount=0.99)
    """

    units: int = field(32, at_least=1, at_most=2000)
    landmarks: int = field(160, at_least=1, at_most=4000)
    products: int = field(200, at_least=1, at_most=8000)
    megabytes: int = field(32, at_least=1, at_most=2000)
    discount: float = field(0.98, at_least=0, at_most=1)
    decay: float = field(0.75, at_least=0, at_most=1)
    foresight: float = field(2.2, at_least=0)
    pace: float = field(0.3, above=0, at_most=1)
    caution: float = field(0.3, at_least=0)
    softness: float = field(0.2, above=0)
    value_penalty: float = field(1.0, above=0)
    slope_penalty: float = field(10.0, above=0)
    noise: float = field(1.0, at_least=0)
    boldness: float = field(14.0, at_least=0)
    recall: float = field(1.0, at_least=0)
    exploration: ExplorationNoise = Chaos()
    gain: float = field(0.7, at_least=0)
    wiring: Wiring = Orthogonal()
    density: float = field(0.1, above=0, at_most=1)
    input_scale: float = field(0.7, at_least=0)
    feedback_scale: float = field(0.0, at_least=0)
    leak: MixedTimeScales | None = None

    def build(self, key: Array, spec: Spec) -> ActorCriticWeights:
        keys, critic = threefry.split(key, 3), self._make_zero_critic(spec)
        sizes = spec.inputs, len(critic.curvature)
        return ActorCriticWeights(
            self._feature_map.build(keys[0], *sizes),
            *self.exploration.build(keys[1], *sizes),
            sample_normal(keys[2], len(critic.advantage_weights), ERROR_SAMPLE_COUNT),
        )

    def init(self, weights: ActorCriticWeights, spec: Spec) -> ActorCriticState:
        critic, box = self._make_zero_critic(spec), cast(Box, spec.actions)
        observation, action = jnp.zeros(spec.inputs), spec.make_zero_action()
        centers = jnp.zeros((spec.inputs + self.units, self.landmarks))
        return ActorCriticState(
            readout=Readout(
                critic=critic,
                actor=critic.slope,
                mean_slope_magnitude=action,
                noise_to_signal=jnp.ones(()),
                td_error_correlation=jnp.zeros(()),
                slope_errors=weights.normal_samples[: len(critic.slope)],
            ),
            feature_statistics=FeatureStatistics(Standardizer(observation, observation), centers),
            buffer=ReplayBuffer.create_empty(
                observation, action, len(critic.value), self.megabytes
            ),
            schedule=RefitSchedule(jnp.int32(0)),
            gram=jnp.zeros((len(critic.advantage_weights) + 2,) * 2),
            features=critic.value,
            action=action,
            action_transform=jnp.array([box.high + box.low, box.high - box.low], float) / 2,
            noise_state=weights.initial_noise_state,
            saved_noise_state=weights.initial_noise_state,
            noise_std=jnp.zeros(()),
        )

    def step(
        self, weights: ActorCriticWeights, state: ActorCriticState, now: TimeStep, draws: Array
    ) -> tuple[ActorCriticState, Array, Array]:
        if not jnp.ndim(now.observation):
            size = len(state.feature_statistics.standardizer.mean)
            now = now._replace(observation=jax.nn.one_hot(now.observation, size))
        transition = Transition.from_timestep(now, state.features, state.action)
        features = self._feature_map.step(
            weights.features, state.feature_statistics, state.features, transition
        )
        actor = state.readout.actor
        state = state._replace(
            buffer=state.buffer.add_transition(transition._replace(features=features)),
            features=features,
            action=jnp.clip(dot(features[: len(actor)], actor), -1, 1),
        )
        if not now.greedy:
            state = self._add_noise(weights, state, now, draws)
        center, half_width = state.action_transform
        is_finite = jnp.isfinite(state.action.sum() + transition.reward)
        return state, center + half_width * state.action, is_finite

    def _add_noise(
        self, weights: ActorCriticWeights, state: ActorCriticState, now: TimeStep, draws: Array
    ) -> ActorCriticState:
        readout, rewards = state.readout, state.buffer.reward_statistics
        slope_errors = dot(state.features[: len(readout.actor)], readout.slope_errors)
        standard_error = compute_safe_sqrt(jnp.mean(slope_errors**2))
        # While the reward is constant there is nothing to exploit, so the noise stays maximal.
        has_reward_signal = rewards.get_centered_bounds(rewards.get_offset()).any()
        uncertainty = jnp.where(
            has_reward_signal, jnp.minimum(self.boldness * standard_error, 1), 1
        )
        attenuation = jnp.minimum(SLOW_NOISE_THRESHOLD / readout.noise_to_signal, 1)
        noise_state, noise = self.exploration.step(
            weights.exploration,
            jnp.where(now.first, state.saved_noise_state, state.noise_state),
            state.features[1 : 1 + len(now.observation)],
            (uncertainty * attenuation) ** 2,
            draws,
        )
        return state._replace(
            action=jnp.clip(state.action + self.noise * uncertainty * noise, -1, 1),
            noise_state=noise_state,
            saved_noise_state=jnp.where(now.learn, noise_state, state.saved_noise_state),
            noise_std=self.noise * uncertainty,
        )

    def update(
        self, weights: ActorCriticWeights, state: ActorCriticState, turn: Array
    ) -> ActorCriticState:
        state = state._replace(
            buffer=state.buffer.commit_segment(),
            schedule=state.schedule.advance(state.buffer, RECOMPUTE_GROWTH_RATE),
            gram=state.gram + state.readout.critic.compute_gram(state.buffer.open_segment),
        )
        state, transfer_xty = self._recompute_statistics(weights, state)
        refit_fn = partial(self._refit_readout, weights, state, transfer_xty)
        is_due = state.schedule.is_refit_due(state.buffer)
        return state._replace(readout=update_where(is_due, refit_fn, state.readout))

    def _recompute_statistics(
        self, weights: ActorCriticWeights, state: ActorCriticState
    ) -> tuple[ActorCriticState, Critic]:
        """Refit the normaliser and the centres, and recompute features and Gram matrix, if due.

        Also return X^T y for the new features X and the old predictions y. Solving for it transfers
        the critic to the new features.
        """
        critic, statistics = state.readout.critic, state.feature_statistics
        is_due = state.schedule.is_recompute_due(state.buffer)
        fit_fn = partial(self._feature_map.fit_statistics, weights.features, statistics)
        statistics = update_where(is_due, partial(fit_fn, state.buffer), statistics)

        def add_block(sums: PyTree, old: Transition, new: Transition) -> PyTree:
            terms = critic.compute_gram(new), critic.compute_transfer_xty(old, new)
            return jax.tree.map(jnp.add, sums, terms)

        buffer, (gram, transfer_xty) = state.buffer.update_features(
            is_due,
            partial(self._feature_map.recompute, weights.features, statistics),
            add_block,
            (state.gram * ~is_due, jax.tree.map(jnp.zeros_like, critic)),
        )
        return state._replace(feature_statistics=statistics, buffer=buffer, gram=gram), transfer_xty

    def _refit_readout(
        self, weights: ActorCriticWeights, state: ActorCriticState, transfer_xty: Critic
    ) -> Readout:
        buffer, critic = state.buffer, state.readout.critic
        ridge = Ridge.from_gram(state.gram[:-1, :-1], self._compute_penalties(state))
        # Regress the reward on the regressors of A, of which the first is 1, and on the action's
        # norm. The norm absorbs a linear cost, which would otherwise be fitted as curvature.
        offset = buffer.reward_statistics.get_offset()
        reward_weights = ridge.solve(state.gram[-1, :-1] - offset * state.gram[0, :-1])
        rule = FittedPolicyIteration(
            discount=self.discount,
            trace_decay=self.decay,
            multistep_scale=self.foresight,
            step_size=self.pace,
            damping=self.softness,
            curvature_scale=self.caution,
            rewards=buffer.reward_statistics,
            reward_curvature=reward_weights[-len(critic.curvature) - 1 : -1],
        )
        transferred = critic.replace_weights(
            ridge.solve(transfer_xty.value), ridge.solve(transfer_xty.advantage_weights)
        )
        readout = state.readout._replace(
            critic=tree_where(state.schedule.is_recompute_due(buffer), transferred, critic),
            slope_errors=sample_slope_errors(state.readout, ridge, weights.normal_samples),
        )
        return lax.fori_loop(
            0,
            state.schedule.count_iterations(buffer),
            lambda _, readout: rule.update_actor(rule.fit_critic(readout, ridge, buffer)),
            rule.update_actor(readout),
        )

    def _compute_penalties(self, state: ActorCriticState) -> Array:
        """Return the ridge penalty of each regressor in the Gram matrix.

        The slopes on the constant and the z-scores have a penalty of 1, so a linear policy is
        learned first. The other slopes are penalised more as the buffer fills with correlated data,
        and those on the basis functions also while the noise-to-signal ratio is high.
        """
        size, action_size = state.readout.actor.shape
        counts = [len(state.features) - self.units - self.landmarks, self.units, self.landmarks]
        is_linear, is_reservoir, is_radial = np.repeat(np.eye(3, dtype=bool), counts, 1)
        scales = jnp.where(is_reservoir, RESERVOIR_PENALTY_SCALE, 1.0)
        slope_scales = jnp.where(is_radial, state.readout.noise_to_signal**2, 1)
        slope_scales *= jnp.maximum(state.buffer.size / PENALTY_GROWTH_SIZE, 1)
        slopes = jnp.where(is_linear, 1, self.slope_penalty * scales * slope_scales)[:size]
        return jnp.concatenate(
            [self.value_penalty * scales, slopes.repeat(action_size), jnp.ones(action_size + 1)]
        )

    @property
    def _feature_map(self) -> RadialFeatureMap:
        reservoir = Reservoir.from_agent(self, input_density=1.0, feedback_density=1.0)
        return RadialFeatureMap(reservoir, self.landmarks, self.recall)

    def _make_zero_critic(self, spec: Spec) -> Critic:
        size, action = 1 + spec.inputs + self.units + self.landmarks, spec.make_zero_action()
        actor_size = min(max(self.products // len(action), 1 + spec.inputs), size)
        slope = jnp.zeros((actor_size, len(action)))
        return Critic(jnp.zeros(size), jnp.zeros(size), slope, action)

    def draws(self, spec: Spec) -> int:
        return self.exploration.count_samples(len(spec.make_zero_action()))

    def signals(self, state: ActorCriticState) -> dict[str, Array]:
        offset = compute_constant_return(state.buffer.reward_statistics.get_offset(), self.discount)
        return {
            "value": dot(state.features, state.readout.critic.value) + offset,
            "spread": state.noise_std,
            "activity": self._feature_map.get_activity(state.features),
        }

    def validate(self) -> None:
        """Raise `ValueError` if the fields of the reservoir are inconsistent."""
        self._feature_map.reservoir.validate()

    def check(self, spec: Spec) -> None:
        if (box := spec.box) is None:
            raise ValueError(
                f"ChaoticActorCritic needs continuous actions, but this task has {spec.actions} "
                "discrete actions: use LeastSquaresQ"
            )
        if is_concrete(box) and not np.isfinite([box.low, box.high]).all():
            raise ValueError(f"ChaoticActorCritic needs actions with bounds, not {box}")
