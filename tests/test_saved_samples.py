"""Saved runs of every built-in agent and controller load, in formats 2 and later.

Release 0.2.0 wrote the samples of format 2, and `format-2-actions.json` lists the first 12 actions
that each selected in that release. The samples of later formats contain some of the same runs.
"""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compile_unoptimized, run_python

import jaxchaos as jc

SAMPLE_DIRECTORY = Path(__file__).parent / "samples"
EXPECTED_ACTIONS = json.loads((SAMPLE_DIRECTORY / "format-2-actions.json").read_text())
# The sample "controller" is a run of a `Controller`, which has no task to evaluate on.
EVALUATED_SAMPLES = [
    pytest.param(name, marks=() if name == "fisher-eigen" else pytest.mark.slow)
    for name in EXPECTED_ACTIONS
    if name != "controller"
]


def compute_double_well_derivative(x, u):
    return x - x**3 + u


def step_sine_map(x, r):
    return r * jnp.sin(jnp.pi * x) / 4


# The samples refer to these functions by name. The second is also the name of a built-in map.
compute_double_well_derivative.__name__ = "two_wells"
step_sine_map.__name__ = "logistic"


def make_user_task(name):
    """Return the task of a sample that contains a user-defined function, or else None."""
    make_flow = functools.partial(
        jc.FlowControl, compute_double_well_derivative, jc.Box(-1, 1), 0.1, near=[0], max_steps=50
    )
    if name == "actor-critic":
        return make_flow([[-1, 1]], window=0.2)
    if name == "lqr-user-flow":
        return make_flow([[-2, 2]])
    if name == "ogy-user-map":
        return jc.MapControl(step_sine_map, 3.8, [-0.1, 0.1], [[0, 1]], [[0.1, 0.9]]).binned(10)
    return None


@functools.cache
def load_sample(name):
    return jc.load_run(SAMPLE_DIRECTORY / f"{name}-2.npz", env=make_user_task(name))


@pytest.mark.parametrize("name", EVALUATED_SAMPLES)
def test_format_2_sample_reproduces_recorded_actions(name):
    run = load_sample(name)
    record = {
        "action": lambda step: step.action.sum().astype(float),
        "observation": lambda step: step.now.observation.sum(),
    }
    evaluate = functools.partial(jc.evaluate, steps=12, record=record)
    # The initial states of `LorenzControl` come from a long chaotic burn-in, so they are reproduced
    # only with the rounding of the default compiler options.
    if not isinstance(run.env, jc.LorenzControl):
        evaluate = compile_unoptimized(evaluate)
    evaluation = evaluate(run)
    evaluation.raise_faults()
    # In format 2, the task of `ogy` applied the control, so those samples list the observations.
    values = evaluation.records["observation" if name.startswith("ogy") else "action"]
    np.testing.assert_allclose(values, EXPECTED_ACTIONS[name], atol=5e-3)


@pytest.mark.parametrize(
    "path", sorted(SAMPLE_DIRECTORY.glob("*-[34].npz")), ids=lambda path: path.stem
)
def test_formats_3_and_4_load_as_the_same_run_as_format_2(path):
    runs = jc.load_run(path), load_sample(path.stem.rpartition("-")[0])
    assert repr(runs[0]) == repr(runs[1])
    leaves = (jax.tree.leaves((run.agent, run.env, run.weights, run.agent_state)) for run in runs)
    for leaf, expected_leaf in zip(*leaves, strict=True):
        np.testing.assert_allclose(leaf, expected_leaf, rtol=1e-4)


def test_format_2_task_keeps_its_window_and_has_no_control_cost():
    user_task, built_in_task = load_sample("lqr-user-flow").env, load_sample("lqr-lorenz").env
    assert (user_task.window, user_task.control_cost) == (1, 0)
    assert (built_in_task.window, built_in_task.control_cost) == (2, 0)


def test_user_function_is_not_resolved_to_built_in_function_of_same_name():
    with pytest.raises(ValueError, match="refers to logistic.*pass env="):
        jc.load_run(SAMPLE_DIRECTORY / "ogy-user-map-2.npz")


@pytest.mark.slow
def test_every_run_loads_before_its_modules_are_imported(tmp_path):
    names = [name for name in EXPECTED_ACTIONS if make_user_task(name) is None]
    paths = [SAMPLE_DIRECTORY / f"{name}-2.npz" for name in names]
    runs = [load_sample(name) for name in names] + [jc.no_control(jc.LogisticControl())]
    for index, run in enumerate(runs):
        paths.append(tmp_path / f"{index}.npz")
        jc.save_run(run, paths[-1])
    code = """
        import gc, sys

        gc.set_threshold(100_000)
        for path in sys.argv[1:]:
            for name in [name for name in sys.modules if name.startswith("jaxchaos")]:
                del sys.modules[name]  # Each file is loaded with an empty class registry.
            import jaxchaos as jc

            run = jc.load_run(path)
            print(type(run.agent).__name__, type(run.env).__name__)
    """
    expected = [f"{type(run.agent).__name__} {type(run.env).__name__}" for run in runs]
    assert run_python(code, *paths).splitlines() == expected[:-1] + expected


def test_controller_sample_reproduces_recorded_actions():
    controller = jc.Controller.of(load_sample("controller"))
    assert [controller.reset(state) for state in range(3)] == EXPECTED_ACTIONS["controller"]


@pytest.mark.parametrize("key", ["key", "env", "learned", "status"])
def test_error_names_missing_header_entry(key, tmp_path):
    arrays = dict(np.load(SAMPLE_DIRECTORY / "controller-2.npz"))
    header = json.loads(arrays["header"].item())
    del header[key]
    np.savez(tmp_path / "run.npz", **arrays | {"header": np.array(json.dumps(header))})
    with pytest.raises(ValueError, match=f"is corrupt: it has no entry '{key}'"):
        jc.load_run(tmp_path / "run.npz")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["least-squares-vector", "least-squares-table", "actor-critic"])
def test_least_squares_sample_resumes_training(name):
    @compile_unoptimized
    def resume_training(run):
        return jc.train(run.agent, run.env, jax.random.key(1), steps=1000, start=run)

    run = load_sample(name)
    resumed = resume_training(run)
    resumed.raise_faults()
    assert resumed.trained.step == run.trained.step + 1000
    assert not resumed.diverged
