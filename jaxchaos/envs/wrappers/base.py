"""The base class of tasks that wrap another task."""

from jax import Array

from jaxchaos.core.interfaces import PyTree, Spec, Task


class Wrapper(Task):
    """A task that delegates to `inner` every method that a subclass does not override."""

    @property
    def inner(self) -> Task:
        """The wrapped task: the field `env`, unless a subclass overrides this property."""
        return vars(self)["env"]

    def inner_action(self, action: Array) -> Array:
        """Convert an action of this task to an action of `inner`."""
        return action

    @property
    def action_names(self) -> tuple[str, ...]:
        return self.inner.action_names

    @property
    def spec(self) -> Spec:
        return self.inner.spec

    def reset(self, draws: Array) -> PyTree:
        return self.inner.reset(draws)

    def step(self, state: PyTree, action: Array, draws: Array) -> tuple[PyTree, Array, Array]:
        return self.inner.step(state, self.inner_action(action), draws)

    def observe(self, state: PyTree) -> Array:
        return self.inner.observe(state)

    def signals(self, state: PyTree) -> dict[str, Array]:
        return self.inner.signals(state)

    def faults(self, state: PyTree) -> dict[str, Array]:
        return self.inner.faults(state)

    def describe_fault(self, message: str) -> str:
        return self.inner.describe_fault(message)


def unwrap_task(env: Task) -> Task:
    """Return the innermost task that `env` wraps, or `env` itself if it is no `Wrapper`."""
    while isinstance(env, Wrapper):
        env = env.inner
    return env
