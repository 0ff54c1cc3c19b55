"""A replay buffer of trajectory segments, and the schedule on which a model is refitted to it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxchaos.backend.batching import reduce_max_over_batch, tree_where
from jaxchaos.backend.jobs import CHUNK_LENGTH
from jaxchaos.core.interfaces import PyTree, TimeStep
from jaxchaos.learning.normalization import RewardStatistics

SEGMENT_LENGTH = CHUNK_LENGTH  # The number of steps between two calls of `Agent.update`.
BLOCK_SIZE = 8  # Segments are read this many at a time, which fits the CPU cache.
FIBONACCI_HASH_MULTIPLIER = 2654435769  # 2^32 divided by the golden ratio.
REFITS_PER_BUFFER = 32  # Refits per buffer size of new data, so the cost per step is constant.
BLOCKS_PER_REFIT = 8  # A refit on a smaller buffer is iterated until it has read this many blocks,
MAX_ITERATIONS = 4  # but at most this many times.


class Transition(NamedTuple):
    """A time step and the transition into it.

    With leading axes it is a segment of `SEGMENT_LENGTH + 1` steps, or a batch of segments. The
    first step of a segment repeats the last of the previous one.
    """

    observation: Array
    features: Array  # Stored in float16, since they take most of the memory of a run.
    action: Array  # The action that led to this step.
    reward: Array
    is_first: Array
    is_terminal: Array
    is_valid: Array  # False after a reset, for padding, and for an outlying reward.

    @classmethod
    def from_timestep(cls, step: TimeStep, features: Array, action: Array) -> "Transition":
        reward = jnp.where(step.learn, step.reward, 0)
        return cls(
            step.observation, features, action, reward, step.first, step.terminal, step.learn
        )

    @property
    def float_features(self) -> Array:
        return self.features.astype(float)

    def get_action_mask(self, action_count: int) -> Array:
        """Return the one-hot discrete action of the valid transition out of each step, or zeros.

        The shape is (action_count, ..., steps).
        """
        actions = jnp.arange(action_count).reshape(-1, *[1] * self.action.ndim)
        is_taken = (self.action[None] == actions) & self.is_valid[None]
        return shift_to_next_step(is_taken).astype(float)


def shift_to_next_step(values: Array) -> Array:
    """Return `values[..., t + 1]` at each index `t`, and zero at the last."""
    return jnp.concatenate([values[..., 1:], jnp.zeros_like(values[..., :1])], -1)


class ReplayBuffer(NamedTuple):
    """A fixed-capacity store of trajectory segments, whose rewards are free of outliers.

    Examples:
        >>> steps = jnp.arange(300)
        >>> buffer = ReplayBuffer.from_arrays(steps, -steps, jnp.ones(300), steps % 100 == 0)
        >>> int(buffer.size), int(buffer.count_transitions())
        (3, 297)
    """

    segments: Transition  # (capacity, SEGMENT_LENGTH + 1, ...)
    commit_count: Array  # The number of segments committed, including evicted ones.
    open_segment: Transition  # The steps since the last commit, up to `last_index`.
    last_index: Array
    reward_statistics: RewardStatistics

    @classmethod
    def create_empty(
        cls, observation: Array, action: Array, feature_count: int, megabytes: int
    ) -> "ReplayBuffer":
        """Create a buffer for steps with the shapes and dtypes of `observation` and `action`.

        It has as many blocks as fit in `megabytes`, and at least one.
        """
        features, flags = jnp.zeros(feature_count, jnp.float16), [jnp.bool(False)] * 3
        step = Transition(observation, features, action, jnp.zeros(()), *flags)
        segment = _stack_zeros(step, SEGMENT_LENGTH + 1)
        block_count = max(megabytes * 10**6 // (BLOCK_SIZE * sum(x.nbytes for x in segment)), 1)
        segments = _stack_zeros(segment, BLOCK_SIZE * block_count)
        return cls(segments, jnp.int32(0), segment, jnp.int32(0), RewardStatistics.create_empty())

    @classmethod
    def from_arrays(
        cls,
        observations: Array,
        actions: Array,
        rewards: Array,
        is_first: Array,
        is_terminal: Array | bool = False,
        feature_count: int = 0,
    ) -> "ReplayBuffer":
        """Load a log of concatenated trajectories into a buffer that is just large enough.

        Args:
            observations: Shape (steps, ...).
            actions: Shape (steps, ...). `actions[t]` is applied after `observations[t]`. The last
                action of a trajectory is ignored.
            rewards: Shape (steps,). `rewards[t]` is the reward for `actions[t]`.
            is_first: Shape (steps,), true where a trajectory starts.
            is_terminal: Shape (steps,) or (), true where the observed state is terminal.
            feature_count: The number of features. They are zero until `update_features`.
        """
        step_count = len(observations)
        is_first = jnp.asarray(is_first, bool).at[0].set(True)
        is_terminal = jnp.broadcast_to(is_terminal, step_count)
        rewards = jnp.where(is_first, 0, jnp.roll(jnp.asarray(rewards, float), 1))
        statistics, _ = lax.scan(
            lambda statistics, step: (statistics.add_reward(*step), None),
            RewardStatistics.create_empty(),
            (rewards, is_terminal, ~is_first),
        )
        log = Transition(
            observation=jnp.asarray(observations),
            features=jnp.zeros((step_count, feature_count), jnp.float16),
            action=jnp.roll(actions, 1, 0),
            reward=statistics.clip_rewards(rewards),
            is_first=is_first,
            is_terminal=is_terminal,
            is_valid=~is_first & ~statistics.is_outlier(rewards),
        )
        size = max(-(-(step_count - 1) // SEGMENT_LENGTH), 1)
        starts = SEGMENT_LENGTH * jnp.arange(size + -size % BLOCK_SIZE)
        indices = starts[:, None] + jnp.arange(SEGMENT_LENGTH + 1)[None]
        segments = jax.tree.map(lambda x: jnp.take(x, indices, 0, fill_value=0), log)
        segments = segments._replace(is_valid=segments.is_valid.at[:, 0].set(False))
        open_segment = jax.tree.map(lambda x: jnp.zeros_like(x[0]), segments)
        return cls(segments, jnp.int32(size), open_segment, jnp.int32(0), statistics)

    @property
    def capacity(self) -> int:
        return len(self.segments.is_valid)

    @property
    def size(self) -> Array:
        """The number of stored segments."""
        return jnp.minimum(self.commit_count, self.capacity)

    @property
    def block_count(self) -> Array:
        return -(-self.size // BLOCK_SIZE)

    def count_transitions(self) -> Array:
        return self.segments.is_valid.sum()

    def add_transition(self, transition: Transition) -> "ReplayBuffer":
        """Append a step to the open segment. It overwrites a last step that no transition uses.

        A transition whose reward is an outlier is stored as invalid. Its action then still counts
        as untried there, so exploration repeats it, which confirms a genuine reward.
        """
        reward, is_valid = transition.reward, transition.is_valid
        statistics = self.reward_statistics.add_reward(reward, transition.is_terminal, is_valid)
        should_advance = is_valid | self.open_segment.is_valid[self.last_index]
        index = jnp.minimum(self.last_index + should_advance, SEGMENT_LENGTH)
        stored = transition._replace(
            features=transition.features.astype(jnp.float16),
            reward=statistics.clip_rewards(reward),
            is_valid=is_valid & (self.last_index < SEGMENT_LENGTH) & ~statistics.is_outlier(reward),
        )
        segment = _write_rows(self.open_segment, index, stored)
        return self._replace(open_segment=segment, last_index=index, reward_statistics=statistics)

    def commit_segment(self) -> "ReplayBuffer":
        """Store the open segment, and open a new one at its last step."""
        index = get_write_index(self.commit_count, self.capacity)
        segments = _write_rows(self.segments, index, self.open_segment)
        segment = _write_rows(
            self.open_segment, 0, _read_rows(self.open_segment, self.last_index, 1)
        )
        return self._replace(
            # A reward may be identified as an outlier only after it was stored.
            segments=segments._replace(reward=self.reward_statistics.clip_rewards(segments.reward)),
            commit_count=self.commit_count + 1,
            open_segment=segment._replace(is_valid=jnp.zeros_like(segment.is_valid)),
            last_index=jnp.int32(0),
        )

    def clear_if(self, condition: Array) -> "ReplayBuffer":
        """Invalidate every transition if `condition` is true."""
        segments, open_segment = (
            x._replace(is_valid=x.is_valid & ~condition) for x in (self.segments, self.open_segment)
        )
        return self._replace(segments=segments, open_segment=open_segment)

    def sum_over_blocks(self, block_fn: Callable[[Transition], PyTree], initial: PyTree) -> PyTree:
        """Return `initial` plus the sum of `block_fn` over blocks of `BLOCK_SIZE` segments."""

        def add_block(index: Array, sums: PyTree) -> PyTree:
            block = _read_rows(self.segments, index * BLOCK_SIZE, BLOCK_SIZE)
            return jax.tree.map(jnp.add, sums, block_fn(block))

        return lax.fori_loop(0, self.block_count, add_block, initial)

    def update_features(
        self,
        condition: Array,
        feature_fn: Callable[[Transition], Array] | None,
        accumulate_fn: Callable[[PyTree, Transition, Transition], PyTree],
        initial: PyTree,
    ) -> tuple["ReplayBuffer", PyTree]:
        """Replace the stored features, and fold over the blocks in the same pass.

        Args:
            condition: If false, the buffer and `initial` are returned at no cost.
            feature_fn: Maps a segment to its new features, with shape (steps, features). With
                None the features stay.
            accumulate_fn: Maps the accumulator, a block with its old features and the same block
                with its new features to the next accumulator.
            initial: The first accumulator.
        """
        block_count = self.block_count * condition

        def update_block(index: Array, carry: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
            features, accumulator = carry
            start, is_active = index * BLOCK_SIZE, index < block_count
            old = _read_rows(self.segments._replace(features=features), start, BLOCK_SIZE)
            new = old
            if feature_fn:
                new = old._replace(features=jax.vmap(feature_fn)(old).astype(features.dtype))
            accumulator = tree_where(is_active, accumulate_fn(accumulator, old, new), accumulator)
            if not feature_fn:
                return features, accumulator
            rows = jnp.where(is_active, new.features, old.features)
            # Without the barrier between the read and the write, XLA copies the buffer.
            features, rows, accumulator = lax.optimization_barrier((features, rows, accumulator))
            return _write_rows(features, start, rows), accumulator

        # With a batched trip count, the loop would copy the buffer at every block.
        features, accumulator = lax.fori_loop(
            0, reduce_max_over_batch(block_count), update_block, (self.segments.features, initial)
        )
        return self._replace(segments=self.segments._replace(features=features)), accumulator


class RefitSchedule(NamedTuple):
    """When to refit a model to a buffer, and when to recompute its sufficient statistics first.

    Between recomputations a learner only adds to its statistics, so they include evicted segments.
    `RefitSchedule(buffer.commit_count)` is due at once.
    """

    next_recompute: Array  # In committed segments.

    def advance(self, buffer: ReplayBuffer, growth_rate: float) -> "RefitSchedule":
        """Return the schedule that applies after the next commit to `buffer`.

        The interval between recomputations is `growth_rate` times the commit count, until that
        count reaches twice the capacity.
        """
        interval = growth_rate * jnp.minimum(buffer.commit_count, 2 * buffer.capacity)
        next_recompute = buffer.commit_count + jnp.maximum(interval.astype(jnp.int32), 1)
        return tree_where(self.is_recompute_due(buffer), RefitSchedule(next_recompute), self)

    def is_recompute_due(self, buffer: ReplayBuffer) -> Array:
        return buffer.commit_count == self.next_recompute

    def is_refit_due(self, buffer: ReplayBuffer) -> Array:
        interval = jnp.maximum(buffer.size // REFITS_PER_BUFFER, 1)
        return self.is_recompute_due(buffer) | (buffer.commit_count % interval == 0)

    def count_iterations(self, buffer: ReplayBuffer) -> Array:
        """Return the number of passes over `buffer` in one refit."""
        return jnp.clip(BLOCKS_PER_REFIT // buffer.block_count, 1, MAX_ITERATIONS)


def get_write_index(commit_count: Array, capacity: int) -> Array:
    """Return the index at which the next segment is stored.

    A full buffer overwrites high indices often and low ones rarely. It therefore holds data of all
    ages, and retains the failures of early training for longest.

    Examples:
        >>> get_write_index(jnp.arange(12), 8).tolist()
        [0, 1, 2, 3, 4, 5, 6, 7, 0, 5, 7, 2]
    """
    hashed = commit_count.astype(jnp.uint32) * jnp.uint32(FIBONACCI_HASH_MULTIPLIER)
    offset = (capacity * (hashed.astype(float) / 2.0**32) ** 2).astype(jnp.int32)
    return jnp.where(commit_count < capacity, commit_count, jnp.maximum(capacity - 1 - offset, 0))


def _stack_zeros(tree: PyTree, length: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((length, *x.shape), x.dtype), tree)


def _read_rows(tree: PyTree, start: Array, length: int) -> PyTree:
    return jax.tree.map(
        lambda x: lax.dynamic_slice_in_dim(x, start, length, allow_negative_indices=False), tree
    )


def _write_rows(tree: PyTree, start: Array | int, rows: PyTree) -> PyTree:
    """Write one row, or several, from index `start`."""
    return jax.tree.map(
        lambda x, new: lax.dynamic_update_index_in_dim(
            x, new, start, 0, allow_negative_indices=False
        ),
        tree,
        rows,
    )
