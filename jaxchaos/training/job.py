"""A single run as a job for `backend.jobs`, and the validation of its arguments."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxchaos.backend.leaves import count_bytes
from jaxchaos.backend.platforms import get_local_devices
from jaxchaos.core.components import component
from jaxchaos.core.interfaces import Agent, PyTree, Spec, Task
from jaxchaos.core.resources import require_memory
from jaxchaos.training.budget import Budget
from jaxchaos.training.chunks import Setup
from jaxchaos.training.contract import check_pair
from jaxchaos.training.loop import Carry, Loop
from jaxchaos.training.probes import as_probes
from jaxchaos.training.run import DIVERGED, HEALTHY, Run
from jaxchaos.training.seeds import check_key


@component
class TrainingJob:
    """The inputs of a run. The last three fields come from the run that it resumes, if any."""

    loop: Loop
    key: Any
    weights: PyTree = None
    agent_state: PyTree = None
    status: Any = HEALTHY

    @classmethod
    def from_arguments(
        cls,
        agent: Agent,
        env: Task,
        key: Array,
        budget: Budget,
        record: Any = None,
        start: Run | None = None,
        **loop_options: Any,
    ) -> "TrainingJob":
        """Validate the arguments of `train` and return their job."""
        check_pair(agent, env)
        key, probes = check_key(key), as_probes(record, budget)
        if start is None:
            return cls(Loop(agent, env, budget, probes, None, **loop_options), key)
        _require_resumable(agent, env, start)
        loop = Loop(agent, env, budget, probes, start.trained, **loop_options)
        return cls(loop, key, start.weights, start.agent_state, start.status)

    def start(self) -> tuple[Setup, Carry]:
        env, weights = self.loop.env.prepare(), self.loop.build(self.key, self.weights)
        carry = self.loop.start(env, weights, self.agent_state)
        require_memory(
            count_bytes(weights) + 2 * count_bytes(carry),  # XLA may copy the carry once.
            "one run",
            "use fewer states, units, episodes or records",
            get_local_devices()[0],
        )
        # Fault codes are specific to an agent and task, so resuming a failed run gives DIVERGED.
        status = jnp.maximum(carry.status, jnp.minimum(self.status, DIVERGED))
        return Setup(self.loop, env, self.key, weights), carry._replace(status=status)


def require_unbatched_run(name: str, run: Any) -> None:
    if not isinstance(run, Run):
        raise TypeError(f"{name} must be a Run, as train returns, not {run!r}")
    if jnp.ndim(run.status):
        raise ValueError(
            f"{name} is a batch of runs: select one with jax.tree.map(lambda x: x[0], {name})"
        )


def _require_resumable(agent: Agent, env: Task, start: Run) -> None:
    require_unbatched_run("start", start)
    new_sizes, old_sizes = _format_sizes(env.spec), _format_sizes(start.env.spec)
    if old_sizes != new_sizes:
        raise ValueError(f"the agent was trained on {old_sizes}; env has {new_sizes}")
    initial_state = jax.eval_shape(lambda: agent.init(agent.build(start.key, env.spec), env.spec))
    expected_layout, actual_layout = (
        jax.tree.flatten(jax.tree.map(jnp.shape, state))
        for state in (initial_state, start.agent_state)
    )
    if type(agent) is not type(start.agent) or expected_layout != actual_layout:
        raise ValueError(f"{agent!r} cannot resume a run of {start.agent!r}")


def _format_sizes(spec: Spec) -> str:
    inputs = f"{spec.states} states" if spec.states else f"{spec.features} features"
    return f"{inputs} and {f'{len(spec.box)} continuous' if spec.box else spec.actions} actions"
