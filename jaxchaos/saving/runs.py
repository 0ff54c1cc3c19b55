"""Saving and loading a run. docs/reference/formats.md specifies the file format."""

import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxchaos.backend.leaves import is_key
from jaxchaos.control.baselines import ClassicalController, make_continuous_task
from jaxchaos.control.ogy import build_ogy_controller
from jaxchaos.core.components import format_path
from jaxchaos.core.components.serialization import deserialize, find_differences, serialize
from jaxchaos.core.files import RUN_FORMAT
from jaxchaos.core.interfaces import Agent, Task
from jaxchaos.saving.agent_migrations import migrate_agent, migrate_learned
from jaxchaos.saving.archives import read_archive, write_archive
from jaxchaos.saving.header_migrations import (
    FORMAT_2_OGY_AGENT,
    migrate_control_header,
    rename_components,
    restore_task_defaults,
)
from jaxchaos.training.budget import Count
from jaxchaos.training.contract import check_pair
from jaxchaos.training.job import require_unbatched_run
from jaxchaos.training.run import Run

_ARRAY_FIELDS = ("episode_length", "episode_return", "steps", "episodes", "status")


def save_run(run: Run, path: str | os.PathLike[str]) -> None:
    """Write a run, including its agent and task, to one `.npz` file.

    The file contains only arrays and JSON. A user-defined class or function is stored by name.

    Args:
        run: A single run, not a batch.
        path: The output file. An existing file is replaced, and no extension is added.

    Examples:
        >>> import pathlib, tempfile
        >>> import jax
        >>> import jaxchaos as jc
        >>> run = jc.train(jc.TabularQ(), jc.GridWorld(), jax.random.key(0), episodes=20)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     jc.save_run(run, pathlib.Path(directory, "run.npz"))
    """
    require_unbatched_run("run", run)
    arrays: dict[str, np.ndarray] = {}
    learned = {"weights": run.weights, "agent_state": run.agent_state}
    header = {
        "format": RUN_FORMAT,
        "key": {
            "impl": str(jax.random.key_impl(run.key)),
            "data": jax.random.key_data(run.key).tolist(),
        },
        **{
            name: serialize(getattr(run, name), arrays)
            for name in ("agent", "env", "records", "trained", "messages", *_ARRAY_FIELDS)
        },
        "learned": {
            format_path(leaf_path): serialize(leaf, arrays)
            for leaf_path, leaf in jax.tree.leaves_with_path(learned)
        },
    }
    write_archive(Path(path).expanduser(), header, arrays)


def load_run(
    path: str | os.PathLike[str], *, agent: Agent | None = None, env: Task | None = None
) -> Run:
    """Read a run that `save_run` wrote, in the current format or an earlier one.

    The file contains no code. Define any class of your own before loading, and pass `agent` or
    `env` if it contains a function of your own.

    Args:
        path: The file to read.
        agent: An agent to use instead of the saved one, with the same state and weight shapes.
            None deserialises the saved agent.
        env: A task to use instead of the saved one. A classical controller takes its copy of a
            user-defined function from it. A `FlowControl` without a `window` gets the saved one.
            None deserialises the saved task.

    Returns:
        The `Run`, to pass to `evaluate`, `trace`, `Controller.of` or `train(..., start=run)`.

    Raises:
        ValueError: If the file is corrupt or has a newer format, refers to a class or function
            that is not available, or does not match the shapes of `agent` and `env`.

    Examples:
        >>> import pathlib, tempfile
        >>> import jax
        >>> import jaxchaos as jc
        >>> run = jc.train(jc.TabularQ(), jc.GridWorld(), jax.random.key(0), episodes=20)
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "run.npz")
        ...     jc.save_run(run, path)
        ...     loaded = jc.load_run(path)
        >>> int(loaded.trained.episode)
        20
    """
    path = Path(path).expanduser()
    header, arrays = read_archive(path, "run", RUN_FORMAT)
    try:
        return _build_run(header, arrays, path, agent, env)
    except KeyError as error:
        raise ValueError(f"{path} is corrupt: it has no entry {error}") from error


def _build_run(
    header: dict[str, Any],
    arrays: dict[str, np.ndarray],
    path: Path,
    user_agent: Agent | None,
    user_env: Task | None,
) -> Run:
    if header["format"] < 3:
        header = migrate_control_header(header)
    if header["format"] < 4:
        header = rename_components(header)

    def load_component(name: str) -> Any:
        description = header[name]  # Outside the `try`: a KeyError here means a corrupt file.
        try:
            return deserialize(description, arrays, user_env)
        except LookupError as error:
            raise ValueError(
                f"{path} refers to {error}, whose code is not in the file: define that class "
                f"first, or pass {name}="
            ) from None

    env = (
        load_component("env")
        if user_env is None
        else restore_task_defaults(user_env, header["env"], header["format"])
    )
    if user_agent is None and header["agent"] == FORMAT_2_OGY_AGENT:
        user_agent = build_ogy_controller(env)
    agent = load_component("agent") if user_agent is None else user_agent
    if isinstance(agent, ClassicalController) and not env.spec.box:
        env = make_continuous_task(env)
    check_pair(agent, env)
    agent = migrate_agent(agent, header["format"])
    key = jax.random.wrap_key_data(
        jnp.array(header["key"]["data"], "uint32"), impl=header["key"]["impl"]
    )

    def init_learned() -> dict[str, object]:
        weights = agent.build(key, env.spec)
        return {"weights": weights, "agent_state": agent.init(weights, env.spec)}

    template = jax.eval_shape(init_learned)
    stored = migrate_learned(deserialize(header["learned"], arrays), agent, header["format"])
    stored_shapes = {name: np.shape(array) for name, array in stored.items()}
    expected_shapes = {
        format_path(leaf_path): (
            jax.eval_shape(jax.random.key_data, leaf) if is_key(leaf) else leaf
        ).shape
        for leaf_path, leaf in jax.tree.leaves_with_path(template)
    }
    for difference in find_differences(stored_shapes, expected_shapes):
        raise ValueError(
            f"{path} is incompatible with {agent!r} on {env!r}: the shape of {difference}"
        )

    def restore_leaf(leaf_path: Any, leaf: Any) -> jax.Array:
        array = stored[format_path(leaf_path)]
        if is_key(leaf):
            return jax.random.wrap_key_data(array, dtype=leaf.dtype)
        return jnp.asarray(array, leaf.dtype)

    return Run(
        agent=agent,
        env=env,
        key=key,
        **jax.tree.map_with_path(restore_leaf, template),
        **{name: jnp.asarray(deserialize(header[name], arrays)) for name in _ARRAY_FIELDS},
        records=deserialize(header["records"], arrays),
        trained=Count(*map(jnp.int32, header["trained"])),
        messages=tuple(header["messages"]),
    )
