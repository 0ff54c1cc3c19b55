"""The interfaces of agents, tasks and probes. Every method is a pure function of its arguments."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.leaves import is_concrete
from jaxchaos.core.components import component, field, map_subcomponents, precompute_properties

PyTree = Any

CONTINUOUS_ACTIONS_HINT = (
    "the task's actions are continuous: wrap the task in Levels to discretise them"
)


@component
class Box:
    """A continuous action space: the vectors between `low` and `high`, elementwise.

    The training loop clips each action to these bounds. `len(box)` is the action's dimension.

    Args:
        low: The lower bounds: a scalar, or shape (action_size,). It is broadcast against `high`.
        high: The upper bounds: a scalar, or shape (action_size,).

    Raises:
        ValueError: If the bounds do not broadcast to a non-empty vector with `low <= high`.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.Box(low=-2, high=[2, 3])
        Box(low=[-2.0, -2.0], high=[2.0, 3.0])
    """

    low: Any
    high: Any

    def _convert_fields(self) -> dict[str, Any]:
        xp: Any = np if is_concrete(self) else jnp
        try:
            bounds = [xp.atleast_1d(xp.asarray(x, float)) for x in (self.low, self.high)]
            low, high = map(xp.array, xp.broadcast_arrays(*bounds))
        except (ValueError, TypeError):
            raise ValueError(
                f"Box.low and Box.high must be numbers that broadcast to one shape: {self}"
            ) from None
        return {"low": low, "high": high}

    def validate(self) -> None:
        """Raise `ValueError` unless the bounds are non-empty vectors with `low <= high`."""
        if self.low.ndim > 1 or not self.low.size or not np.all(self.low <= self.high):
            raise ValueError(
                f"Box.low and Box.high must be non-empty vectors with low <= high: {self}"
            )

    def __len__(self) -> int:
        return jnp.broadcast_shapes(jnp.shape(self.low), jnp.shape(self.high))[-1]


@component
class Spec:
    """The specification of a task: its action and observation spaces, and its time limit.

    Exactly one of `states` and `features` must be given.

    Args:
        actions: The number of discrete actions, or a `Box` of continuous ones.
        states: For an integer observation, the number of values: it ranges from 0 to `states - 1`.
            None for a vector observation.
        features: For a vector observation, its length. None for an integer observation.
        max_steps: The time limit of an episode, in steps. Reaching it truncates the episode.
            Default: 1000.
        reset_draws: The number of uniform random samples that `Task.reset` receives. Default: 0.
        step_draws: The number of uniform random samples that `Task.step` receives. Default: 0.

    Raises:
        ValueError: If both or neither of `states` and `features` are given.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.Spec(actions=2, states=6, max_steps=50).inputs
        6
        >>> len(jc.Spec(actions=jc.Box(-1, [1, 1]), features=3).box)
        2
    """

    actions: int | Box = field(at_least=1, static=True)
    states: int | None = field(None, at_least=1)
    features: int | None = field(None, at_least=1)
    max_steps: int = field(1000, at_least=1, at_most=10**9)
    reset_draws: int = field(0, at_least=0)
    step_draws: int = field(0, at_least=0)

    def validate(self) -> None:
        """Raise `ValueError` unless exactly one of `states` and `features` is given."""
        if (self.states is None) == (self.features is None):
            raise ValueError("a Spec needs either states or features, and not both")

    @property
    def box(self) -> Box | None:
        """The continuous action space, or None if the actions are discrete."""
        return self.actions if isinstance(self.actions, Box) else None

    @property
    def choices(self) -> int:
        """The number of discrete actions. Raises `ValueError` if the actions are continuous."""
        if isinstance(self.actions, Box):
            raise ValueError(f"discrete actions are required, but {CONTINUOUS_ACTIONS_HINT}")
        return self.actions

    @property
    def inputs(self) -> int:
        """The length of the observation as a vector, in one-hot encoding if it is an integer."""
        return self.states or self.features or 0

    def make_zero_observation(self) -> Array:
        """Return zeros with the shape and dtype of an observation."""
        return jnp.zeros(self.features) if self.features else jnp.int32(0)

    def make_zero_action(self) -> Array:
        """Return zeros with the shape and dtype of an action."""
        return jnp.zeros(len(self.box)) if self.box else jnp.int32(0)


class Clock(NamedTuple):
    """The training time, for schedules and non-stationary tasks.

    It continues from the earlier run under `train(start=...)`, and is constant during evaluation.

    Attributes:
        step: The number of steps taken before this one, an int32 scalar.
        episode: The number of episodes completed before this step, an int32 scalar.
        progress: The fraction of the budget that has elapsed, a scalar from 0 to 1.

    Examples:
        >>> import jaxchaos as jc
        >>> clock = jc.Clock(step=250, episode=5, progress=0.25)
        >>> 1 - clock.progress  # A linear decay.
        0.75
    """

    step: Array
    episode: Array
    progress: Array


class TimeStep(NamedTuple):
    """The input of `Agent.step`: the current observation, and the outcome of the previous action.

    Attributes:
        observation: An integer scalar if the `Spec` has `states`, otherwise shape (features,).
        reward: The scalar reward for the previous action. It is 0 at the start of an episode.
        first: A boolean scalar, true at the start of an episode, where no action led to
            `observation`. Reset any recurrent state.
        terminal: A boolean scalar, true if the task terminated. It is false if only the time limit
            ended the episode, so that the agent bootstraps.
        learn: A boolean scalar. It is false at the start of an episode, during evaluation and after
            the budget has elapsed, and the agent must then leave its learned parameters unchanged.
        greedy: Whether to act without exploration. It is a static Python `bool`, so `if` works.
        clock: The training time.

    Examples:
        >>> import jaxchaos as jc
        >>> now = jc.TimeStep(
        ...     observation=3, reward=1.0, first=False, terminal=True, learn=True, greedy=False,
        ...     clock=jc.Clock(step=7, episode=0, progress=0.1),
        ... )
        >>> now.reward + (1 - now.terminal) * 0.9 * 5.0  # A TD target.
        1.0
    """

    observation: Array
    reward: Array
    first: Array
    terminal: Array
    learn: Array
    greedy: bool
    clock: Clock


jax.tree_util.register_pytree_node(  # So that `greedy` is static.
    TimeStep,
    lambda timestep: ((*timestep[:5], timestep.clock), timestep.greedy),
    lambda greedy, children: TimeStep._make((*children[:5], greedy, children[5])),
)


class HasErrorFlags(ABC):
    """A node of an agent's weights whose construction can fail under `jit`."""

    @abstractmethod
    def faults(self) -> dict[str, Array]:
        """Return a mapping from each error message to a boolean scalar: whether it applies."""


class Agent(ABC):
    """The base class of learning algorithms.

    Subclass it, decorate the subclass with `component`, and implement `init` and `step`. Every
    method must be a pure function that JAX can trace. `check` tests an implementation.

    An agent's fields are its hyperparameters. Its *weights* are fixed by the seed, and its *state*
    holds everything that changes, learned parameters included. A run calls:

        weights = agent.build(key, spec)
        state = agent.init(weights, spec)
        state, action, is_finite = agent.step(weights, state, now, draws)  # For each observation.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxchaos as jc
        >>> @jc.component
        ... class UniformRandom(jc.Agent):
        ...     def draws(self, spec):
        ...         return 1
        ...
        ...     def init(self, weights, spec):
        ...         return jnp.int32(spec.actions)
        ...
        ...     def step(self, weights, state, now, draws):
        ...         return state, jnp.int32(draws[0] * state), True
        >>> int(UniformRandom().init(None, jc.Spec(actions=4, states=9)))
        4
    """

    def draws(self, spec: Spec) -> int:
        """Return the number of uniform random samples that `step` needs.

        Args:
            spec: The task's specification.

        Returns:
            The length of the `draws` argument of `step`, as a Python integer. It is 0 by default.
        """
        return 0

    def build(self, key: Array, spec: Spec) -> PyTree:
        """Create the fixed weights. In a sweep, runs with the same seed can share them.

        Args:
            key: A PRNG key derived from the run's seed.
            spec: The task's specification.

        Returns:
            A pytree of arrays that never changes during the run. It is None by default.
        """
        return None

    @abstractmethod
    def init(self, weights: PyTree, spec: Spec) -> PyTree:
        """Create the state before any learning.

        Args:
            weights: The result of `build`.
            spec: The task's specification.

        Returns:
            A pytree of arrays, whose structure, shapes and dtypes `step` and `update` preserve.
        """

    @abstractmethod
    def step(
        self, weights: PyTree, state: PyTree, now: TimeStep, draws: Array
    ) -> tuple[PyTree, Array, Array]:
        """Learn from the previous action, and select the next one.

        It is called once for each observation, including the first and the last of an episode. The
        action selected for the last observation is discarded.

        Args:
            weights: The result of `build`.
            state: The current state.
            now: The observation, the reward and the flags. If `now.learn` is false, the learned
                parameters must not change.
            draws: Samples uniform on [0, 1), of shape (self.draws(spec),).

        Returns:
            A tuple `(state, action, is_finite)`. `action` is an integer scalar from 0 to
                `spec.actions - 1` or, for a `Box`, has shape (len(spec.actions),). `is_finite` is
                a boolean scalar, such as whether the outputs and the TD error are finite. If it is
                false, the run stops as diverged.
        """

    def update(self, weights: PyTree, state: PyTree, turn: Array) -> PyTree:
        """Do periodic learning that is too expensive for `step`, such as a refit.

        It is called after every 128 loop iterations of training, where an iteration is a step or a
        reset. In `step`, a batch of runs would execute such work at every step, even under a
        `lax.cond`.

        Args:
            weights: The result of `build`.
            state: The current state.
            turn: The number of iterations so far, an int32 scalar. It is not batched under `vmap`,
                so a `lax.cond` on it does skip work.

        Returns:
            The new state. By default it is `state`.
        """
        return state

    def signals(self, state: PyTree) -> dict[str, Array]:
        """Return diagnostics for `replay` and `trace` to record.

        Args:
            state: The state in which an action was selected.

        Returns:
            Arrays of fixed shapes, by name. The plots use "outputs" and "probabilities", of shape
                (actions,), and "activity", of shape (units,). There are none by default.
        """
        return {}

    def check(self, spec: Spec) -> None:
        """Reject a task that this agent does not support. The agent's fields may be tracers.

        Args:
            spec: The task's specification.

        Raises:
            ValueError: If the task is not supported. By default every task is.
        """
        return

    def faults(self, weights: PyTree) -> dict[str, Array]:
        """Return error flags for `build`, which runs under `jit` and so cannot raise on values.

        Args:
            weights: The result of `build`.

        Returns:
            A mapping from each possible error message to a boolean scalar: whether it applies. By
                default it holds the flags of any reservoir in `weights`.
        """
        flags: dict[str, Array] = {}
        for node in jax.tree.leaves(weights, is_leaf=lambda x: isinstance(x, HasErrorFlags)):
            for message, flag in node.faults().items() if isinstance(node, HasErrorFlags) else ():
                flags[message] = flag | flags.get(message, False)
        return flags


class Task(ABC):
    """The base class of environments.

    Subclass it, decorate the subclass with `component`, and implement `spec`, `reset` and `step`.
    Every method must be a pure function that JAX can trace. The training loop handles resets and
    the time limit, so a task never resets itself and need not count steps.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxchaos as jc
        >>> @jc.component
        ... class Corridor(jc.Task):
        ...     length: int = 5
        ...
        ...     @property
        ...     def spec(self):
        ...         return jc.Spec(actions=2, states=self.length + 1, max_steps=50)
        ...
        ...     def reset(self, draws):
        ...         return jnp.int32(0)
        ...
        ...     def step(self, state, action, draws):
        ...         state = state + action
        ...         return state, -1.0, state == self.length
        >>> Corridor().step(4, 1, None)
        (5, -1.0, True)
    """

    @property
    @abstractmethod
    def spec(self) -> Spec:
        """The action and observation spaces, the time limit and the numbers of random samples."""

    @abstractmethod
    def reset(self, draws: Array) -> PyTree:
        """Sample the initial state of an episode.

        It is evaluated at every loop iteration, and its result is usually discarded. If it is
        expensive, select from a pool of states that a `derived` property computes.

        Args:
            draws: Samples uniform on [0, 1), of shape (spec.reset_draws,).

        Returns:
            The state: a pytree of arrays with fixed shapes.
        """

    @abstractmethod
    def step(self, state: PyTree, action: Array, draws: Array) -> tuple[PyTree, Array, Array]:
        """Apply one action.

        Args:
            state: The current state.
            action: An integer scalar or, for a `Box`, shape (len(spec.actions),), already clipped
                to the bounds.
            draws: Samples uniform on [0, 1), of shape (spec.step_draws,).

        Returns:
            A tuple `(next_state, reward, terminal)`. `next_state` has the structure and shapes of
                `state`, `reward` is a scalar, and `terminal` is a boolean scalar that ignores the
                time limit.
        """

    def observe(self, state: PyTree) -> Array:
        """Return the agent's observation of a state.

        Args:
            state: A result of `reset` or `step`.

        Returns:
            An integer scalar from 0 to `spec.states - 1`, or shape (spec.features,). By default it
                is `state` itself.
        """
        return state

    @property
    def action_names(self) -> tuple[str, ...]:
        """The name of each action, which recordings carry to the plots. It is empty by default."""
        return ()

    def prepare(self) -> "Task":
        """Do the precomputation for a run. Call it before calling `reset` or `step` yourself.

        Returns:
            A copy in which the `derived` properties are cached, in nested tasks too.
        """
        return map_subcomponents(lambda task: task.prepare(), precompute_properties(self), Task)

    def at(self, clock: Clock) -> "Task":
        """Return the version of a prepared, non-stationary task that applies at a given time.

        Args:
            clock: The training time. Its fields may be tracers.

        Returns:
            A task with the same `spec`. By default it is this task, with `at` applied to any
                nested tasks.
        """
        return map_subcomponents(lambda task: task.at(clock), self, Task)

    def changes(self, unit: str, until: int) -> set[int]:
        """Return the change points of a prepared, non-stationary task.

        Args:
            unit: "episodes" or "steps".
            until: The exclusive upper bound, in `unit`.

        Returns:
            The counts of `unit` after which the task changes. By default they are those of any
                nested tasks.
        """
        counts: set[int] = set()
        map_subcomponents(lambda task: counts.update(task.changes(unit, until)), self, Task)
        return counts

    def signals(self, state: PyTree) -> dict[str, Array]:
        """Return diagnostics for `replay` and `trace` to record, in addition to the observation.

        Args:
            state: A result of `reset` or `step`.

        Returns:
            Arrays of fixed shapes, by name. There are none by default.
        """
        return {}

    def faults(self, state: PyTree) -> dict[str, Array]:
        """Return error flags for invalid states. A run stops when one is true.

        Args:
            state: A result of `reset` or `step`.

        Returns:
            A mapping from each possible error message to a boolean scalar: whether it applies.
                There are none by default.
        """
        return {}

    def describe_fault(self, message: str) -> str:
        """Add values that were unknown during tracing to an error message, before it is raised.

        Args:
            message: A key of the result of `faults`.

        Returns:
            The message to raise. By default it is `message`.
        """
        return message


class Step(NamedTuple):
    """The input of a probe at each loop iteration: a transition, or a reset.

    Attributes:
        agent: The agent.
        weights: The agent's fixed weights.
        env: The prepared task, in the version that applies at this time.
        agent_state: The agent's state when it had selected `action`.
        env_state: The task's state before `action`.
        action: The action: an integer scalar or, for a `Box`, shape (action_size,).
        next_agent_state: The agent's state after it has processed `now`.
        next_env_state: The task's state after `action`, or after the reset.
        now: The `TimeStep` that the agent received for the outcome.
        moved: A boolean scalar, true for a valid transition. It is false for a reset, and for
            padding after the budget has elapsed.
        ended: A boolean scalar, true if the transition ended its episode, by termination or by the
            time limit.
        length: The number of steps of the episode so far, an int32 scalar.
        episode_return: The undiscounted return of the episode so far, a scalar.
        slot: The record index, an int32 scalar: the index of the episode or, under a budget of
            steps, of the window.

    Examples:
        A function of a `Step` in `record` is averaged over each episode's transitions.

        >>> import jaxchaos as jc
        >>> def is_penalized(step: jc.Step):
        ...     return step.now.reward < 0
        >>> jc.Mean(is_penalized)
        Mean(function=is_penalized)
    """

    agent: Agent
    weights: PyTree
    env: Task
    agent_state: PyTree
    env_state: PyTree
    action: Array
    next_agent_state: PyTree
    next_env_state: PyTree
    now: TimeStep
    moved: Array
    ended: Array
    length: Array
    episode_return: Array
    slot: Array


class Probe(ABC):
    """The base class of metrics: a fold over a run's steps, with one value per episode or window.

    Subclass it, decorate the subclass with `component`, implement `init` and `update`, and pass an
    instance in the `record` argument of `train` or `sweep`. For a mean over steps, `Average` is
    simpler. A probe whose values are not scalars names their axes in the class attribute `dims`, a
    tuple of strings.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxchaos as jc
        >>> @jc.component
        ... class MaxReward(jc.Probe):
        ...     def init(self, step, slots):
        ...         return jnp.full(slots, -jnp.inf)
        ...
        ...     def update(self, record, step):
        ...         reward = jnp.where(step.moved, step.now.reward, -jnp.inf)
        ...         return record.at[step.slot].max(reward)
        >>> MaxReward().init(None, slots=20).shape
        (20,)
    """

    dims: tuple[str, ...] = ()

    @abstractmethod
    def init(self, step: Step, slots: int) -> PyTree:
        """Create the empty accumulator.

        Args:
            step: A placeholder, of which only the shapes and dtypes are meaningful.
            slots: The number of episodes or, under a budget of steps, of windows.

        Returns:
            A pytree of arrays, whose structure, shapes and dtypes `update` preserves.
        """

    @abstractmethod
    def update(self, record: PyTree, step: Step) -> PyTree:
        """Accumulate one loop iteration.

        Args:
            record: The accumulator.
            step: The iteration, which belongs to the index `step.slot`. It is a transition only if
                `step.moved` is true.

        Returns:
            The new accumulator.
        """

    def result(self, record: PyTree) -> Array:
        """Compute the values from the final accumulator.

        Args:
            record: The accumulator after the last iteration.

        Returns:
            An array of shape (slots, ...), with one further axis for each name in `dims`. By
                default it is `record` itself.
        """
        return record
