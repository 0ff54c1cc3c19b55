"""Q-learning that explores through the dynamics of a chaotic reservoir.

Equation numbers are those of Matsuki, Inoue and Shibata (2020), "Q-learning with exploration
driven by internal dynamics in chaotic neural network", doi:10.1109/IJCNN48605.2020.9207114.
Imports are absolute, so that a copy of this file works outside the package.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxchaos.agents.common.exploration import Exploration, Greedy
from jaxchaos.agents.common.input_scaling import InputScaling
from jaxchaos.agents.common.optimization import Layers, apply_gradient, init_optimizer
from jaxchaos.agents.common.readout import LearnerState, ReadoutState, Traces
from jaxchaos.agents.common.reward_scaling import RewardScaling
from jaxchaos.agents.common.td_learning import compute_td_error, require_discrete_actions
from jaxchaos.backend import threefry
from jaxchaos.backend.numerics import dot, project, sample_uniform_weights
from jaxchaos.backend.rows import Row
from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Agent, PyTree, Spec, TimeStep
from jaxchaos.reservoirs.reservoir import MixedTimeScales, Reservoir, ReservoirWeights
from jaxchaos.reservoirs.wirings import MAX_UNITS, Random, Wiring

MAX_FEEDBACK = 2  # Bound on fed-back scaled Q-values. Larger ones would saturate the reservoir.


class ReadoutWeights(NamedTuple):
    features: PyTree  # The fixed weights of the feature map.
    initial_readout: Layers  # In [-1, 1], before multiplication by `readout_scale`.
    optimizer_seed: Array


@component
class ReadoutQ(Agent):
    """Q-learning with a linear readout of the observation and of a subclass's `features`.

    `ChaoticQ` documents the fields.
    """

    units: int = field(200, at_least=1, at_most=MAX_UNITS)
    learning_rate: float = field(0.01, at_least=0)
    discount: float = field(0.9, at_least=0, at_most=1)
    readout_scale: float = field(0.01, at_least=0)
    optimizer: Callable[..., optax.GradientTransformation] = optax.sgd
    optimism: float = 0.0
    table_boost: float = field(1.0, at_least=0)
    scaling: InputScaling | None = None
    traces: Traces | None = None
    normalized: bool = False
    exploration: Exploration = field(Greedy(), kw_only=True)
    reward_scaling: RewardScaling | None = field(None, kw_only=True)

    def step(
        self, weights: ReadoutWeights, state: ReadoutState, now: TimeStep, draws: Array
    ) -> tuple[ReadoutState, Array, Array]:
        input_statistics, reward_statistics = state.input_scaling, state.reward_scaling
        discount: Any = self.discount
        if self.reward_scaling and reward_statistics:
            reward_statistics, now, discount = self.reward_scaling.step(
                reward_statistics, now, discount, self.optimism
            )
        if self.scaling and input_statistics:
            input_statistics, now = self.scaling.step(input_statistics, now)
        activity, outputs = self.forward(weights, state, now, draws)
        action = self.exploration.select_action(outputs, now, draws)  # (7)

        q, previous_q = Row.from_values(outputs), Row.from_values(state.outputs)
        td_error = compute_td_error(now, discount, q.max(), previous_q[state.action])  # (10)
        readout, learner_state = self.update_readout(state, td_error, now, discount)  # (4, 5)

        next_state = ReadoutState(
            readout=readout,
            learning=learner_state,
            input_scaling=input_statistics,
            reward_scaling=reward_statistics,
            observation=now.observation,
            activity=activity,
            outputs=outputs,
            action=action,
        )
        return next_state, action, jnp.isfinite(q.sum() + td_error)

    def forward(
        self, weights: ReadoutWeights, state: ReadoutState, now: TimeStep, draws: Array
    ) -> tuple[Array, Array]:
        """Return the features, (units,), and the Q-values, (actions,), of `now.observation`."""
        from_input, from_hidden = state.readout
        activity = self.features(weights.features, state, now, draws)
        return activity, project(now.observation, from_input) + dot(from_hidden, activity)  # (3)

    @abstractmethod
    def features(self, weights: PyTree, state: ReadoutState, now: TimeStep, draws: Array) -> Array:
        """Return the next feature vector, of shape (units,)."""

    def build_features(self, key: Array, input_size: int, action_count: int) -> PyTree:
        """Return the fixed weights that `features` receives."""
        return None

    def update_readout(
        self, state: ReadoutState, td_error: Array, now: TimeStep, discount: float
    ) -> tuple[Layers, LearnerState]:
        """Take one semi-gradient step on `td_error**2 / 2`, for the action in `state`."""
        is_vector = state.observation.ndim > 0
        action_mask = jnp.arange(len(state.outputs)) == state.action
        multiplier = 1.0 if is_vector else self.table_boost
        decay = discount * self.traces.decay if self.traces else 0
        if self.normalized:
            input_norm_squared = jnp.sum(state.observation**2) if is_vector else multiplier
            norm_squared = input_norm_squared + jnp.sum(state.activity**2) / (1 - decay)
            td_error /= 1 + self.learning_rate * norm_squared
        optimizer_state, trace = state.learning
        if trace is not None:
            trace = jnp.where(now.first, 0, decay * trace + jnp.outer(action_mask, state.activity))
        readout, optimizer_state = apply_gradient(
            self.optimizer,
            self.learning_rate,
            state.readout,
            optimizer_state,
            row_selectors=(state.observation, state.action),
            gradient=Layers(
                from_input=jnp.where(action_mask, -td_error, 0),
                from_hidden=-td_error * (state.activity if trace is None else trace),
            ),
            should_update=now.learn,
            input_rate_multiplier=multiplier,
        )
        return readout, LearnerState(optimizer_state, trace)

    def build(self, key: Array, spec: Spec) -> ReadoutWeights:
        keys = threefry.split(key, 3)
        input_size = spec.inputs + bool(spec.features and self.scaling)  # Scaling appends a bias.
        readout = sample_uniform_weights(keys[0], input_size + self.units, spec.choices)
        return ReadoutWeights(
            self.build_features(keys[1], input_size, spec.choices),
            Layers(readout[:input_size], readout[input_size:].T),
            jax.random.key_data(keys[2])[:2],
        )

    def init(self, weights: ReadoutWeights, spec: Spec) -> ReadoutState:
        from_input, from_hidden = (self.readout_scale * w for w in weights.initial_readout)
        readout = Layers(from_input + (self.optimism if spec.states else 0), from_hidden)
        return ReadoutState(
            readout=readout,
            learning=LearnerState(
                trace=jnp.zeros_like(from_hidden) if self.traces else None,
                optimizer_state=init_optimizer(
                    self.optimizer(self.learning_rate), readout, weights.optimizer_seed
                ),
            ),
            input_scaling=(
                self.scaling.init(spec.features) if spec.features and self.scaling else None
            ),
            reward_scaling=self.reward_scaling.init() if self.reward_scaling else None,
            observation=jnp.zeros(len(from_input)) if spec.features else jnp.int32(0),
            activity=jnp.zeros(self.units),
            outputs=jnp.zeros(spec.choices),
            action=jnp.int32(0),
        )

    def draws(self, spec: Spec) -> int:
        return self.exploration.draws

    def signals(self, state: ReadoutState) -> dict[str, Array]:
        return {"outputs": state.outputs, "activity": state.activity}

    def validate(self) -> None:
        self.exploration.require_no_table()

    def check(self, spec: Spec) -> None:
        require_discrete_actions(self, spec)


@component
class ChaoticQ(ReadoutQ):
    """Q-learning with a linear readout of a chaotic echo state network.

    The agent of Matsuki, Inoue and Shibata (2020), doi:10.1109/IJCNN48605.2020.9207114, with the
    paper's defaults and equation numbers:

        activity = tanh(gain * W_rec activity + W_in observation + W_fb outputs)    (1, 2)
        outputs = W_out (observation, activity)                                     (3)

    `activity` is the reservoir state and `outputs` are the Q-values. Only `W_out` is trained, on
    the TD error. The default policy is greedy and uses no random numbers after initialisation:
    exploration comes from the reservoir's dynamics. The fields from `optimism` to `reward_scaling`,
    `layers` and `leak` extend the paper, and are disabled by default.

    Args:
        units: Number of reservoir units, up to 10,000. The size of an update grows with it, so
            scale `learning_rate` by `200 / units` or set `normalized`. Default: 200.
        learning_rate: Step size of the readout. Default: 0.01.
        discount: Discount factor. Default: 0.9.
        readout_scale: Initial readout weights are uniform within this of zero. Default: 0.01.
        optimizer: Function from a learning rate to an optax optimiser; `optax.sgd` by default.
        optimism: Optimistic initial Q-value. Without `reward_scaling` it is in the task's reward
            units, and applies only to an integer observation. Default: 0.0.
        table_boost: Learning-rate multiplier of the direct weights from an integer observation,
            which form a Q-table. Default: 1.0.
        scaling: Normalisation of a vector observation. None uses it unscaled.
        traces: Eligibility traces on the reservoir's readout. None gives one-step Q-learning.
        normalized: Whether to divide each update by `1 + learning_rate * |features|^2`, so that
            SGD never overshoots its target. Default: False.
        exploration: Action selection rule, which must keep no per-state memory; `Greedy()` by
            default.
        reward_scaling: Normalisation of the rewards. None uses them unscaled.
        gain: Spectral radius of the recurrent weights. Default: 1.4.
        density: Connection probability of a `Random` wiring. Default: 0.1.
        input_scale: `W_in` is uniform within this of zero. Default: 1.0.
        input_density: Fraction of non-zero entries in `W_in`. Default: 0.5.
        feedback_scale: `W_fb` is uniform within this of zero. Default: 1.0.
        feedback_density: Fraction of non-zero entries in `W_fb`. Default: 0.5.
        layers: Number of stacked sub-reservoirs that the units are divided into. Default: 1.
        leak: Leak rates of the units. None makes no unit leaky.
        wiring: Topology of `W_rec`; `Random()` by default.

    Examples:
        >>> import jaxchaos as jc
        >>> agent = jc.ChaoticQ(gain=2, traces=jc.Traces())
        >>> agent.reservoir
        Reservoir(gain=2.0)
    """

    gain: float = field(1.4, at_least=0)
    density: float = field(0.1, above=0, at_most=1)
    input_scale: float = field(1.0, at_least=0)
    input_density: float = field(0.5, at_least=0, at_most=1)
    feedback_scale: float = field(1.0, at_least=0)
    feedback_density: float = field(0.5, at_least=0, at_most=1)
    layers: int = field(1, at_least=1)
    leak: MixedTimeScales | None = None
    wiring: Wiring = field(Random(), kw_only=True)

    def features(
        self, weights: ReservoirWeights, state: ReadoutState, now: TimeStep, draws: Array
    ) -> Array:
        inputs, feedback = now.observation, state.outputs
        if self.scaling and inputs.ndim:
            inputs = self.scaling.boost * inputs
        if self.reward_scaling:
            feedback = feedback.clip(-MAX_FEEDBACK, MAX_FEEDBACK)
        reservoir = self.reservoir
        drive = reservoir.compute_drive(weights, state.activity, inputs, feedback, now.first)  # (1)
        activity = jnp.tanh(drive)  # (2)
        return reservoir.apply_leak(state.activity, activity, now.first)

    @property
    def reservoir(self) -> Reservoir:
        """The `Reservoir` that this agent's fields define."""
        return Reservoir.from_agent(self)

    def build_features(self, key: Array, input_size: int, action_count: int) -> ReservoirWeights:
        return self.reservoir.build(key, input_size, action_count)

    def validate(self) -> None:
        super().validate()
        self.reservoir.validate()
