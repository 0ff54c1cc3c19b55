"""Components: the frozen pytree dataclasses that define agents, tasks and their settings."""

from jaxchaos.core.components.decorator import (
    component,
    derived,
    get_derived_names,
    map_subcomponents,
    precompute_properties,
)
from jaxchaos.core.components.fields import field
from jaxchaos.core.components.validation import (
    check_integer,
    format_path,
    require_component,
    suggest_name,
)

__all__ = [
    "check_integer",
    "component",
    "derived",
    "field",
    "format_path",
    "get_derived_names",
    "map_subcomponents",
    "precompute_properties",
    "require_component",
    "suggest_name",
]
