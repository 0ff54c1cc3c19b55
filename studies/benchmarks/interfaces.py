"""Time three agents through every interface, on tasks that they were not tuned on.

    python -m studies.benchmarks.interfaces

Each cell is measured in a new process. It has the seconds of a first call, compilation included,
and the marginal microseconds per step in a job ten times as long. The part `to_gymnasium` times
tasks without an agent, resets included.
"""

import contextlib
import io
import tempfile
from pathlib import Path

import gymnasium
import jax
import numpy as np

import jaxchaos as jc
from jaxchaos.cli import command
from studies.benchmarks.timing import run_in_new_process, time_call
from studies.report import format_number, parse_options, print_row

KEY, SEED_COUNT = jax.random.key(0), 4
# Each agent's task in JAX, its task in Python, and the steps of a small job in JAX.
AGENTS = {
    "SelfTuningChaoticQ": ("LorenzWing", "Acrobot-v1", 100_000),
    "LeastSquaresQ": ("LorenzWing", "Acrobot-v1", 10_000),
    "ChaoticActorCritic": ("LorenzControl", "Pendulum-v1", 10_000),
}
RHO, PYTHON_STEPS = 35, 2000
GYMNASIUM_TASKS = "LorenzControl", "KuramotoSivashinsky", "GridWorld"


def run_train(agent, task, _, steps):
    jc.train(getattr(jc, agent)(), getattr(jc, task)(rho=RHO), KEY, steps=steps).steps.item()
    return steps


def run_sweep(agent, task, _, steps):
    pair = getattr(jc, agent)(), getattr(jc, task)(rho=RHO)
    return jc.sweep(*pair, seeds=SEED_COUNT, steps=steps, progress=False)["steps"].sum().item()


def run_cli(agent, task, _, steps):
    text = f"""
        seeds = {SEED_COUNT}
        steps = {steps}
        task = {{ type = "{task}", rho = {RHO} }}
        agents.one.type = "{agent}"
    """
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        (file := Path(directory, "timed.toml")).write_text(text)
        assert command.main(["run", str(file)]) == 0
    return SEED_COUNT * steps


def run_controller(agent, _, name, steps):
    """Step a `Controller` on random observations, so that no simulator is timed."""
    spec = jc.PythonTask(name).spec
    controller = jc.Controller(getattr(jc, agent)(), spec, KEY)
    observations = np.random.default_rng(0).normal(size=(steps, spec.features))
    controller.reset(observations[0])
    for observation in observations:
        controller.step(observation, observation[0], False, False)
    return steps


def train_on_python_task(agent, _, name, steps):
    return jc.train(getattr(jc, agent)(), jc.PythonTask(name), KEY, steps=steps).steps.item()


def run_simulator(_, __, name, steps):
    return step_environment(gymnasium.make(name), steps)


def step_environment(env, steps):
    env.reset(seed=0)
    action = env.action_space.sample()
    for _ in range(steps):
        if any(env.step(action)[2:4]):
            env.reset()
    return steps


JAX_INTERFACES = {
    "`train`": run_train,
    f"`sweep`, {SEED_COUNT} seeds": run_sweep,
    "The command": run_cli,
}
PYTHON_INTERFACES = {
    "`Controller`": run_controller,
    "`train` on a `PythonTask`": train_on_python_task,
    "Its simulator alone": run_simulator,
}


def time_interface(interface, agent):
    *tasks, steps = AGENTS[agent]
    run_interface, steps = (
        (JAX_INTERFACES | PYTHON_INTERFACES)[interface],
        steps if interface in JAX_INTERFACES else PYTHON_STEPS,
    )
    return time_steps(lambda step_count: run_interface(agent, *tasks, step_count), steps)


def time_gymnasium_task(task):
    env = jc.to_gymnasium(getattr(jc, task)())
    return time_steps(lambda step_count: step_environment(env, step_count), PYTHON_STEPS)


def time_steps(run_steps, steps):
    # The second call of each size compiles nothing.
    step_counts = steps, steps, 10 * steps, 10 * steps
    first, small, _, large = (time_call(lambda n=n: run_steps(n)) for n in step_counts)
    marginal_seconds = (large[0] - small[0]) / (large[1] - small[1])
    return f"{first[0]:.1f} s, {format_number(marginal_seconds * 1e6, 2)} µs"


def print_agent_table(agents):
    print_row("Interface", *(f"`{agent}`" for agent in agents), is_header=True)
    for interface in JAX_INTERFACES | PYTHON_INTERFACES:
        print_row(
            interface, *(run_in_new_process(time_interface, interface, agent) for agent in agents)
        )


def main():
    parts = parse_options(__doc__, parts=[*AGENTS, "to_gymnasium"]).parts
    if agents := [part for part in parts if part in AGENTS]:
        print_agent_table(agents)
        print()
    if "to_gymnasium" in parts:
        print_row("Interface", *(f"`{task}`" for task in GYMNASIUM_TASKS), is_header=True)
        cells = (run_in_new_process(time_gymnasium_task, task) for task in GYMNASIUM_TASKS)
        print_row("`to_gymnasium`", *cells)


if __name__ == "__main__":
    main()
