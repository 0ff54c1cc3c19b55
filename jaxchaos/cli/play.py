"""`jaxchaos play`: evaluate a saved agent, and animate its first episode."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import jaxchaos
from jaxchaos.cli.reader import read_experiment
from jaxchaos.envs.wrappers.base import Wrapper

_MAX_ANIMATED_STEPS = 2000


def play_agent(
    agent_path: Path, gif_path: Path | None, episodes: int, greedy: bool, task_path: Path | None
) -> Iterator[str]:
    """Evaluate and animate the agent, and yield each line of output when it is available."""
    if gif_path is None:
        names = (f"{agent_path.stem}{f'-{k}' if k > 1 else ''}.gif" for k in itertools.count(1))
        gif_path = next(path for path in map(agent_path.with_name, names) if not path.exists())
    elif gif_path.exists():
        raise ValueError(
            f"{gif_path} exists and would be overwritten: move it, or pass another --out"
        )
    elif gif_path.suffix.lower() != ".gif":
        raise ValueError(f"the animation is a GIF, so {gif_path} must end in .gif")
    env = read_experiment(task_path)["env"] if task_path else None
    try:
        run = jaxchaos.load_run(agent_path, env=env)
    except ValueError as error:
        raise ValueError(str(error).replace("env=", "--task with its experiment file")) from None

    evaluation = jaxchaos.evaluate(run, episodes=episodes, greedy=greedy)
    if evaluation.diverged:
        raise ValueError(f"the agent in {agent_path} has diverged: its values are not finite")
    yield f"{run.agent!r} on {run.env!r}"
    yield f"Mean of {episodes} episodes, {'greedy' if greedy else 'exploring'}, without learning:"
    for name in ("return", "length"):
        mean, low, high = jaxchaos.interval(getattr(evaluation, f"episode_{name}"), "mean")
        interval = "" if np.isnan(low) else f", 95% interval [{low:.4g}, {high:.4g}]"
        yield f"  {name} {mean:.4g}{interval}"

    step_count = min(int(evaluation.episode_length[0]), _MAX_ANIMATED_STEPS)
    trace = jaxchaos.trace(run, steps=step_count, greedy=greedy)
    base_env = run.env
    while isinstance(base_env, Wrapper):
        base_env = base_env.inner
    if "x" in trace or isinstance(base_env, jaxchaos.GridWorld):
        animation = jaxchaos.plot.animate(trace, run.env)
    else:  # Without a state signal or a map, the observations are animated.
        observations = trace["observation"].values.reshape(step_count, -1).astype(float)
        animation = jaxchaos.plot.animate(trace.assign(x=(("step", "coordinate"), observations)))
    gif_path.parent.mkdir(parents=True, exist_ok=True)
    animation.save(gif_path)
    yield f"Wrote {gif_path}, which shows the first episode."
