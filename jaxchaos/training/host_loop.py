"""The training loop driven from Python, for tasks that are not written in JAX.

The caller resets and steps the task, and one compiled call runs the rest of each iteration. To
minimise transfers, the call takes the observation and one float vector,
`(is_first, reward, is_terminal, is_truncated)`, and returns one float vector,
`(status, has_episode_ended, is_finished, *action)`.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.batching import apply_if_any
from jaxchaos.backend.jobs import CHUNK_LENGTH, FlatJobState
from jaxchaos.backend.kernels import compile_as_single_kernel
from jaxchaos.backend.leaves import count_bytes
from jaxchaos.backend.packing import PackedTree
from jaxchaos.backend.tracing import Program, call_compiled, ensure_fresh_traces
from jaxchaos.core.interfaces import Spec
from jaxchaos.core.interrupts import convert_exit_to_error
from jaxchaos.envs.adapters.python_task import Simulator, find_python_task
from jaxchaos.training.chunks import Setup
from jaxchaos.training.contract import unwrap_action
from jaxchaos.training.job import TrainingJob
from jaxchaos.training.loop import Carry, EnvOutput
from jaxchaos.training.run import FIRST_FAULT, HEALTHY, Run
from jaxchaos.training.seeds import AGENT_STREAM, RESET_STREAM, sample_rows

# Before JAX 0.12 a single kernel copies the carry, which outweighs its gain above this size.
_MAX_KERNEL_CARRY_BYTES = 2**18


class HostLoop(FlatJobState):
    """A run in progress. `spec` is that of the innermost task, which the caller steps."""

    def __init__(self, job: TrainingJob, spec: Spec) -> None:
        self.loop, self._spec = job.loop, spec
        self.iteration = 0
        self._float_dtype = jnp.result_type(float)
        example_inputs = spec.make_zero_observation(), np.zeros(4, self._float_dtype)
        setup, carry, status = call_compiled(_start_packed, job)
        step = _step_kernel if count_bytes(carry) < _MAX_KERNEL_CARRY_BYTES else _step_packed
        with ensure_fresh_traces(setup):
            self._step_program = Program(step, setup, carry, *example_inputs, donate=1)
            self._update_program = Program(_update_packed, setup, carry, donate=1)
            self._finalize_program = Program(_finalize_packed, setup, carry, status)
        super().__init__(setup, carry)
        self.status, self.has_episode_ended, self.is_finished = int(status), True, False

    def run_iteration(self, observation: Any, *outcome: Any) -> Any:
        """Return the next action. `outcome` is `(reward, terminated, truncated)`, or empty after a
        reset. Invalid inputs raise `ValueError` before the state changes."""
        values = [0, *_convert_outcome(*outcome)] if outcome else [1, 0, 0, 0]
        with np.errstate(over="ignore"):
            array = _convert_observation(observation, self._spec, self._float_dtype)
            inputs = np.array(values, self._float_dtype)
        if not math.isfinite(inputs[1]):
            raise ValueError(f"the reward {outcome[0]} is not finite in {self._float_dtype}")
        if not np.isfinite(array).all():
            raise ValueError(f"the observation {observation} is not finite in {self._float_dtype}")
        outputs = np.asarray(self.update_state(self._step_program, array, inputs))
        self.iteration += 1
        self.status = int(outputs[0])
        self.has_episode_ended, self.is_finished = bool(outputs[1]), bool(outputs[2])
        if self.iteration % CHUNK_LENGTH == 0 and self.loop.has_update and not self.is_finished:
            self._leaves = self.call_program(self._update_program)
        return outputs[3:].copy() if self._spec.box else int(outputs[3])

    def read_carry(self) -> Carry:
        """Return the carry without compiling anything. Its small leaves are NumPy arrays."""
        state = self.state
        return dataclasses.replace(state, buffers=jax.tree.map(np.array, state.buffers)).tree

    def make_run(self, status: int | None = None) -> Run:
        """Return a snapshot of the run, which later iterations do not modify."""
        return self._finalize_program(self.setup, self.state, np.int32(status or self.status))


def train_on_host(
    job: TrainingJob, callback: Callable[[HostLoop], Any] = lambda host_loop: None
) -> tuple[Run, Exception | None]:
    """Run a job on a `PythonTask`, calling `callback` after each iteration.

    Returns the run and None. If the simulator raises, returns a run with a fault and the exception.
    """
    task = find_python_task(job.loop.env)
    assert task is not None
    host_loop = HostLoop(job, task.spec)
    reset_key = jax.random.fold_in(job.key, RESET_STREAM)
    seed_key = jax.random.fold_in(reset_key, sum(job.loop.start_count or ()))
    seed = int(jax.random.bits(seed_key, dtype="uint32") >> 1)
    try:
        with convert_exit_to_error(), contextlib.closing(Simulator(task, seed)) as simulator:
            while host_loop.status == HEALTHY and not host_loop.is_finished:
                if host_loop.has_episode_ended:
                    action = host_loop.run_iteration(simulator.reset())
                else:
                    action = host_loop.run_iteration(*simulator.step(action))
                callback(host_loop)
    except Exception as error:
        message = f"the simulator failed: {type(error).__name__}: {error}"
        return dataclasses.replace(host_loop.make_run(FIRST_FAULT), messages=(message,)), error
    return host_loop.make_run(), None


def _start_packed(job: TrainingJob) -> tuple[PackedTree, PackedTree, Array]:
    setup, carry = job.start()
    return PackedTree.pack(setup), PackedTree.pack(carry), carry.status


def _update_packed(setup: PackedTree, carry: PackedTree) -> PackedTree:
    unpacked = setup.tree
    return PackedTree.pack(unpacked.loop.update_agent(unpacked.weights, carry.tree))


def _finalize_packed(setup: PackedTree, carry: PackedTree, status: Array) -> Run:
    return setup.tree.finalize(carry.tree._replace(status=status))


def _step_packed(setup: PackedTree, carry: PackedTree, observation: Array, inputs: Array) -> Any:
    """Call `_step_agent` inside a loop of one iteration. XLA then fuses it as it does in `train`,
    which gives the same speed and the same rounding."""

    def body(state: tuple[PackedTree, Array]) -> tuple[PackedTree, Array]:
        next_carry, outputs = _step_agent(setup.tree, state[0].tree, observation, inputs)
        return PackedTree.pack(next_carry), outputs

    output_shape = jax.eval_shape(body, (carry, inputs))[1].shape
    return apply_if_any(body, (carry, jnp.zeros(output_shape)), inputs[0] >= 0)  # Always true.


_step_kernel = compile_as_single_kernel(_step_packed, cache_trace=False)


def _step_agent(
    setup: Setup, carry: Carry, observation: Array, inputs: Array
) -> tuple[Carry, Array]:
    loop, env = setup.loop, setup.env
    is_first, reward, is_terminal, is_truncated = inputs
    env_output = EnvOutput(observation, reward, is_terminal > 0)
    carry = carry._replace(
        episode_length=jnp.where(is_first > 0, -1, jnp.maximum(carry.episode_length, 0))
    )
    (draws,) = sample_rows(
        setup.key, AGENT_STREAM, loop.get_absolute_iteration(carry), 1, loop.get_sample_counts()[0]
    )
    carry, step = loop.step_agent(env, setup.weights, carry, env_output, draws, is_truncated > 0)
    action = unwrap_action(env, carry.action)
    flags = jnp.array([carry.status, step.ended, loop.is_finished(carry)], float)
    return loop.update_records(carry, step), jnp.append(flags, action)


def _convert_observation(observation: Any, spec: Spec, float_dtype: Any) -> np.ndarray:
    if isinstance(observation, tuple) and observation and isinstance(observation[-1], dict):
        raise ValueError("pass only the observation, without Gymnasium's info dict")
    array = np.asarray(observation)
    if spec.states:
        if array.shape or array.dtype.kind not in "iub" or not 0 <= array < spec.states:
            raise ValueError(
                f"the observation must be an integer from 0 to {spec.states - 1}, "
                f"not {observation!r}"
            )
    elif array.shape != (spec.features,) or array.dtype.kind not in "fiub":
        raise ValueError(
            f"the observation must be a vector of {spec.features} elements, "
            f"not {observation!r}, of shape {array.shape}"
        )
    return array.astype(np.int32 if spec.states else float_dtype)


def _convert_outcome(reward: Any, terminated: Any, truncated: Any) -> list[Any]:
    if (array := np.asarray(reward)).size != 1 or array.dtype.kind not in "fiub":
        raise ValueError(f"the reward must be a scalar, not {reward!r}")
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        if getattr(flag, "shape", ()) or flag not in (False, True):
            raise ValueError(f"{name} must be True or False, not {flag!r}")
    return [array.item(), bool(terminated), bool(truncated)]
