"""Manifests: the JSON metadata that stores keep and results carry (docs/reference/formats.md).

A manifest records a call that added configurations: its arguments, and the groups in which those
configurations run, in that call and in every later one.
"""

import hashlib
import json
from typing import Any

from jaxchaos.sweeps.tables import ConfigTable

Manifest = dict[str, Any]

SHARED_KEYS = ("env", "budget", "record", "machine")  # Equal in all manifests of a store.
_ID_KEYS = (*SHARED_KEYS, "variables", "agent", "axes", "sizes", "groups")


def remove_function_names(data: Any) -> Any:
    """Return serialised data without the names of user functions, which affect no result."""

    def replace_name(node: dict[str, Any]) -> dict[str, Any]:
        is_user_function = not str(node.get("@function", "optax.")).startswith("optax.")
        # This placeholder is hashed into manifest ids, so it must not change.
        return {"@function": "a function"} if is_user_function else node

    return json.loads(json.dumps(data), object_hook=replace_name)


def compute_manifest_id(manifest: Manifest) -> str:
    return hash_json(remove_function_names({key: manifest[key] for key in _ID_KEYS}))


def hash_json(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def migrate_format_1(old: dict[str, Any]) -> Manifest:
    """Convert a manifest of format 1, which has a grid and identifies groups by their labels."""
    axes: list[dict[str, Any]] = [
        {key: axis[key] for key in ("name", "path", "labels", "dtype")}
        | {"dim": axis["name"], "values": []}
        for axis in old["axes"]
    ]
    for axis in axes:
        if isinstance(values := old["grid"][axis["name"]], dict):
            axis["values"] = [[label, values[str(label)]] for label in axis["labels"]]
    manifest = old | {"axes": axes, "sizes": [[x["name"], len(x["labels"])] for x in axes]}
    table, groups = ConfigTable.from_description(manifest), []
    columns = {axis.name: table.get_column(axis) for axis in table.axes}
    for entry, code in zip(old["blocks"], old["code"], strict=True):
        labels = entry["at"]
        rows = [
            row for row in range(len(table)) if all(columns[x][row] == labels[x] for x in labels)
        ]
        varied = [".".join(axis.path) for axis in table.axes if axis.name not in labels]
        groups.append({"points": rows, "varied": varied, "shape": entry["shape"], "code": code})
    return manifest | {"groups": groups, "measured": False}
