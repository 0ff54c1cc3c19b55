"""The Gymnasium ids of the built-in tasks. This module imports neither Gymnasium nor JAX."""

import sys

# From each id to the public name of the task's constructor.
TASK_NAMES = {
    "jaxchaos/LorenzControl-v0": "LorenzControl",
    "jaxchaos/LorenzWing-v0": "LorenzWing",
    "jaxchaos/KuramotoSivashinsky-v0": "KuramotoSivashinsky",
    "jaxchaos/LogisticControl-v0": "LogisticControl",
    "jaxchaos/HenonControl-v0": "HenonControl",
    "jaxchaos/MackeyGlass-v0": "MackeyGlass",
    "jaxchaos/MackeyGlassControl-v0": "MackeyGlassControl",
    "jaxchaos/GridWorld-v0": "GridWorld",
    "jaxchaos/BlockingMaze-v0": "blocking_maze",
    "jaxchaos/ShortcutMaze-v0": "shortcut_maze",
    "jaxchaos/TMaze-v0": "TMaze",
    "jaxchaos/CartPole-v0": "CartPole",
    "jaxchaos/Centering-v0": "Centering",
}


def register_tasks() -> None:
    """Add the missing ids of `TASK_NAMES` to Gymnasium's registry, if Gymnasium is imported."""
    gymnasium = sys.modules.get("gymnasium")
    if gymnasium is None or not hasattr(gymnasium, "register"):  # Its import may be in progress.
        return
    for env_id, task_name in TASK_NAMES.items():
        if env_id not in gymnasium.registry:
            # The task truncates its own episodes. `max_episode_steps` would cap `max_steps`.
            gymnasium.register(
                env_id,
                entry_point="jaxchaos.interop.conversion:make_registered_env",
                kwargs={"task_name": task_name},
            )
