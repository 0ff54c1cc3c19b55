"""An online reservoir agent with one set of defaults for every task."""

from jaxchaos.agents.chaotic_q import ChaoticQ
from jaxchaos.agents.common.input_scaling import InputScaling
from jaxchaos.agents.common.readout import Traces
from jaxchaos.agents.common.reward_scaling import RewardScaling
from jaxchaos.core.components import component, field
from jaxchaos.reservoirs.reservoir import MixedTimeScales, Reservoir
from jaxchaos.reservoirs.wirings import Diagonals, Random, Wiring


@component
class SelfTuningChaoticQ(ChaoticQ):
    """`ChaoticQ` with normalised updates, inputs and rewards, eligibility traces and leaky units.

    The policy is still greedy, and uses no random numbers after initialisation. The step size
    adapts to the norm of the features, and the input and reward scales to running statistics.
    An optimistically initialised Q-table with a high learning rate dominates where the observation
    is Markov. The reservoir supplies memory and nonlinear features where it is not.

    It has the fields of `ChaoticQ`. Those below have different defaults.

    Args:
        learning_rate: Step size of the readout. Default: 0.0004.
        discount: Discount factor. Default: 0.93.
        readout_scale: Initial readout weights are uniform within this of zero. Default: 0.002.
        optimism: Initial Q-value, in the units of `reward_scaling`. Default: 1.0.
        table_boost: Learning-rate multiplier of the weights from an integer observation.
            Default: 1100.0.
        scaling: Normalisation of a vector observation; `InputScaling(bias=0.15)` by default.
        traces: Eligibility traces; `Traces()` by default.
        normalized: Whether to divide each update by `1 + learning_rate * |features|^2`.
            Default: True.
        reward_scaling: Normalisation of the rewards; `RewardScaling()` by default.
        gain: Spectral radius of the recurrent weights. Default: 2.0.
        density: Connection probability of a `Random` wiring. None means 0.1 for that wiring.
        feedback_scale: Feedback weights are uniform within this of zero. Default: 0.2.
        leak: Leak rates of the units; `MixedTimeScales()` by default.
        wiring: Topology of the recurrent weights. None selects `Diagonals()`, or `Random()` if
            `density` is given or `layers` is above 1.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.SelfTuningChaoticQ().reservoir.wiring
        Diagonals()
        >>> jc.SelfTuningChaoticQ(density=0.2).reservoir.wiring
        Random()
    """

    learning_rate: float = field(0.0004, at_least=0)
    discount: float = field(0.93, at_least=0, at_most=1)
    readout_scale: float = field(0.002, at_least=0)
    optimism: float = 1.0
    table_boost: float = field(1100.0, at_least=0)
    scaling: InputScaling | None = InputScaling(bias=0.15)
    traces: Traces | None = Traces()
    normalized: bool = True
    gain: float = field(2.0, at_least=0)
    density: float | None = field(None, above=0, at_most=1)  # type: ignore[assignment]
    feedback_scale: float = field(0.2, at_least=0)
    leak: MixedTimeScales | None = MixedTimeScales()
    reward_scaling: RewardScaling | None = field(RewardScaling(), kw_only=True)
    wiring: Wiring | None = field(None, kw_only=True)  # type: ignore[assignment]

    @property
    def reservoir(self) -> Reservoir:
        """The `Reservoir` that this agent's fields define."""
        default_wiring = Diagonals() if self.density is None and self.layers == 1 else Random()
        return Reservoir.from_agent(self, wiring=self.wiring or default_wiring)
