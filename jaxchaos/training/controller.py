"""A stateful interface to an agent, for a control loop written in Python."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.dependencies import find_live_inputs
from jaxchaos.backend.tracing import ensure_fresh_traces
from jaxchaos.core.interfaces import Agent, Clock, Spec, TimeStep
from jaxchaos.envs.adapters.external_task import UNLIMITED_STEPS, ControllerTask
from jaxchaos.training.budget import Budget
from jaxchaos.training.host_loop import HostLoop
from jaxchaos.training.job import TrainingJob, require_unbatched_run
from jaxchaos.training.run import DIVERGED, HEALTHY, Run
from jaxchaos.training.seeds import EVALUATION_STREAM


class Controller:
    """An agent that learns online in your own loop, with Python or NumPy inputs and outputs.

    The caller ends each episode, so `spec.max_steps` has no effect. A budget is required only by a
    schedule that depends on `Clock.progress`, such as `Linear`. Learning stops at the end of the
    budget. A call with invalid arguments leaves the agent unchanged.

    Args:
        agent: The agent to run.
        spec: The observation and action sizes, such as the `spec` of a task.
        key: A single PRNG key. Given the key, observations and rewards of a run of `train`, the
            controller selects that run's actions, up to rounding.
        episodes: The budget in episodes. If this and `steps` are None, the budget is unlimited.
        steps: The budget in steps, instead of `episodes`.
        start: A run to resume, as in `train`. None starts a new agent.
        learn: If False, the agent's learned parameters are frozen. Default: True.
        greedy: If True, exploration is disabled. Default: False.

    Raises:
        ValueError: If a schedule of `agent` requires a budget and none is given.

    Examples:
        >>> import jax
        >>> import jaxchaos as jc
        >>> spec = jc.Spec(actions=2, states=3)
        >>> controller = jc.Controller(jc.TabularQ(), spec, jax.random.key(0))
        >>> action = controller.reset(0)
        >>> action = controller.step(2, reward=1.0, terminated=True, truncated=False)
        >>> controller.run.episode_return.tolist()
        [1.0]
    """

    def __init__(
        self,
        agent: Agent,
        spec: Spec,
        key: Array,
        *,
        episodes: int | None = None,
        steps: int | None = None,
        start: Run | None = None,
        learn: bool = True,
        greedy: bool = False,
    ) -> None:
        if not isinstance(spec, Spec):
            raise TypeError(f"spec must be a Spec, such as a task's .spec, not {spec!r}")
        is_unlimited = episodes is None and steps is None
        job = TrainingJob.from_arguments(
            agent,
            ControllerTask.from_spec(spec),
            key,
            Budget(episodes, UNLIMITED_STEPS if is_unlimited else steps),
            start=start,
            learn=learn,
            greedy=greedy,
        )
        self._host_loop = HostLoop(job, spec)
        if is_unlimited and learn and _uses_progress(self._host_loop):
            raise ValueError(f"{agent!r} has a schedule over its budget: pass episodes or steps")
        self._episodes = list[tuple[int, float]]()  # The length and return of each.
        self._is_in_episode = False
        self._require_healthy()

    @classmethod
    def of(cls, run: Run, *, learn: bool = False, **options: Any) -> "Controller":
        """Create a controller from a trained run.

        Args:
            run: A single run, from `train` or `load_run`.
            learn: If False, the agent is frozen and greedy, as in `evaluate`. If True, it resumes
                learning and exploration, as in `train`. Default: False.
            **options: The constructor's `key`, `greedy`, `episodes` or `steps`.

        Returns:
            A controller that starts from the weights and state of `run`.
        """
        require_unbatched_run("run", run)
        key = run.key if learn else jax.random.fold_in(run.key, EVALUATION_STREAM)
        options = {"key": key, "greedy": not learn} | options
        return cls(run.agent, run.env.spec, start=run, learn=learn, **options)

    def reset(self, observation: Any) -> Any:
        """Start an episode. An unfinished episode is omitted from the curves.

        Args:
            observation: An integer below `spec.states`, or an array of shape `(spec.features,)`.

        Returns:
            The first action: an `int`, or for a `Box` an array of shape `(len(spec.actions),)`.

        Raises:
            ValueError: If `observation` is invalid, or the agent has diverged.
        """
        action = self._run_iteration(observation)
        self._length, self._return, self._is_in_episode = 0, 0.0, True
        return action

    def step(self, observation: Any, reward: Any, terminated: Any, truncated: Any) -> Any:
        """Report the result of the previous action, and select the next one.

        Report the last step of an episode too: the agent learns from it. Discard the action that
        this call returns.

        Args:
            observation: An integer below `spec.states`, or an array of shape `(spec.features,)`.
            reward: The scalar reward for the previous action.
            terminated: Whether the episode reached a terminal state.
            truncated: Whether the episode ended for another reason, such as a time limit. The agent
                then bootstraps from `observation`.

        Returns:
            The next action: an `int`, or for a `Box` an array of shape `(len(spec.actions),)`.

        Raises:
            ValueError: If no episode is in progress, an argument has the wrong shape or is not
                finite, or the agent has diverged.
        """
        if not self._is_in_episode:
            raise ValueError("no episode is in progress: call reset(observation) first")
        action = self._run_iteration(observation, reward, terminated, truncated)
        self._length += 1
        self._return += np.asarray(reward).item()
        if terminated or truncated:
            self._episodes.append((self._length, self._return))
            self._is_in_episode = False
        return action

    @property
    def run(self) -> Run:
        """A snapshot of the agent as a `Run`, with one record per finished episode.

        It can be saved, resumed, or passed to `evaluate` together with `env=`.
        """
        lengths, returns = map(jnp.asarray, np.array(self._episodes, float).reshape(-1, 2).T)
        return dataclasses.replace(
            self._host_loop.make_run(),
            agent=self._host_loop.loop.agent,
            episode_length=lengths,
            episode_return=returns,
        )

    def _run_iteration(self, observation: Any, *outcome: Any) -> Any:
        self._require_healthy()
        action = self._host_loop.run_iteration(observation, *outcome)
        self._require_healthy()
        return action

    def _require_healthy(self) -> None:
        if self._host_loop.status == DIVERGED:
            raise ValueError(
                f"{self._host_loop.loop.agent!r} has diverged: an output or TD error is not finite"
            )
        if self._host_loop.status != HEALTHY:
            self.run.raise_faults()


def _uses_progress(host_loop: HostLoop) -> bool:
    """Return whether the result of the agent's `step` depends on `Clock.progress`."""
    loop = host_loop.loop

    def step_agent(progress: Array) -> Any:
        carry = host_loop.state.tree
        timestep = TimeStep(
            observation=carry.observation,
            reward=carry.env_output.reward,
            first=jnp.bool(False),
            terminal=jnp.bool(False),
            learn=jnp.bool(True),
            greedy=loop.greedy,
            clock=Clock(carry.iteration, carry.iteration, progress),
        )
        draws = jnp.zeros(loop.get_sample_counts()[0])
        return loop.agent.step(host_loop.setup.tree.weights, carry.agent_state, timestep, draws)

    with ensure_fresh_traces(loop):
        return any(find_live_inputs(step_agent, 0.0))
