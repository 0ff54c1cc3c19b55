"""Placeholders for environments that run outside JAX. Their state is their observation."""

import jax.numpy as jnp
from jax import Array

from jaxchaos.backend.primitives import mark_host_only
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import Spec, Task

UNLIMITED_STEPS = 10**9


class ExternalTask(Task):
    """A task whose `reset` and `step` can be traced for their shapes, but not executed."""

    _host_only_message = ""  # Of the `TypeError` that an attempt to execute them raises.

    @property
    def spec(self) -> Spec:
        """The field `sizes`, which each subclass declares."""
        return vars(self)["sizes"]

    def reset(self, draws: Array) -> Array:
        return mark_host_only(self.spec.make_zero_observation(), self._host_only_message)

    def step(self, state: Array, action: Array, draws: Array) -> tuple[Array, Array, Array]:
        return self.reset(draws), jnp.zeros(()), jnp.bool(False)


@component
class ControllerTask(ExternalTask):
    """The task of a `Controller`'s run, of which only the `Spec` is known."""

    sizes: Spec

    _host_only_message = (
        "this run was trained by a Controller in your own loop, so it has no task to simulate: "
        "pass env="
    )

    @classmethod
    def from_spec(cls, spec: Spec) -> "ControllerTask":
        return cls(Spec(spec.actions, spec.states, spec.features, UNLIMITED_STEPS))
