"""What the classical controllers share: a continuous task, its linear model, and tuning."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.backend.leaves import is_concrete
from jaxchaos.backend.tracing import Program, call_compiled, is_under_trace
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import Agent, Spec, Task, TimeStep
from jaxchaos.dynamics.state_space import linearize
from jaxchaos.envs.chaotic.map_control import MapControl
from jaxchaos.envs.chaotic.system import get_system
from jaxchaos.training.run import Run
from jaxchaos.training.train import train

_TUNING_BUDGET = 2**16  # Steps times coordinates, for the evaluation of one candidate.
_MIN_TUNING_EPISODES, _MAX_TUNING_EPISODES = 4, 200
_TUNING_SEED = 1000


class ClassicalController(Agent):
    """An agent that does not learn, and acts on the task that `make_continuous_task` returns."""


def make_continuous_task(env: Task) -> Task:
    """Return `env` or, if it discretises actions or changes observations, the system that it wraps.
    A map's discrete controls are replaced by the `Box` that spans them."""
    system = get_system(env)
    if env.spec.box and env.spec.features == system.spec.features:
        return env
    if isinstance(system, MapControl):
        return dataclasses.replace(system, controls=system.control_range)
    return system


def require_natural_target(system: Any, controller_name: str) -> None:
    """Raise `ValueError` unless the system's own fixed point or orbit counts as on target."""
    if is_concrete(is_on_target := call_compiled(_is_orbit_on_target, system)) and not is_on_target:
        raise ValueError(
            f"{controller_name} stabilises the point or orbit that target() returns, but "
            f"{type(system).__name__} overrides distance or on_target so that it is off target: "
            "choose the target with near instead"
        )


def _is_orbit_on_target(system: Any) -> Array:
    points, times = system.orbit.points, system.orbit.get_times()
    return jax.vmap(lambda x, time: system.bind_time(time).on_target(x))(points, times).all()


@component
class ZeroControl(ClassicalController):
    """The agent of `no_control`, whose action is always zero."""

    def init(self, weights: None, spec: Spec) -> Array:
        return spec.make_zero_action()

    def step(
        self, weights: None, state: Array, now: TimeStep, draws: Array
    ) -> tuple[Array, Array, Array]:
        return state, state, jnp.bool(True)


def no_control(env: Task) -> Run:
    """Create a run that applies zero control input, as the baseline for a controller.

    Args:
        env: A task with continuous actions, or any that controls a map, a flow or a field. If its
            `Box` excludes zero, the run applies the nearest action within it.

    Returns:
        A run of one episode, for `evaluate_control`, `evaluate` or `trace`.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.no_control(jc.LogisticControl()).env.controls
        Box(low=[-0.1], high=[0.1])
    """
    env = env if env.spec.box else make_continuous_task(env)
    return train(ZeroControl(), env, jax.random.key(0), episodes=1)


class LinearModel(NamedTuple):
    """A system linearised at each point of its target.

    Attributes:
        next_index: The index of the point that a step from each point reaches, (points,).
        state_jacobians: A, projected transverse to the orbit, (points, coordinates, coordinates).
        control_jacobians: B, projected likewise, (points, coordinates, controls).
        sensor_response: The derivative of the next observation with respect to the control input,
            averaged over the points, (sensors, controls).
    """

    next_index: np.ndarray
    state_jacobians: np.ndarray
    control_jacobians: np.ndarray
    sensor_response: np.ndarray


@dataclasses.dataclass
class Plant:
    """A task with a continuous control input.

    Attributes:
        env: The task on which the controller runs.
        system: The `System` inside `env`, prepared.
        coordinate_count: The length of the system's state.
    """

    env: Task
    system: Any
    coordinate_count: int

    @classmethod
    def from_task(cls, env: Task) -> "Plant":
        if is_under_trace(env):
            raise TypeError(
                "a classical controller is tuned by simulating episodes, so it cannot be created "
                "inside jit, vmap or measure"
            )
        env = make_continuous_task(env)
        system = get_system(env).prepare()
        return cls(env, system, system.target().shape[1])  # It raises if the task has a fault.

    @functools.cached_property
    def linear_model(self) -> LinearModel:
        next_index, *jacobians = call_compiled(_linearize_on_target, self.system)
        return LinearModel(np.asarray(next_index), *(np.asarray(x, float) for x in jacobians))

    def tune_controller(self, make_controller: Callable[..., Agent], **grid: Sequence[Any]) -> Run:
        """Return a run of the controller with the highest mean return.

        The search is coordinate ascent over `grid`, which lists the values of each argument of
        `make_controller`. It starts from the middle value of each.
        """
        episode_cost = self.system.spec.max_steps * self.coordinate_count
        episode_count = int(
            np.clip(_TUNING_BUDGET // episode_cost, _MIN_TUNING_EPISODES, _MAX_TUNING_EPISODES)
        )
        best = {name: values[len(values) // 2] for name, values in grid.items()}

        def compute_mean_return(agent: Agent, env: Task) -> Array:
            key = jax.random.key(_TUNING_SEED)
            run = train(agent, env, key, episodes=episode_count, learn=False)
            return jnp.nan_to_num(run.episode_return.mean(), nan=-jnp.inf)

        @functools.cache
        def score_candidate(**arguments: Any) -> float:
            agent = make_controller(**arguments)
            if (structure := jax.tree.structure(agent)) not in programs:
                programs[structure] = Program(compute_mean_return, agent, self.system)
            return float(programs[structure](agent, self.system))

        programs: dict[Any, Program] = {}  # One for each value of the controller's static fields.
        if any(len(values) > 1 for values in grid.values()):
            previous_best = None
            while best != previous_best:
                previous_best = best
                for name, values in grid.items():
                    candidates = [best, *(best | {name: value} for value in values)]
                    best = max(candidates, key=lambda arguments: score_candidate(**arguments))
        return train(make_controller(**best), self.env, jax.random.key(0), episodes=1)


def _linearize_on_target(system: Any) -> tuple[Array, ...]:
    """Return the fields of `LinearModel`."""
    points, trim = system.orbit.points, system.trim_force
    # On a periodic orbit, the model's step must reach at least the next of its points.
    spacing = system.orbit.duration / len(points) if system.orbit.duration is not None else 0
    step_count = jnp.maximum(jnp.ceil(spacing / system.dt), 1).astype(int)

    def step_system(x: Array, control: Array, time: Array) -> Array:
        return system.bind_time(time).dynamics.step(x, control)

    def linearize_at_point(point: Array, time: Array) -> tuple[Array, ...]:
        def advance_state(x: Array, control: Array) -> Array:
            return lax.fori_loop(
                0, step_count, lambda k, x: step_system(x, control, time + k * system.dt), x
            )

        def observe_next_state(control: Array) -> Array:
            return system.encode_measurement(
                system.dynamics.observe(step_system(point, control, time))
            )

        next_x, a, b = linearize(advance_state, point, trim)
        find_offset = functools.partial(
            system.bind_time(time + step_count * system.dt).find_offset, points
        )
        _, projection = linearize(lambda x: find_offset(x)[1], next_x)
        _, response = linearize(observe_next_state, trim)
        return find_offset(next_x)[0], projection @ a, projection @ b, response

    *linear_model, responses = jax.vmap(linearize_at_point)(points, system.orbit.get_times())
    return *linear_model, responses.mean(0)
