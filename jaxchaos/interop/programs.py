"""A task's `reset` and `step` as compiled programs with NumPy inputs and outputs.

Each buffer adds microseconds to a call, so the task and its state are packed, and a call transfers
one vector in each direction. Its elements are words: integers as wide as JAX's default float, some
of which hold the bits of a float. The input is `(*Counts, *action)`, and the output is
`_Outputs.words`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxchaos.backend import threefry
from jaxchaos.backend.batching import apply_if_any, tree_where
from jaxchaos.backend.kernels import compile_as_single_kernel
from jaxchaos.backend.packing import PackedTree
from jaxchaos.backend.tracing import Program, call_compiled, ensure_fresh_traces
from jaxchaos.core.interfaces import Clock, PyTree, Task
from jaxchaos.training import contract
from jaxchaos.training.loop import compute_status
from jaxchaos.training.seeds import check_key

MAX_COUNT = 2**31 - 1
_MAX_SIGNAL_SIZE = 4096  # In elements. A larger signal is neither computed nor transferred.


class Counts(NamedTuple):
    """The integer inputs, up to `MAX_COUNT`. The last three determine the random samples."""

    step: Any  # The task's `Clock`.
    episode: Any
    call_index: Any  # 0 for the reset of an episode, and n for its nth step.
    seed_high: Any  # The two words of the episode's PRNG key.
    seed_low: Any


class Outcome(NamedTuple):
    """The result of a reset or a step. `state` is the list of the packed state's leaves."""

    state: list[Array]
    observation: Any
    reward: float
    is_terminal: bool
    signals: dict[str, Any]


class TaskPrograms:
    """The compiled `reset` and `step` of `task`. The caller holds the state and the counts."""

    def __init__(self, task: Task) -> None:
        self._task, self._float_dtype = task, jnp.result_type(float)
        action_size = len(task.spec.box or ()) or 1
        # Each call overwrites this vector, and waits for its result. Views are faster than NumPy.
        self._words = words = np.zeros(len(Counts._fields) + action_size, jnp.result_type(int))
        action = words[len(Counts._fields) :]
        self._counts_view = words.data
        self._action_view = (action.view(self._float_dtype) if task.spec.box else action).data
        # As NumPy arrays, the task's leaves do not commit the programs to their device.
        self._packed_task = call_compiled(_prepare_packed, jax.device_get(task))
        with ensure_fresh_traces(task):
            self._reset_program = Program(_reset_packed, self._packed_task, words)
            state, outputs = self._reset_program.shapes
            self._step_program = Program(_step_kernel, self._packed_task, state, words)
        self._task_leaves = jax.tree.leaves(self._packed_task)
        self._layout, self._signal_names = outputs.layout, outputs.signal_names
        self._fault_messages = outputs.fault_messages

    @functools.cached_property
    def prepared_task(self) -> Task:
        return jax.device_put(jax.device_get(self._packed_task).tree)

    def reset(self, counts: Sequence[int]) -> Outcome:
        """Start an episode. `counts` has the fields of `Counts`. A fault raises `ValueError`."""
        return self._run_program(self._reset_program, [], counts)

    def step(self, state: list[Array], action: list[Any], counts: Sequence[int]) -> Outcome:
        """Apply the valid action whose elements are `action`. A fault raises `ValueError`."""
        for index, value in enumerate(action):
            self._action_view[index] = value
        return self._run_program(self._step_program, state, counts)

    def _run_program(self, program: Program, state: list[Array], counts: Sequence[int]) -> Outcome:
        for index, count in enumerate(counts):
            self._counts_view[index] = count if count < MAX_COUNT else MAX_COUNT
        *state, outputs = program.call_flat(*self._task_leaves, *state, self._words)
        fault_index, observation, reward, is_terminal, *values = self._read_fields(outputs)
        if fault_index >= 0:
            raise ValueError(self._task.describe_fault(self._fault_messages[fault_index]))
        signals = dict(zip(self._signal_names, values, strict=True))
        return Outcome(state, observation, reward, is_terminal, signals)

    def _read_fields(self, outputs: Array) -> list[Any]:
        """Return each field of `_Outputs.words` as a new array or, if a scalar, a Python number."""
        integers, fields = np.asarray(outputs), list[Any]()
        floats = integers.view(self._float_dtype)
        for start, stop, dtype, shape in self._layout:
            words = floats if dtype.kind == "f" else integers
            if shape:
                array = words[start:stop].astype(dtype)
                fields.append(array.reshape(shape) if len(shape) > 1 else array)
            else:
                fields.append(bool(words.item(start)) if dtype.kind == "b" else words.item(start))
        return fields


def get_task_version(task: Task, step_count: Any, episode_count: Any) -> Task:
    """Return the version of the prepared `task` at these counts. `Clock.progress` is always 0."""
    return task.at(Clock(jnp.int32(step_count), jnp.int32(episode_count), jnp.zeros(())))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Outputs:
    """The index of the first fault or -1, the observation, the reward, the terminal flag and the
    signals, as one vector of words. `layout` has the start, stop, dtype and shape of each."""

    words: Any
    layout: tuple[Any, ...] = dataclasses.field(metadata={"static": True})
    signal_names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    fault_messages: tuple[str, ...] = dataclasses.field(metadata={"static": True})


def _prepare_packed(task: Task) -> PackedTree:
    return PackedTree.pack(task.prepare())


def _unpack_inputs(task: PackedTree, words: Array) -> tuple[Task, Array, Array]:
    """Return the current version of the task, the key of this call, and the action's words."""
    counts = Counts(*words[: len(Counts._fields)].astype(jnp.int32))
    key_data = jnp.stack([counts.seed_high, counts.seed_low]).astype(jnp.uint32)
    key = threefry.fold_in(check_key(key_data), counts.call_index)
    return get_task_version(task.tree, counts.step, counts.episode), key, words[len(counts) :]


def _reset_packed(task: PackedTree, words: Array) -> tuple[PackedTree, _Outputs]:
    env, key, _ = _unpack_inputs(task, words)
    draws = threefry.sample_uniform(key, env.spec.reset_draws)
    state = contract.call_method(env, "reset", env.spec, draws)
    # As in the training loop, each leaf has the promoted dtype of the results of reset and step.
    step_inputs = env.spec.make_zero_action(), jnp.zeros(env.spec.step_draws)
    stepped = jax.eval_shape(lambda x: contract.step_env(env, x, *step_inputs)[0], state)
    state = tree_where(jnp.bool(True), state, jax.tree.map(jnp.zeros_like, stepped))
    return PackedTree.pack(state), _pack_outputs(env, state, jnp.zeros(()), jnp.bool(False))


def _step_packed(task: PackedTree, state: PackedTree, words: Array) -> tuple[PackedTree, _Outputs]:
    """Call `_step_task` inside a loop of one iteration, which JAX 0.12 compiles as one kernel."""
    outputs = jax.tree.map(jnp.zeros_like, jax.eval_shape(_step_task, task, state, words)[1])
    return apply_if_any(
        lambda carry: _step_task(task, carry[0], words), (state, outputs), words[0] >= 0
    )


def _step_task(task: PackedTree, state: PackedTree, words: Array) -> tuple[PackedTree, _Outputs]:
    env, key, action_words = _unpack_inputs(task, words)
    if box := env.spec.box:
        action = lax.bitcast_convert_type(action_words, jnp.result_type(float))
        action = jnp.clip(action, box.low, box.high)
    else:
        action = jnp.int32(action_words[0])
    draws = threefry.sample_uniform(key, env.spec.step_draws)
    next_state, reward, is_terminal = contract.step_env(env, state.tree, action, draws)
    next_state = jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), next_state, state.tree)
    return PackedTree.pack(next_state), _pack_outputs(env, next_state, reward, is_terminal)


_step_kernel = compile_as_single_kernel(_step_packed, cache_trace=False)


def _pack_outputs(env: Task, state: PyTree, reward: Array, is_terminal: Array) -> _Outputs:
    observation, flags = contract.observe(env, state), dict(env.faults(state))
    if state_count := env.spec.states:
        message = f"the task returned a state outside 0 to {state_count - 1}"
        flags[message] = (observation < 0) | (observation >= state_count)
    flags["the task returned an observation that is not finite"] = ~jnp.isfinite(observation).all()
    flags["the task returned a reward that is not finite"] = ~jnp.isfinite(reward)
    signals = {name: jnp.asarray(value) for name, value in env.signals(state).items()}
    signals = {name: value for name, value in signals.items() if _is_transferable(value)}
    fault_index = compute_status(flags, first_code=0, default=-1)
    values = fault_index, observation, reward, is_terminal, *signals.values()
    stops = itertools.accumulate(value.size for value in values)
    return _Outputs(
        words=jnp.concatenate([_convert_to_words(value).ravel() for value in values]),
        layout=tuple(
            (stop - x.size, stop, x.dtype, x.shape) for x, stop in zip(values, stops, strict=True)
        ),
        signal_names=tuple(signals),
        fault_messages=tuple(flags),
    )


def _is_transferable(signal: Array) -> bool:
    return signal.size <= _MAX_SIGNAL_SIZE and getattr(signal.dtype, "kind", "V") in "fiub"


def _convert_to_words(value: Array) -> Array:
    if value.dtype.kind == "f":
        return lax.bitcast_convert_type(value.astype(float), jnp.result_type(int))
    return value.astype(int)
