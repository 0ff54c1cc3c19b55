"""The state of an agent with a linear readout, and its eligibility traces."""

from typing import NamedTuple

from jax import Array

from jaxchaos.agents.common.input_scaling import InputScalingState
from jaxchaos.agents.common.optimization import Layers
from jaxchaos.agents.common.reward_scaling import RewardScalingState
from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import PyTree


@component
class Traces:
    """Accumulating eligibility traces on the readout of a reservoir agent's features.

        trace = decay * discount * trace + outer(one_hot(action), activity)

    The trace is cleared at the start of an episode, but not after a non-greedy action.

    Args:
        decay: The trace-decay parameter lambda, at most 0.99. Default: 0.5.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.ChaoticQ(traces=jc.Traces(decay=0.8))
        ChaoticQ(traces=Traces(decay=0.8))
    """

    decay: float = field(0.5, at_least=0, at_most=0.99)


class LearnerState(NamedTuple):
    optimizer_state: PyTree
    trace: Array | None  # (actions, units): the eligibility traces, if enabled.


class ReadoutState(NamedTuple):
    """The fields from `observation` on are those of the step that selected `action`."""

    readout: Layers  # from_input is (inputs, actions), from_hidden is (actions, units).
    learning: LearnerState
    input_scaling: InputScalingState | None  # None unless a vector observation is scaled.
    reward_scaling: RewardScalingState | None  # None unless the rewards are scaled.
    observation: Array  # After scaling.
    activity: Array  # (units,): the features.
    outputs: Array  # (actions,): the Q-values.
    action: Array
