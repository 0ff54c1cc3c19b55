"""A fitted model as an environment, so that a controller can be learned from a log."""

import inspect
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.rows import take_row
from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Box, Spec, Task
from jaxchaos.dynamics.identification.model import ReservoirModel
from jaxchaos.envs.chaotic.system import check_output_shape


@component
class ModelTask(Task):
    """Control a model that `fit_model` fitted to a log with inputs.

    The observation is the model's outputs and the action is its inputs, both in the units of the
    log. An episode starts in one of `model.initial_states`, which are drawn from the log, and a
    step is

        state = model.step(state, action)
        r = reward(model.observe(state), action)

    The task is differentiable, has no noise, and never terminates before `max_steps`.

    Args:
        model: The fitted model. It must have at least one input.
        reward: A JAX function of `output`, (outputs,), and `action`, (inputs,), that returns one
            number. `output` is that at the end of the step.
        actions: The `Box` of the inputs, with finite bounds. With None, it is the range of the
            logged inputs, outside which the model extrapolates.
        max_steps: The length of an episode. Default: 400.

    Raises:
        ValueError: If `model` has no inputs, `actions` has another size than its inputs, or
            `reward` does not return one number.

    Examples:
        >>> import numpy as np
        >>> import jaxchaos as jc
        >>> u = np.random.default_rng(0).uniform(-1, 1, 400)
        >>> y = np.convolve(u, [0, 0.5, 0.25])[:400]
        >>> model = jc.fit_model(y, u, units=0)
        >>> env = jc.ModelTask(model, lambda output, action: -((output[0] - 0.3) ** 2))
        >>> env.spec.features, round(env.spec.box.high[0].item(), 1)
        (1, 1.0)
    """

    model: ReservoirModel
    reward: Callable[[Array, Array], Array]
    actions: Box | None = None
    max_steps: int = field(400, at_least=1, at_most=10**9)

    def validate(self) -> None:
        """Raise `ValueError` unless `actions` and `reward` fit the model's inputs and outputs."""
        input_names, output_names = list(self.model.input_names), list(self.model.output_names)
        if not input_names:
            raise ValueError(
                "model has no inputs, so no action can affect it: pass the logged inputs to "
                "fit_model"
            )
        box = self._get_action_space()
        if len(box) != len(input_names):
            raise ValueError(
                f"actions has size {len(box)}, but the model has {len(input_names)} inputs, "
                f"{input_names}: give Box one bound for each, or omit actions"
            )
        if not np.isfinite([box.low, box.high]).all():
            raise ValueError(f"actions must have finite bounds, not {box}")
        _check_reward_signature(self.reward)
        check_output_shape(
            "ModelTask.reward",
            lambda: self._compute_reward(jnp.zeros(len(output_names)), jnp.zeros(len(box)))[None],
            1,
            f"an output of {output_names} and an action of {input_names}",
        )

    def _get_action_space(self) -> Box:
        return Box(*self.model.input_range) if self.actions is None else self.actions

    def _compute_reward(self, output: Array, action: Array) -> Array:
        reward = self.reward(output, action)
        if reward is None or jnp.size(reward := jnp.asarray(reward, float)) != 1:
            description = "None" if reward is None else f"shape {reward.shape}"
            raise ValueError(f"ModelTask.reward must return one number, not {description}")
        return reward.reshape(())

    @property
    def spec(self) -> Spec:
        return Spec(
            self._get_action_space(),
            features=len(self.model.output_names),
            max_steps=self.max_steps,
            reset_draws=1,
        )

    def reset(self, draws: Array) -> Array:
        states = jnp.asarray(self.model.initial_states, float)
        return take_row(states, (draws[0] * len(states)).astype(jnp.int32))

    def step(self, state: Array, action: Array, draws: Array) -> tuple[Array, Array, Array]:
        state = self.model.step(state, action)
        return state, self._compute_reward(self.observe(state), action), jnp.bool(False)

    def observe(self, state: Array) -> Array:
        return self.model.observe(state)


def _check_reward_signature(reward: Callable[..., Array]) -> None:
    try:
        inspect.signature(reward).bind("output", "action")
    except TypeError as error:
        raise TypeError(f"reward must take two arguments, (output, action): {error}") from None
    except ValueError:  # A built-in function may have no signature.
        pass
