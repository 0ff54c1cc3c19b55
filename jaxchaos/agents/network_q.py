"""Q-learning with a multilayer perceptron: the baseline for the reservoir agents."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxchaos.agents.common.exploration import EpsilonGreedy, Exploration
from jaxchaos.agents.common.optimization import Layers, apply_gradient, init_optimizer
from jaxchaos.agents.common.td_learning import compute_td_error, require_discrete_actions
from jaxchaos.backend import threefry
from jaxchaos.backend.numerics import dot, project, sample_uniform_weights
from jaxchaos.backend.rows import reduce_max, reduce_sum, take_row
from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Agent, PyTree, Spec, TimeStep


class NetworkWeights(NamedTuple):
    """The initial weights, in [-1, 1], before `init` scales them."""

    from_input: Array
    from_hidden: Array
    optimizer_seed: Array


class NetworkState(NamedTuple):
    layers: Layers  # from_input is (inputs, units), from_hidden is (actions, units).
    optimizer_state: PyTree
    observation: Array
    outputs: Array  # (actions,)
    action: Array


@component
class NetworkQ(Agent):
    """Online Q-learning with one hidden layer of tanh units, without biases.

        Q(observation) = W_out tanh(W_in observation)

    Both layers are trained by backpropagation of the TD error, with no replay buffer or target
    network. The default size, learning rate, discount and exploration are those of Matsuki, Inoue
    and Shibata (2020).

    Args:
        units: Number of hidden units, up to 10,000. Default: 200.
        learning_rate: Step size. Default: 0.1.
        discount: Discount factor. Default: 0.9.
        exploration: Action selection rule, which must keep no per-state memory;
            `EpsilonGreedy(0.2)` by default.
        hidden_scale: `W_in` starts uniform within this of zero. Default: 0.3.
        readout_scale: `W_out` starts uniform within this of zero. Default: 0.01.
        optimizer: Function from a learning rate to an optax optimiser; `optax.sgd` by default.

    Examples:
        >>> import optax
        >>> import jaxchaos as jc
        >>> jc.NetworkQ(learning_rate=0.001, optimizer=optax.adam)
        NetworkQ(learning_rate=0.001, optimizer=adam)
    """

    units: int = field(200, at_least=1, at_most=10_000)
    learning_rate: float = field(0.1, at_least=0)
    discount: float = field(0.9, at_least=0, at_most=1)
    exploration: Exploration = EpsilonGreedy()
    hidden_scale: float = field(0.3, at_least=0)
    readout_scale: float = field(0.01, at_least=0)
    optimizer: Callable[..., optax.GradientTransformation] = optax.sgd

    def validate(self) -> None:
        """Raise `ValueError` if `exploration` needs a Q-table."""
        self.exploration.require_no_table()

    def check(self, spec: Spec) -> None:
        require_discrete_actions(self, spec)

    def draws(self, spec: Spec) -> int:
        return self.exploration.draws

    def build(self, key: Array, spec: Spec) -> NetworkWeights:
        keys = threefry.split(key, 3)
        return NetworkWeights(
            from_input=sample_uniform_weights(keys[0], spec.inputs, self.units),
            from_hidden=sample_uniform_weights(keys[1], spec.choices, self.units),
            optimizer_seed=jax.random.key_data(keys[2])[:2],
        )

    def init(self, weights: NetworkWeights, spec: Spec) -> NetworkState:
        layers = Layers(
            self.hidden_scale * weights.from_input, self.readout_scale * weights.from_hidden
        )
        return NetworkState(
            layers=layers,
            optimizer_state=init_optimizer(
                self.optimizer(self.learning_rate), layers, weights.optimizer_seed
            ),
            observation=spec.make_zero_observation(),
            outputs=jnp.zeros(spec.choices),
            action=jnp.int32(0),
        )

    def step(
        self, weights: NetworkWeights, state: NetworkState, now: TimeStep, draws: Array
    ) -> tuple[NetworkState, Array, Array]:
        layers = state.layers
        outputs = dot(layers.from_hidden, jnp.tanh(project(now.observation, layers.from_input)))
        action = self.exploration.select_action(outputs, now, draws)

        # The gradient is taken at the current weights, so the previous forward pass is repeated.
        hidden = jnp.tanh(project(state.observation, layers.from_input))
        action_weights = take_row(layers.from_hidden, state.action)
        td_error = compute_td_error(
            now, self.discount, reduce_max(outputs), dot(action_weights, hidden)
        )
        layers, optimizer_state = apply_gradient(
            self.optimizer,
            self.learning_rate,
            layers,
            state.optimizer_state,
            row_selectors=(state.observation, state.action),
            gradient=Layers(-td_error * action_weights * (1 - hidden**2), -td_error * hidden),
            should_update=now.learn,
        )
        next_state = NetworkState(layers, optimizer_state, now.observation, outputs, action)
        return next_state, action, jnp.isfinite(reduce_sum(outputs) + td_error)

    def signals(self, state: NetworkState) -> dict[str, Array]:
        return {"outputs": state.outputs}
