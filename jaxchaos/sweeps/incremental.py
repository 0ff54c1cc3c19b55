"""Incremental planning: check a call against a store, and plan only its new configurations."""

import functools
import json
from typing import Any

import jax
import jax.numpy as jnp

from jaxchaos.backend.platforms import get_local_devices
from jaxchaos.core.components.serialization import find_differences, serialize
from jaxchaos.core.files import STORE_FORMAT
from jaxchaos.core.resources import get_instruction_set
from jaxchaos.envs.adapters.python_task import PythonTask, find_python_task
from jaxchaos.sweeps.experiments import Experiment, find_conflicts
from jaxchaos.sweeps.manifests import Manifest, compute_manifest_id, hash_json
from jaxchaos.sweeps.outcomes import STANDARD_VARIABLES
from jaxchaos.sweeps.planning import Group, SweepArguments, plan_groups
from jaxchaos.sweeps.store import Store
from jaxchaos.sweeps.tables import AGENT_PATH, POINT, ConfigTable
from jaxchaos.sweeps.workers import get_versions
from jaxchaos.training.probes import EPISODES


def plan_experiment(
    arguments: SweepArguments, table: ConfigTable, store: Store | None
) -> tuple[Experiment, list[Group]]:
    """Return an experiment in which every row of `table` has a manifest, and its traced groups.

    This writes nothing, and raises `ValueError` if `store` holds a different experiment.
    """
    request = _describe_call(arguments, table)
    manifests = store.read_manifests() if store else []
    hash_simulator = functools.cache(_hash_simulator)

    def hash_code(group: Group) -> str:
        if store and "callback" in group.compiled_job.unhashable_inputs:
            raise ValueError(
                "agent, env, record or measure calls back into Python, which a store cannot hash: "
                "write that code in JAX, use PythonTask, or sweep without a store"
            )
        digests = [program.fingerprint.digest for program in group.compiled_job.programs]
        if store and (task := find_python_task(group.loop.env)):
            digests.append(hash_simulator(task))
        return hash_json([get_versions()["jaxlib"], *digests])

    experiment, stored_groups = Experiment(table, manifests), []
    if store and manifests:
        if manifests[0]["format"] == 1:
            version = manifests[0]["versions"]["jaxchaos"]
            store.raise_on_conflict([f"it was made by jaxchaos {version}, and only load opens it"])
        store.raise_on_conflict(find_conflicts(manifests, request))
        stored_groups = _rebuild_stored_groups(arguments, experiment, store)
        variables = _describe_variables(arguments, stored_groups, table)
        store.raise_on_conflict(find_differences(manifests[0]["variables"], variables, "variables"))
        if any(hash_code(group) != group.entry["code"] for group in stored_groups):
            upgrades = find_differences(manifests[0]["versions"], get_versions(), "versions")
            store.raise_on_conflict(
                ["the code of agent, env, record or measure has changed", *upgrades]
            )
    if not experiment.unplanned_rows:
        return experiment, stored_groups

    # Labelled and outer fields come first, since they determine which inner fields exist.
    axes = sorted(table.axes, key=lambda axis: (not axis.values, len(axis.path)))
    entries = plan_groups(arguments, table, experiment.unplanned_rows, [x.path for x in axes])
    new_groups = [Group(arguments, table, len(manifests), entry) for entry in entries]
    changes = list(map(_get_change_times, new_groups))
    manifest = request | {
        "variables": _describe_variables(arguments, stored_groups + new_groups, table),
        "changes": changes[0] if all(x == changes[0] for x in changes) else [],
        "all_changes": sorted(set().union(*changes)),
        "groups": [group.entry | {"code": hash_code(group)} for group in new_groups],
    }
    # The round trip through JSON makes the manifest equal to one that is read from a store.
    experiment.add_manifest(
        json.loads(json.dumps(manifest | {"id": compute_manifest_id(manifest)}))
    )
    return experiment, stored_groups + new_groups


def _describe_call(arguments: SweepArguments, table: ConfigTable) -> Manifest:
    """Return the entries of a manifest that are known before tracing."""
    return {
        "format": STORE_FORMAT,
        **table.to_description(),
        "record": serialize({name: x for name, x in arguments.probes.items() if name != EPISODES}),
        "budget": {
            "episodes": arguments.budget.episodes,
            "steps": arguments.budget.steps,
            "window": arguments.budget.window_length,
        },
        "measured": arguments.measure is not None,
        "machine": {
            "device": get_local_devices()[0].device_kind,
            "float": jnp.result_type(float).name,
            "jax_threefry_partitionable": jax.config.values["jax_threefry_partitionable"],
        },
        "instruction_set": get_instruction_set(),
        "versions": get_versions(),
    }


def _get_change_times(group: Group) -> list[int]:
    """Return the episodes or steps after which the group's environment changes."""
    budget, setup = group.loop.budget, group.compiled_job.programs[0].shapes[0]
    return sorted(setup.env.changes("episodes" if budget.episodes else "steps", budget.total))


def _describe_variables(
    arguments: SweepArguments, groups: list[Group], table: ConfigTable
) -> dict[str, Any]:
    """Return the dimensions, shape and dtype of each variable of one run."""
    time_dim = "episode" if arguments.budget.episodes else "window"
    named_dims = {
        **{name: [time_dim, *probe.dims] for name, probe in arguments.probes.items()},
        "episode_length": [time_dim],
        "episode_return": [time_dim],
    }
    outputs = [group.compiled_job.programs[-1].shapes.values for group in groups]

    variables: dict[str, Any] = {}
    for name in sorted(set().union(*outputs), key=lambda x: (x not in STANDARD_VARIABLES, x)):
        if name in ("", ".") or "/" in name:
            raise ValueError(f"netCDF cannot store the name {name!r}: rename the record or measure")
        shapes = {values[name].shape[2:] if name in values else None for values in outputs}
        if len(shapes) > 1:
            raise ValueError(f"{name!r} must have the same shape at every point, not {shapes}")
        shape = list(outputs[0][name].shape[2:])
        dims = named_dims.get(name, [])[: len(shape)]
        dims += [f"{name}_axis{index}" for index in range(len(dims), len(shape))]
        variables[name] = {"dims": dims, "shape": shape, "dtype": outputs[0][name].dtype.name}
    variables["fault"] = {"dims": [], "shape": [], "dtype": "object"}

    axis_names = {axis.name for axis in table.axes}
    reserved = {"seed", "step", "finished", *(dim for x in variables.values() for dim in x["dims"])}
    reserved |= {POINT} & table.sizes.keys()
    if duplicates := (axis_names & reserved) | (variables.keys() & (axis_names | reserved)):
        raise ValueError(
            f"the results would use the name {min(duplicates)!r} twice: rename the record or "
            "measure, or prefix the field's name with 'agent.' or 'env.'"
        )
    return variables


def _hash_simulator(task: PythonTask) -> str:
    """Hash a simulator's outputs. It runs in this process, so its `sys.exit` is caught."""
    try:
        return task.hash_behavior()
    except SystemExit:
        return repr(task)


def _rebuild_stored_groups(
    arguments: SweepArguments, experiment: Experiment, store: Store
) -> list[Group]:
    """Rebuild the stored groups of the call's agents, even those with no requested row.

    If all of the call's agents are new, one group of another agent is rebuilt instead, so that the
    code of the environment, probes and measure is still compared.
    """
    requested_names = set(experiment.named_table.field_values.get(AGENT_PATH, [None]))
    if experiment.named_table is not experiment.table:  # The store has a name for the agent.
        objects, name = arguments.objects, experiment.named_table.axes[0].labels[0]
        by_label = objects.by_label | {(AGENT_PATH, name): objects.base.agent}
        arguments = arguments._replace(objects=objects._replace(by_label=by_label))
    entries = [
        (None if table.agent else table.field_values[AGENT_PATH][entry["points"][0]], index, entry)
        for index, table in enumerate(experiment.manifest_tables)
        for entry in experiment.manifests[index]["groups"]
    ]
    requested_entries = [x for x in entries if x[0] in requested_names]
    groups, rebuilt_names, errors = [], set(), {}
    for name, index, entry in requested_entries or entries:
        try:
            groups.append(Group(arguments, experiment.manifest_tables[index], index, entry))
        except LookupError as error:
            errors[name] = error
            continue
        if not requested_entries:
            return groups
        rebuilt_names.add(name)
    for name in errors.keys() - rebuilt_names:
        raise ValueError(
            f"{store.path} cannot tell whether the code has changed without {errors[name]}: "
            "include that in the call, which does not repeat its runs, or use a new directory"
        )
    return groups
