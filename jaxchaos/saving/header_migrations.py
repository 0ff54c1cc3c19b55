"""Migrating the descriptions of tasks and controllers in the headers of older saved runs."""

import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

from jaxchaos.core.components import map_subcomponents
from jaxchaos.core.interfaces import Task
from jaxchaos.envs.chaotic.flow_control import FlowControl
from jaxchaos.envs.chaotic.lorenz import LorenzControl

FORMAT_2_OGY_AGENT = {"@class": "jaxchaos._Idle"}  # Its task applied the control.

# Formats 1 and 2 stored a built-in function under its unqualified name, which a user's function may
# also have. The values of these fields identify the tasks that held a built-in one.
_BUILT_IN_FUNCTIONS: dict[tuple[str, str], dict[str, Any]] = {
    ("field", "lorenz"): {"dt": 0.05, "start": [[9.5, 10.5]] * 3},
    ("map", "logistic"): {"bounds": [[0, 1]], "start": [[0.05, 0.95]], "near": [0.75]},
    ("map", "henon"): {"bounds": [[-1.6, 1.6], [-0.48, 0.48]], "start": [[-0.5, 0.5], [-0.1, 0.1]]},
}

# The names that format 4 changed. Both tables are keyed by the class name of format 3.
_RENAMED_CLASSES = {
    "jaxchaos.KalmanFilter": "jaxchaos.ExtendedKalmanFilter",
    "jaxchaos.OwnLoop": "jaxchaos.ControllerTask",
    "jaxchaos.Regulator": "jaxchaos.LinearQuadraticRegulator",
}
_RENAMED_FIELDS = {
    "jaxchaos.DelayedFeedback": {"directions": "sensor_weights", "length": "buffer_length"},
    "jaxchaos.KalmanFilter": {"noise": "measurement_noise_std", "drift": "process_noise_std"},
    "jaxchaos.Regulator": {"overload": "saturation_ratio", "filter": "estimator"},
}


def migrate_control_header(header: dict[str, Any]) -> dict[str, Any]:
    """Return the header of a saved run with its descriptions in format 3."""

    def migrate_description(description: dict[str, Any]) -> dict[str, Any]:
        if description.get("@class") == "jaxchaos._Ogy":
            return description["env"]
        for (key, name), fields in _BUILT_IN_FUNCTIONS.items():
            if (
                description.get(key) == {"@function": name}
                and fields.items() <= description.items()
            ):
                description[key] = {"@function": f"jaxchaos.{name}"}
        if _is_flow(description) or description.get("@class") == "jaxchaos.LorenzControl":
            description.setdefault("control_cost", 0.0)
        return description

    return json.loads(json.dumps(header), object_hook=migrate_description)


def rename_components(header: dict[str, Any]) -> dict[str, Any]:
    """Return the header of a saved run with the class and field names of format 4."""

    def rename_component(description: dict[str, Any]) -> dict[str, Any]:
        class_name = description.get("@class", "")
        fields = _RENAMED_FIELDS.get(class_name, {})
        renamed = {fields.get(key, key): value for key, value in description.items()}
        if class_name == "jaxchaos.KalmanFilter":  # It added `drift` to the measurement noise.
            renamed["measurement_noise_std"] = math.hypot(
                description["noise"], description["drift"]
            )
        if class_name in _RENAMED_CLASSES:
            renamed["@class"] = _RENAMED_CLASSES[class_name]
        return renamed

    return json.loads(json.dumps(header), object_hook=rename_component)


def restore_task_defaults(env: Task, saved: Any, version: int) -> Task:
    """Return the task that the user passed again, with the saved window in place of the default.
    `saved` is the task's description. Before format `version` 3, `control_cost` was also 0."""
    saved_windows = _iterate_windows(saved)

    def restore_defaults(task: Any) -> Task:
        task, changes = map_subcomponents(restore_defaults, task, Task), dict[str, Any]()
        if isinstance(task, FlowControl):
            window = next(saved_windows, None)
            changes |= {"window": window} if task.window is None and window else {}
        if isinstance(task, FlowControl | LorenzControl) and version < 3:
            changes["control_cost"] = 0.0
        return dataclasses.replace(task, **changes) if changes else task

    return restore_defaults(env)


def _is_flow(description: dict[str, Any]) -> bool:
    """Return whether `description` is of a `FlowControl`, or a subclass of any name."""
    return {"@class", "field", "force", "window", "settle", "substeps"} <= description.keys()


def _iterate_windows(description: Any) -> Iterator[float | None]:
    if isinstance(description, dict) and _is_flow(description):
        yield description["window"]
    elif isinstance(description, dict | list):
        for item in description.values() if isinstance(description, dict) else description:
            yield from _iterate_windows(item)
