"""An ablation of `ChaoticQ`: the same readout, with noise as its features."""

from jax import Array

from jaxchaos.agents.chaotic_q import ReadoutQ
from jaxchaos.agents.common.readout import ReadoutState
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import Spec, TimeStep


@component
class RandomVectorQ(ReadoutQ):
    """`ChaoticQ` with the reservoir state replaced by independent uniform noise on [-1, 1].

    The baseline of Matsuki, Inoue and Shibata (2020). The noise is resampled at every step, in
    greedy evaluation too. `ChaoticQ` describes the fields in more detail.

    Args:
        units: Length of the noise vector. Default: 200.
        learning_rate: Step size of the readout. Default: 0.01.
        discount: Discount factor. Default: 0.9.
        readout_scale: Initial readout weights are uniform within this of zero. Default: 0.01.
        optimizer: Function from a learning rate to an optax optimiser; `optax.sgd` by default.
        optimism: Optimistic initial Q-value. Default: 0.0.
        table_boost: Learning-rate multiplier of the weights from an integer observation.
            Default: 1.0.
        scaling: Normalisation of a vector observation. None uses it unscaled.
        traces: Eligibility traces. None gives one-step Q-learning.
        normalized: Whether to divide each update by `1 + learning_rate * |features|^2`.
            Default: False.
        exploration: Action selection rule; `Greedy()` by default.
        reward_scaling: Normalisation of the rewards. None uses them unscaled.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.RandomVectorQ(units=50).draws(jc.GridWorld().spec)
        50
    """

    def draws(self, spec: Spec) -> int:
        return self.units + super().draws(spec)

    def features(self, weights: None, state: ReadoutState, now: TimeStep, draws: Array) -> Array:
        return 2 * draws[: self.units] - 1
