"""Partitioning of a configuration table into groups, and the choice of their batch layouts.

A layout never depends on the seeds or on the number of cores, so neither affects rounding.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxchaos.backend.batching import SIMD_WIDTH
from jaxchaos.backend.dependencies import find_live_inputs
from jaxchaos.backend.jobs import CompiledJob
from jaxchaos.backend.leaves import count_bytes
from jaxchaos.backend.platforms import get_local_devices
from jaxchaos.backend.tracing import get_evictable_alias
from jaxchaos.core.interfaces import Probe, PyTree
from jaxchaos.core.resources import has_avx512
from jaxchaos.envs.adapters.python_task import find_python_task
from jaxchaos.sweeps.batches import BatchJob
from jaxchaos.sweeps.layout import BatchLayout
from jaxchaos.sweeps.outcomes import Measure
from jaxchaos.sweeps.paths import AgentEnvPair, FieldPath, format_leaf_path
from jaxchaos.sweeps.tables import POINT, ConfigTable, LabeledObjects
from jaxchaos.training.budget import Budget
from jaxchaos.training.contract import call_method, check_pair
from jaxchaos.training.job import TrainingJob
from jaxchaos.training.loop import Loop
from jaxchaos.training.seeds import make_key

_MAX_CPU_BATCH_BYTES = 2**27
_WEIGHT_BYTES_PER_STEP = 50  # With fewer weight bytes per step, building the weights costs little.
_MIN_WIDE_WEIGHT_BYTES = 2**18  # With smaller weights, doubling the lanes for AVX-512 is slower.


class SweepArguments(NamedTuple):
    """The arguments of `sweep` that, together with a table, define its programs."""

    objects: LabeledObjects
    budget: Budget
    probes: dict[str, Probe]
    measure: Measure

    def make_loop(self, table: ConfigTable, row: int) -> Loop:
        check_pair(*(pair := self.objects.build_pair(table, row)))
        return Loop(*pair, self.budget, self.probes)


class Group:
    """Configurations that share a compiled program and, for each seed, their weights.

    Attributes:
        manifest_index: The index of the group's manifest in the experiment.
        entry: The group's item in the manifest's "groups": its table rows ("points"), the fields
            that differ between them ("varied") and its batch layout ("shape").
    """

    def __init__(
        self,
        arguments: SweepArguments,
        table: ConfigTable,
        manifest_index: int,
        entry: dict[str, Any],
    ) -> None:
        self.manifest_index, self.entry, self._measure = manifest_index, entry, arguments.measure
        self.rows, self.layout = np.array(entry["points"]), BatchLayout(*entry["shape"])
        is_single_run = self.layout.seed_count == self.layout.config_count == 1
        self.loop = dataclasses.replace(
            arguments.make_loop(table, entry["points"][0]),
            end_mode="stop" if is_single_run else "keep" if arguments.measure else "idle",
        )
        columns = {path: table.field_values[tuple(path.split("."))] for path in entry["varied"]}
        self._field_values = {
            path: np.array([column[row] for row in entry["points"]], float)
            for path, column in columns.items()
        }

    def make_batch(self, offset: int, config_mask: np.ndarray, seeds: Any) -> BatchJob:
        """Return a full-size batch of the configurations from `rows[offset]` on.

        A configuration always has the same index in its batch. Those that `config_mask` excludes
        are replaced with copies of an included one, so that the padding ends no later.
        """
        size = self.layout.config_count
        config_mask = np.pad(config_mask, (0, size - len(config_mask)))
        indices = offset + np.where(config_mask, np.arange(size), config_mask.argmax()).squeeze()
        return BatchJob(
            self.loop,
            {path: np.asarray(column[indices]) for path, column in self._field_values.items()},
            np.resize(np.array(seeds, np.int32), self.layout.seed_count).squeeze(),
            np.int32(len(seeds)),
            config_mask,
            self.layout,
            self._measure,
        )

    @functools.cached_property
    def compiled_job(self) -> CompiledJob:
        """The programs of every batch of this group, which are traced on first use."""
        return CompiledJob(self.make_batch(0, np.array([True]), [0]))


def check_configs(table: ConfigTable, objects: LabeledObjects) -> None:
    """Validate the configurations before anything is traced.

    On the scalar axes of a grid, only each single value and each corner is validated.
    """
    rows = np.arange(len(table))
    offset_axis_counts, is_interior = np.zeros_like(rows), np.zeros_like(rows, bool)
    for axis in (axis for axis in table.axes if axis.dim != POINT and not axis.values):
        indices = table.get_indices(axis.dim, rows)
        offset_axis_counts += indices > 0
        is_interior |= ~np.isin(indices, [np.argmin(axis.labels), np.argmax(axis.labels)])
    env, spec = None, None
    for row in rows[~(is_interior & (offset_axis_counts > 1))].tolist():
        pair = objects.build_pair(table, row)
        if pair.env is not env:
            check_pair(*pair)
            env, spec = pair.env, pair.env.spec
        pair.agent.check(spec)


def plan_groups(
    arguments: SweepArguments, table: ConfigTable, rows: list[int], paths: list[FieldPath]
) -> Iterator[dict[str, Any]]:
    """Partition `rows` into groups, and yield the manifest entry of each.

    The rows may differ in the fields `paths`. They are split recursively on the first of those
    that cannot be vectorised.
    """
    loop = arguments.make_loop(table, rows[0])
    for path in paths:
        column = table.field_values[path]
        is_numeric = all(type(column[row]) in (int, float) for row in rows)
        if not (is_numeric and _is_vectorizable(AgentEnvPair(loop.agent, loop.env), path)):
            rows_by_value = collections.defaultdict[Any, list[int]](list)
            for row in rows:
                rows_by_value[column[row]].append(row)
            for subset in rows_by_value.values():
                yield from plan_groups(arguments, table, subset, [x for x in paths if x != path])
            return
    shape = dataclasses.astuple(_choose_layout(loop, len(rows), get_local_devices()[0]))
    yield {"points": rows, "varied": sorted(map(".".join, paths)), "shape": list(shape)}


def _is_vectorizable(pair: AgentEnvPair, path: FieldPath) -> bool:
    """Return whether a field is a floating-point leaf on which the weights do not depend."""
    leaves = {
        index: np.asarray(leaf)
        for index, (leaf_path, leaf) in enumerate(jax.tree.leaves_with_path(pair))
        if format_leaf_path(leaf_path) == ".".join(path)
    }
    if not leaves or any(leaf.dtype.kind != "f" for leaf in leaves.values()):
        return False
    is_live = find_live_inputs(_build_weights, pair, 0)
    return not any(is_live[index] for index in leaves)


@jax.jit
def _build_weights(pair: AgentEnvPair, seed: int) -> PyTree:
    return call_method(pair.agent, "build", pair.env.spec, make_key(seed), pair.env.spec)


def _initialize_run(loop: Loop) -> PyTree:
    setup, carry = TrainingJob(loop, make_key(0)).start()
    return setup.weights, carry


def _choose_layout(loop: Loop, row_count: int, device: Any) -> BatchLayout:
    """Return the batch layout for a group of `row_count` configurations."""
    shapes = jax.eval_shape(get_evictable_alias(_initialize_run, loop), loop)
    weight_bytes, carry_bytes = map(count_bytes, shapes)
    # On a CPU, the dense linear algebra of an agent's `update` gains nothing from `vmap`.
    if find_python_task(loop.env) or (device.platform == "cpu" and loop.has_update):
        return BatchLayout(1, 1, 1)
    if device.platform != "cpu":
        return choose_accelerator_layout(loop, row_count, weight_bytes, carry_bytes, device)

    max_runs = max(_MAX_CPU_BATCH_BYTES // carry_bytes, 1)
    if not weight_bytes:  # A tabular step is a few operations, so a wide batch is fastest.
        lane_count = _compute_even_size(row_count, min(128, max_runs))
        # Few seeds are batched, since those that were not requested run as padding.
        return BatchLayout(min(4, max_runs) if lane_count == 1 else 1, lane_count, lane_count)

    is_wide = row_count >= 64 and weight_bytes > _MIN_WIDE_WEIGHT_BYTES and has_avx512()
    width = 2 * SIMD_WIDTH if is_wide else SIMD_WIDTH
    if steps := loop.budget.steps:
        # These runs end together. For short ones, a larger batch amortises building the weights.
        max_configs = width if steps * _WEIGHT_BYTES_PER_STEP > weight_bytes else 64
        config_count = _compute_even_size(row_count, min(max_configs, max_runs))
        lane_count = min(config_count, width) if config_count >= 4 else 1
    else:
        config_count = _compute_even_size(row_count, min(64, max_runs))
        lane_count = width if config_count >= 2 * width else 4 if config_count >= SIMD_WIDTH else 1
    # A few configurations gain nothing from sharing a matrix, so they run one at a time.
    return BatchLayout(1, config_count if lane_count > 1 else 1, lane_count)


def choose_accelerator_layout(
    loop: Loop, row_count: int, weight_bytes: int, carry_bytes: int, device: Any
) -> BatchLayout:
    """Return a layout of thousands of runs in at most 1/8 of the device's memory.

    The remaining memory is for temporaries.
    """
    max_bytes = 2 ** int(math.log2((device.memory_stats() or {}).get("bytes_limit", 2**33) / 8))
    config_count = _compute_even_size(row_count, max(min(256, max_bytes // carry_bytes), 1))
    max_runs = 2**14 if weight_bytes and loop.budget.steps else 2**16
    max_seeds = min(
        max_runs // config_count, 8192, max_bytes // (weight_bytes + config_count * carry_bytes)
    )
    seed_count = 2 ** int(math.log2(max(max_seeds, 1)))
    # A tabular step is no faster with fewer lanes, and `update` must be due in all lanes at once.
    if loop.budget.steps or not weight_bytes or loop.has_update:
        return BatchLayout(seed_count, config_count, config_count)
    # The longest run takes up to 7 times the mean, and on some seeds all runs are long.
    seeds_per_row = min(8 if config_count < 16 else 4, seed_count)
    return BatchLayout(seed_count, config_count, math.ceil(config_count / 8), seeds_per_row)


def _compute_even_size(row_count: int, max_size: int) -> int:
    """Return the size of the fewest equal batches, none above `max_size`, that hold all rows."""
    return math.ceil(row_count / math.ceil(row_count / max_size))
