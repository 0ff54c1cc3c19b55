"""Third-party environments: time limits, invalid observations, constructor errors and imports."""

import json
import sys
import types

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import KEY, ConstantAgent

import jaxchaos as jc
from jaxchaos.cli.command import main
from jaxchaos.cli.reader import read_experiment
from jaxchaos.core.files import read_arrays, write_arrays
from jaxchaos.envs.adapters.external_task import UNLIMITED_STEPS
from jaxchaos.envs.adapters.python_task import Simulator

MODULE = "module_named_in_a_file"


class ConstantEnv(gymnasium.Env):
    """Returns one observation at every step, and terminates after 1,200 steps."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=None, observation=0, **attributes):
        self.observation_space = spaces.Discrete(4) if space is None else space
        self.observation = observation
        vars(self).update(attributes)

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return self.observation, {}

    def step(self, action):
        self.step_count += 1
        return self.observation, 0.0, self.step_count == 1200, False, {}


@pytest.fixture
def registered_ids(monkeypatch):
    entry_points = {
        "Constant-v0": ConstantEnv,
        "Forwarding-v0": lambda env_id: gymnasium.make(env_id).unwrapped,
    }
    for env_id, entry_point in entry_points.items():
        spec = gymnasium.envs.registration.EnvSpec(env_id, entry_point)
        monkeypatch.setitem(gymnasium.registry, env_id, spec)


@pytest.fixture
def importable_module(tmp_path, monkeypatch, registered_ids):
    """An empty module, also inside a namespace package, that no test may import implicitly."""
    (tmp_path / "plain_directory").mkdir()
    for directory in (tmp_path, tmp_path / "plain_directory"):
        (directory / f"{MODULE}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    yield
    assert not [sys.modules.pop(name) for name in list(sys.modules) if name.endswith(MODULE)]


def write_experiment(directory, task, extra=""):
    path = directory / "experiment.toml"
    path.write_text(f'episodes = 1\nagents.a.type = "TabularQ"\n[task]\n{task}\n{extra}')
    return path


def test_simulator_with_an_attribute_p_is_not_truncated():
    env = jc.PythonTask(ConstantEnv, {"P": 101325.0})
    assert jc.train(ConstantAgent(), env, KEY, episodes=1).episode_length.tolist() == [1200]


@pytest.mark.parametrize("value", [None, "text", np.eye(4), np.full((4, 2, 4), 0.25), {"gain": 2}])
def test_only_a_transition_table_gets_the_default_time_limit(value):
    options = {"P": value, "initial_state_distrib": np.full(4, 0.25)}
    assert jc.PythonTask(ConstantEnv, options).spec.max_steps == UNLIMITED_STEPS
    assert jc.PythonTask("CliffWalking-v1").spec.max_steps == 1000


@pytest.mark.usefixtures("registered_ids")
def test_experiment_file_runs_a_simulator_with_an_attribute_p_in_python(tmp_path):
    path = write_experiment(tmp_path, 'type = "Gymnasium"\nname = "Constant-v0"\noptions.P = 2.5')
    assert isinstance(read_experiment(path)["env"], jc.PythonTask)


INTEGER_BOX = spaces.Box(0, 9, (2,), np.uint8)


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (spaces.Box(0, 1, (2,), int), [0.3, 0.9], r"\[0.3, 0.9\] cannot be represented in int64"),
        (INTEGER_BOX, np.array([300, 1]), "cannot be represented in uint8"),
        (INTEGER_BOX, np.array([np.nan, 1]), "cannot be represented in uint8"),
        (spaces.MultiBinary(2), [0.3, 0.9], "cannot be represented"),
        (spaces.MultiDiscrete([2, 2]), np.array([2, 0]), "not an integer element"),
        (spaces.Tuple([spaces.Discrete(3)]), (-1,), r"observation\[0\] -1 is not an integer"),
        (spaces.Tuple([spaces.Discrete(3)]), (1, 1), "tuple of length 1"),
        (spaces.Dict(level=INTEGER_BOX), {"level": [0.3, 1]}, r"observation\['level'\] \[0.3"),
        (spaces.Dict(level=INTEGER_BOX), {"height": [0, 1]}, "with the key 'level'"),
        (spaces.OneOf([INTEGER_BOX]), (0, [0.3, 1]), "cannot be represented"),
    ],
)
def test_observation_that_flattening_would_alter_is_rejected(space, observation, message):
    task = jc.PythonTask(lambda: ConstantEnv(space, observation))
    with pytest.raises(ValueError, match=message):
        Simulator(task, seed=0).reset()


@pytest.mark.parametrize(
    ("space", "observation", "expected"),
    [
        (INTEGER_BOX, [3.0, 12.0], [3, 12]),
        (spaces.Box(0, 1, (1,)), np.array([1.1]), [1.1]),
        (spaces.Tuple([spaces.Discrete(2, start=-1), spaces.Discrete(2)]), (-1, 1), [1, 0, 0, 1]),
        (spaces.MultiDiscrete([2, 2], start=[5, 0]), np.array([6, 0]), [0, 1, 1, 0]),
    ],
)
def test_representable_observation_is_accepted(space, observation, expected):
    task = jc.PythonTask(lambda: ConstantEnv(space, observation))
    np.testing.assert_allclose(Simulator(task, seed=0).reset(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("task", "extra"),
    [
        ('type = "Gymnasium"\nname = "FrozenLake-v1"\noptions.map_name = "9x9"', ""),
        ('type = "PythonTask"\nmake = "FrozenLake-v1"\noptions.map_name = "9x9"', ""),
        (
            'type = "PythonTask"\nmake = "FrozenLake-v1"\noptions.map_name = "4x4"',
            '[grid]\noptions.map_name = ["4x4", "9x9"]',
        ),
    ],
)
def test_constructor_error_in_an_experiment_file_is_one_line(task, extra, tmp_path, capsys):
    assert main(["run", str(write_experiment(tmp_path, task, extra))]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "cannot make 'FrozenLake-v1' with {'map_name': '9x9'}: KeyError: '9x9'" in line


def test_constructor_errors_of_functions_and_gymnax_name_the_cause(monkeypatch):
    def create_env(name="", size=1):
        return 1 / size

    with pytest.raises(ValueError, match="'create_env' with {'size': 0}: ZeroDivisionError"):
        jc.PythonTask(create_env, {"size": 0})
    gymnax = types.SimpleNamespace(registered_envs=["Stub-v0"], make=create_env)
    monkeypatch.setitem(sys.modules, "gymnax", gymnax)
    with pytest.raises(ValueError, match="'Stub-v0' with {'size': 0}: ZeroDivisionError"):
        jc.GymnaxTask.make("Stub-v0", {"size": 0})


@pytest.mark.usefixtures("importable_module")
def test_loading_a_run_imports_no_module_that_it_names(tmp_path):
    env, path = jc.PythonTask("Forwarding-v0", {"env_id": "Constant-v0"}), tmp_path / "run.npz"
    jc.save_run(jc.train(ConstantAgent(), env, KEY, steps=1), path)
    assert jc.load_run(path).env.options == env.options
    arrays = read_arrays(path)
    for edit in (
        {"options": {"env_id": f"{MODULE}:Constant-v0"}},
        {"options": {"env_id": f"plain_directory.{MODULE}:Constant-v0"}},
        {"make": f"{MODULE}:Constant-v0", "options": {}},
    ):
        header = json.loads(arrays["header"].item())
        header["env"] |= edit
        write_arrays(path, arrays | {"header": np.array(json.dumps(header))})
        with pytest.raises(ValueError, match=f"{MODULE} yourself"):
            jc.load_run(path)


@pytest.mark.usefixtures("importable_module")
def test_experiment_file_imports_no_module_that_it_names(tmp_path, capsys):
    task = 'type = "PythonTask"\nmake = "Forwarding-v0"\noptions.env_id = "Constant-v0"'
    path = write_experiment(tmp_path, task, f'[grid]\noptions.env_id = ["{MODULE}:Constant-v0"]')
    assert main(["run", str(path)]) == 1
    assert f"import {MODULE} yourself" in capsys.readouterr().err


@pytest.mark.usefixtures("importable_module")
def test_options_are_checked_at_any_depth_and_other_colons_are_accepted():
    text = f"{MODULE}:Name"
    for value in ([[text]], {"id": text}, {text: 1}, np.array([text])):
        with pytest.raises(ValueError, match="option 'inner' of 'Constant-v0' contains"):
            jc.PythonTask("Constant-v0", {"inner": value})
    texts = ["localhost:5555", "http://localhost", r"C:\data", ":", "plain_directory:a", "json:a"]
    assert jc.PythonTask("Constant-v0", {"texts": texts}).spec.states == 4
