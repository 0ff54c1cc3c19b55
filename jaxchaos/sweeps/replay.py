"""Bitwise reproduction of one run of a sweep, by the sweep's own compiled program."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxchaos.backend.jobs import CHUNK_LENGTH, CompiledJob, JobRunner
from jaxchaos.backend.platforms import get_local_devices
from jaxchaos.backend.tracing import Program, call_compiled
from jaxchaos.core.components import check_integer
from jaxchaos.core.components.serialization import deserialize, find_differences, serialize
from jaxchaos.core.interfaces import Agent, Probe, Task
from jaxchaos.core.interrupts import ensure_interruptible
from jaxchaos.core.resources import get_instruction_set
from jaxchaos.envs.adapters.python_task import find_python_task
from jaxchaos.sweeps.arguments import read_table
from jaxchaos.sweeps.batches import BatchSetup
from jaxchaos.sweeps.experiments import Experiment, get_experiment_metadata
from jaxchaos.sweeps.manifests import Manifest, hash_json
from jaxchaos.sweeps.outcomes import STANDARD_VARIABLES
from jaxchaos.sweeps.paths import AgentEnvPair
from jaxchaos.sweeps.planning import Group, SweepArguments
from jaxchaos.sweeps.tables import AGENT_PATH, POINT, ConfigTable, LabeledObjects
from jaxchaos.sweeps.workers import get_versions, run_on_host
from jaxchaos.training.budget import Budget
from jaxchaos.training.contract import check_pair
from jaxchaos.training.loop import Carry
from jaxchaos.training.probes import as_probes
from jaxchaos.training.recording import TrajectoryRecorder, get_step_data
from jaxchaos.training.run import Run

if TYPE_CHECKING:
    import xarray

_MAX_CHUNKS_PER_CALL = 64  # Python handles Ctrl-C only between XLA calls.

# The probes of this process's latest sweeps, with the hashes of their manifests.
_recent_probes = collections.deque[tuple[set[str], dict[str, Probe]]](maxlen=256)


def cache_probes(manifests: list[Manifest], probes: dict[str, Probe]) -> None:
    """Keep a sweep's probes for `replay`, since results cannot hold user-defined code."""
    _recent_probes.append(({hash_json([x["groups"], x["record"]]) for x in manifests}, probes))


@ensure_interruptible()
def replay(
    agent: Agent | Mapping[str, Agent],
    env: Task,
    run: "xarray.Dataset",
    *,
    episodes: int | Iterable[int] | None = None,
    grid: Mapping[str, Any] | None = None,
    points: Any = None,
    record: Mapping[str, Any] | None = None,
) -> "xarray.Dataset":
    """Reproduce one training run of a sweep bitwise, and return its trajectory.

    The sweep's own compiled program is called for one loop iteration at a time in the requested
    episodes, so request few episodes of a long run.

    Args:
        agent: The agent, or dict of agents, that was passed to `sweep`.
        env: The environment that was passed to `sweep`.
        run: The results of `sweep` or `load`, with one seed and one point selected.
        episodes: The index or indices of the episodes to return. Under a budget of episodes,
            negative indices count from the end. By default all are returned.
        grid: The sweep's `grid`. It is needed only if it has arrays or user-defined functions.
        points: The sweep's `points`, needed in the same case.
        record: The sweep's `record`. It is needed only for user-defined probes, in a process other
            than that of the sweep.

    Returns:
        A Dataset along the dimension "step", with `episode`, `observation`, `action`, `reward`,
        `next_observation` and `terminal`, and the signals of the agent and the environment at the
        time when the action was chosen.

    Raises:
        ValueError: If `run` is not one finished run, or `agent` or `env` differs from the sweep's.
        RuntimeError: If the reproduced run differs from the recorded one.

    Examples:
        >>> import jaxchaos as jc
        >>> agent, env = jc.TabularQ(), jc.GridWorld()
        >>> run = jc.sweep(agent, env, seeds=6, episodes=20).sel(seed=1)
        >>> trajectory = jc.replay(agent, env, run, episodes=-1)
        >>> trajectory.sizes["step"] == int(run["episode_length"][-1])
        True
    """
    recorded = _RecordedRun(agent, env, run, grid, points, record)
    budget, indices = recorded.batch.loop.budget, None
    if episodes is not None:
        indices = sorted(
            check_integer("an episode", x, -(budget.episodes or 0), budget.total - 1) % budget.total
            for x in (episodes if isinstance(episodes, Iterable) else [episodes])
        )
    runner, recorder = recorded.start_runner(), TrajectoryRecorder(_get_step_data)
    recorder.record_episodes(runner, indices)
    return recorder.to_dataset(int(recorded.run_and_verify(runner)["steps"]), indices)


@ensure_interruptible()
def trained(
    agent: Agent | Mapping[str, Agent],
    env: Task,
    run: "xarray.Dataset",
    *,
    grid: Mapping[str, Any] | None = None,
    points: Any = None,
    record: Mapping[str, Any] | None = None,
) -> Run:
    """Reproduce one training run of a sweep bitwise, and return it with the trained agent.

    A sweep keeps no weights, so this trains the run again with the sweep's own compiled program.
    It also works on a `PythonTask` whose simulator is deterministic for a given seed.

    Args:
        agent: The agent, or dict of agents, that was passed to `sweep`.
        env: The environment that was passed to `sweep`.
        run: The results of `sweep` or `load`, with one seed and one point selected.
        grid: The sweep's `grid`. It is needed only if it has arrays or user-defined functions.
        points: The sweep's `points`, needed in the same case.
        record: The sweep's `record`. It is needed only for user-defined probes, in a process other
            than that of the sweep.

    Returns:
        The `Run` in its state at the last step, with the point's values in its `agent` and `env`.
        It can be passed to `evaluate`, `trace`, `save_run` and `Controller.of`.

    Raises:
        ValueError: If `run` is not one finished run, or `agent` or `env` differs from the sweep's.
        RuntimeError: If the reproduced run differs from the recorded one.

    Examples:
        >>> import jaxchaos as jc
        >>> agent, env = jc.TabularQ(), jc.GridWorld()
        >>> result = jc.sweep(agent, env, seeds=6, episodes=20).sel(seed=3)
        >>> int(jc.trained(agent, env, result).steps) == int(result["steps"])
        True
    """
    recorded = _RecordedRun(agent, env, run, grid, points, record)
    if find_python_task(recorded.pair.env):
        with jax.default_device(jax.devices("cpu")[0]):
            result = run_on_host(recorded.batch)
        recorded.verify({name: np.asarray(getattr(result, name)) for name in STANDARD_VARIABLES})
    else:
        # A finished run in a batch keeps iterating, so never advance past its last iteration.
        runner, progress = recorded.start_runner(), 0.0
        step_count = int(recorded.data.get("steps", 0))
        counters = Program(_get_counters, runner.setup, runner.state)
        while progress < 1:
            iteration, step, remaining_budget = map(int, runner.call_program(counters))
            min_iterations = max(step_count - step if step <= step_count else remaining_budget, 1)
            offset = iteration % CHUNK_LENGTH
            chunk_count = 0 if offset else min(min_iterations // CHUNK_LENGTH, _MAX_CHUNKS_PER_CALL)
            progress = runner.advance(chunk_count or 1, min(min_iterations, CHUNK_LENGTH - offset))
        result = call_compiled(_finalize_run, runner.setup, runner.state)
        recorded.run_and_verify(runner)
    return dataclasses.replace(result, agent=recorded.pair.agent, env=recorded.pair.env)


class _RecordedRun:
    """One run of a sweep's results, and the batch that reproduces it.

    Attributes:
        data: The recorded variables.
        pair: The agent and environment of the run's configuration.
        batch: A batch with the original layout, in which only this run is not padding.
    """

    def __init__(
        self, agent: Any, env: Task, run: Any, grid: Any, points: Any, record: Any
    ) -> None:
        metadata = get_experiment_metadata(run)
        table = ConfigTable.from_description(metadata)
        for dim in (*table.sizes, "seed"):
            if dim not in run.coords or run[dim].size != 1:
                raise ValueError(f"run must be a single run: select it with results.sel({dim}=...)")
        self.data = run.squeeze([dim for dim in (*table.sizes, "seed") if dim in run.dims])
        if not self.data.get("finished", True):
            raise ValueError("run has not finished, so there is no record to replay")

        experiment = Experiment(table, metadata["plans"])
        manifest_index, row = _find_manifest_row(experiment, run)
        manifest = self._manifest = experiment.manifests[manifest_index]
        table = experiment.manifest_tables[manifest_index]
        entry = next(group for group in manifest["groups"] if row in group["points"])
        budget = Budget(metadata["budget"]["episodes"], metadata["budget"]["steps"])
        probes = _find_probes(manifest, budget) if record is None else as_probes(record, budget)
        self._missing_probes = sorted(manifest["record"].keys() - probes.keys())
        objects = _collect_objects(agent, env, grid, points, table, row)
        measure = _measure_nothing if manifest["measured"] else None
        try:
            self.pair = objects.build_pair(table, row)
            group = Group(
                SweepArguments(objects, budget, probes, measure), table, manifest_index, entry
            )
        except LookupError as error:
            raise ValueError(f"the results do not hold {error}: pass grid= or points=") from None
        size = group.layout.config_count
        batch_index, self._config_index = divmod(entry["points"].index(row), size)
        config_mask = np.arange(size) == self._config_index
        self.batch = group.make_batch(batch_index * size, config_mask, [run["seed"].item()])

    def start_runner(self) -> JobRunner:
        return JobRunner(CompiledJob(self.batch), self.batch, get_local_devices()[0])

    def run_and_verify(self, runner: JobRunner) -> dict[str, np.ndarray]:
        """Run the batch to completion, and return this run's verified variables."""
        outputs = runner.run_to_end().values
        values = {name: np.asarray(x)[0, self._config_index] for name, x in outputs.items()}
        self.verify(values)
        return values

    def verify(self, values: dict[str, np.ndarray]) -> None:
        """Raise a `RuntimeError` with the probable causes if `values` differ from the record."""
        data, manifest = self.data, self._manifest
        if "episode_length" not in data and "episode_return" not in data:
            raise ValueError("run must include episode_length or episode_return for verification")
        time_dim = "episode" if manifest["budget"]["episodes"] else "window"
        for name in (name for name in STANDARD_VARIABLES if name in data):
            actual = values[name][data[time_dim].values] if values[name].ndim else values[name]
            if not np.array_equal(actual, data[name].values, equal_nan=True):
                old_instruction_set = manifest.get("instruction_set", get_instruction_set())
                causes = [
                    *find_differences(
                        {"instruction set": old_instruction_set} | manifest["versions"],
                        {"instruction set": get_instruction_set()} | get_versions(),
                    ),
                    *(f"pass record=, with the sweep's {x!r}" for x in self._missing_probes),
                ]
                raise RuntimeError(
                    f"the replay's {name} differs from the record: "
                    + ("; ".join(causes) or "the code, JAX's settings or the device has changed")
                )


def _find_manifest_row(experiment: Experiment, run: "xarray.Dataset") -> tuple[int, int]:
    """Return the index of the manifest that executed `run`, and its row in that manifest."""
    table = experiment.table
    labels = {axis.dim: axis.labels for axis in table.axes} | {POINT: range(len(table))}
    indices = [labels[dim].index(run[dim].item()) for dim in table.sizes]
    row = experiment.canonical_rows[np.ravel_multi_index([0, *indices], [1, *table.sizes.values()])]
    return next((i, x.tolist().index(row)) for i, x in enumerate(experiment.row_maps) if row in x)


def _collect_objects(
    agent: Any, env: Task, grid: Any, points: Any, table: ConfigTable, row: int
) -> LabeledObjects:
    """Return the caller's objects, after checking that they match `row` in all unswept fields."""
    by_label = (
        read_table(agent, env, grid, points)[1].by_label if grid or points is not None else {}
    )
    labels = table.get_labels(row)
    name = labels.get("agent")
    if isinstance(agent, Mapping):
        if name not in agent:
            raise ValueError(f"the run's agent, {name!r}, is not in {list(agent)}")
        agent = agent[name]
    check_pair(agent, env)
    expected = {
        "agent": table.agent if name is None else table.axes[0].get_value(name),
        "env": table.env,
    }
    paths = (".".join(x.path) for x in table.axes if x.name in labels and x.path != AGENT_PATH)
    swept_prefixes = tuple(path + separator for path in paths for separator in ". ")
    for difference in find_differences(expected, serialize({"agent": agent, "env": env})):
        if not difference.startswith(swept_prefixes):
            raise ValueError(f"run belongs to another experiment: {difference}")
    return LabeledObjects(AgentEnvPair(agent, env), by_label | {(AGENT_PATH, name): agent})


def _find_probes(manifest: Manifest, budget: Budget) -> dict[str, Probe]:
    """Return the sweep's probes that are cached or deserialisable. Probes can affect rounding."""
    manifest_hash, record = hash_json([manifest["groups"], manifest["record"]]), {}
    for hashes, probes in reversed(_recent_probes):
        if manifest_hash in hashes:
            return probes
    for name, description in manifest["record"].items():
        with contextlib.suppress(LookupError):
            record[name] = deserialize(description, {})
    return as_probes(record, budget)


def _measure_nothing(run: Run) -> dict[str, Any]:
    """Replace the sweep's measure. With any measure, the program keeps each run's last state."""
    return {}


def _get_step_data(setup: BatchSetup, carries: Carry) -> dict[str, Any]:
    return get_step_data(*setup.get_first_run(carries))


def _get_counters(setup: BatchSetup, carries: Carry) -> tuple[Any, ...]:
    """Return the run's iteration count, step count and remaining episodes or steps."""
    loop, carry = setup.batch.loop, setup.get_first_run(carries)[1]
    return carry.iteration, carry.elapsed.step, loop.budget.total - loop.get_elapsed(carry)


def _finalize_run(setup: BatchSetup, carries: Carry) -> Run:
    run_setup, carry = setup.get_first_run(carries)
    return run_setup.finalize(carry)
