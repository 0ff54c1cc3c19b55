"""The `jaxchaos` command and its experiment files."""

import contextlib
import functools
import io
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas
import pytest
import xarray

import jaxchaos as jc
from jaxchaos.cli.command import main
from jaxchaos.cli.reader import read_experiment
from jaxchaos.sweeps import workers

GRID_EXPERIMENT = """
seeds = 6
episodes = 60
[task]
type = "GridWorld"
map = "maps/small.txt"
rotate_every = false
[agents."$table"]
type = "TabularQ"
exploration = { type = "EpsilonGreedy" }
[grid]
exploration.epsilon = [0.0, 0.5]
learning_rate = [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]
"""
SMALL_EXPERIMENT = """
steps = 9999
[task]
type = "Centering"
[agents."ε-greedy"]
type = "FisherEigen"
"""


def get_output_directory(path):
    return path.with_name("experiment-results")


@pytest.fixture
def path(tmp_path):
    """The path of GRID_EXPERIMENT, saved with a byte order mark and CRLF line endings."""
    (tmp_path / "maps").mkdir()
    (tmp_path / "maps/small.txt").write_text("S..\n.#G\n")
    (tmp_path / "experiment.toml").write_bytes(
        b"\xef\xbb\xbf" + GRID_EXPERIMENT.replace("\n", "\r\n").encode()
    )
    return tmp_path / "experiment.toml"


@pytest.mark.slow
def test_run_writes_results_and_resumes(path, capsys, monkeypatch):
    assert main(["run", str(path)]) == 0
    output_directory = get_output_directory(path)
    output = capsys.readouterr().out
    results = xarray.load_dataset(output_directory / "results.nc")
    assert results["episode_length"].shape == (1, 2, 7, 6, 60)
    assert (results["episode_length"][0, 0, ..., -1] == 3).all()
    assert "3 [3, 3]" in output
    assert "Best: $table, exploration.epsilon 0, learning_rate 0.1\n  selected on 3 seeds" in output
    for name in ("learning-curves.png", "scores.png"):
        assert (output_directory / name).read_bytes().startswith(b"\x89PNG")
    runs = pandas.read_csv(output_directory / "results.csv").set_index(
        ["exploration.epsilon", "learning_rate", "seed"]
    )
    assert len(runs) == 2 * 7 * 6
    assert "Total return over all of training, on the 3 other seeds" in output
    np.testing.assert_allclose(
        runs["return_total"].to_xarray(), results["episode_return"][0].sum("episode"), atol=1e-4
    )
    assert runs["rank"].is_monotonic_increasing
    assert runs["steps"].to_xarray().equals(results["steps"].squeeze(drop=True))

    for name in ("best-agent.gif", "best-agent-2.gif"):
        assert main(["play", str(output_directory / "best-agent.npz")]) == 0
        assert "length 3, 95% interval [3, 3]" in capsys.readouterr().out
        assert (output_directory / name).read_bytes().startswith(b"GIF")
    assert (
        main(
            [
                "play",
                str(output_directory / "best-agent.npz"),
                "--out",
                str(output_directory / name),
            ]
        )
        == 1
    )
    assert main(["play", str(path)]) == 1

    monkeypatch.setattr(workers, "JobRunner", None)
    assert main(["run", str(path)]) == 0
    path.write_text(GRID_EXPERIMENT.replace("episodes = 60", "episodes = 61"))
    assert main(["run", str(path)]) == 1
    assert "episodes was 60, and is now 61" in capsys.readouterr().err
    xarray.testing.assert_identical(xarray.load_dataset(output_directory / "results.nc"), results)


@pytest.fixture(scope="module")
def finished_experiment(tmp_path_factory):
    """The path of a small experiment that has run, and its report on a cp1252 terminal."""
    path = tmp_path_factory.mktemp("finished") / "experiment.toml"
    path.write_text(SMALL_EXPERIMENT, encoding="utf-8")
    terminal = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    with contextlib.redirect_stdout(terminal):
        assert main(["run", str(path)]) == 0
    return path, terminal.buffer.getvalue().decode("cp1252")


@pytest.fixture
def finished_path(finished_experiment, tmp_path):
    """The path of a copy of that experiment, with its output directory."""
    path, _ = finished_experiment
    return shutil.copytree(path.parent, tmp_path / "copy") / path.name


def test_report_omits_constant_episode_length(finished_experiment):
    _, output = finished_experiment
    assert "return, first" in output
    assert "length" not in output.partition("Wrote")[0]


def test_report_escapes_characters_that_the_terminal_cannot_encode(finished_experiment):
    path, output = finished_experiment
    assert r"\u03b5-greedy" in output
    assert xarray.load_dataset(get_output_directory(path) / "results.nc")["agent"] == "ε-greedy"


def test_play_animates_observations_of_a_task_without_a_map(finished_path):
    assert main(["play", str(get_output_directory(finished_path) / "best-agent.npz")]) == 0


@pytest.mark.parametrize("name", ["results.nc", "results.csv", "best-agent.npz"])
def test_run_does_not_overwrite_unrelated_files(name, tmp_path, capsys):
    (tmp_path / "store").mkdir()
    (tmp_path / name).write_text("user data")
    assert main(["run", "--out", str(tmp_path)]) == 1
    assert f"{name} exists and would be overwritten" in capsys.readouterr().err
    assert list((tmp_path / "store").iterdir()) == []


def test_run_does_not_overwrite_modified_results(finished_path, capsys):
    results_path = get_output_directory(finished_path) / "results.nc"
    results = xarray.load_dataset(results_path)
    results.attrs["experiment"] = results.attrs["experiment"].replace("9999", "5000")
    results.to_netcdf(results_path)
    assert main(["run", str(finished_path)]) == 1
    assert "would be overwritten" in capsys.readouterr().err
    results_path.unlink()
    assert main(["run", str(finished_path)]) == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs ulimit")
def test_write_error_is_one_line_and_leaves_no_partial_file(finished_path):
    output_directory = get_output_directory(finished_path)
    for file_path in output_directory.glob("*.*"):  # The store remains, so nothing is retrained.
        file_path.unlink()
    script = 'ulimit -f 12; "$0" -B -m jaxchaos run "$1"'
    process = subprocess.run(
        ["bash", "-c", script, sys.executable, finished_path], capture_output=True, text=True
    )
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1
    assert line.endswith("results.nc: File too large")
    assert [entry.name for entry in output_directory.iterdir()] == ["store"]


def test_false_in_a_grid_is_none_unless_the_field_is_boolean(path):
    path.write_text(
        GRID_EXPERIMENT + "rotate_every = [false, 10]\nnormalized = [false]\n"
        'traces = { off = false, on = { type = "Traces" } }'
    )
    grid = read_experiment(path)["grid"]
    assert grid["rotate_every"] == {"false": None, "10": 10}
    assert grid["normalized"] == [False]
    assert grid["traces"]["off"] is None


@pytest.mark.parametrize(
    ("paper", "agent_class"), [("chaotic", jc.ChaoticQ), ("self-adjusting", jc.FisherEigen)]
)
def test_starter_parses_with_its_options_uncommented(paper, agent_class, path, capsys):
    assert main(["starter", paper]) == 0
    text = (
        capsys.readouterr()
        .out.replace("# [grid]\n# ", "[grid]\n")
        .replace('# map = "maze', 'map = "maps/small')
    )
    path.write_text(text)
    experiment = read_experiment(path)
    assert repr(next(iter(experiment["agent"].values()))) == repr(agent_class())
    assert len(experiment["grid"]) == 1


@pytest.mark.parametrize(
    ("task", "state_count"),
    [
        ('type = "GridWorld"\ntext = "ab"\nlegend = { a = "start", b = "goal" }', 2),
        ('type = "BlockingMaze"\nchange_after = 9\nslip = 0.1', 54),
        ('type = "BoxedCartPole"\ngravity = 5', 162),
        ('type = "Gymnasium"\nname = "FrozenLake-v1"\noptions = { map_name = "8x8" }', 64),
        (
            'type = "Changing"\nevery = 5\ntasks = [{ type = "TMaze" }, { type = "TMaze" }]',
            4,
        ),
    ],
)
def test_parses_task_types_and_labelled_axes(task, state_count, path):
    grid = 'optimizer = ["sgd", "adam"]\nexploration = { a = { type = "Boltzmann" } }'
    path.write_text(f'steps = 9\n[task]\n{task}\n[agents.a]\ntype = "NetworkQ"\n[grid]\n{grid}')
    experiment = read_experiment(path)
    assert experiment["env"].spec.states == state_count
    assert experiment["grid"]["optimizer"]["adam"].__name__ == "adam"
    assert isinstance(experiment["grid"]["exploration"]["a"], jc.Boltzmann)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("episodes", "epsiodes", "did you mean 'episodes'"),
        ("rotate_every", "rotate_evry", "did you mean 'rotate_every'"),
        ("TabularQ", "TabulerQ", "did you mean 'TabularQ'"),
        ("GridWorld", "GRIDWORLD", "did you mean 'GridWorld'"),
        ("TabularQ", "mine.Sarsa", "RandomVectorQ, SelfTuningChaoticQ, TabularQ. Your own"),
        ("learning_rate", "learningrate", "did you mean 'learning_rate'"),
        ("exploration.epsilon", "exploration.epsilom", "did you mean 'epsilon'"),
        ('{ type = "EpsilonGreedy" }', '"EpsilonGreedy"', "must be an instance of Exploration"),
        ("small.txt", "absent.txt", "absent.txt"),
        ("seeds = 6", "seeds = = 6", "line 2"),
        ("seeds = 6", 'seeds = "four"', "seeds must be a number"),
        ("episodes = 60", "", "either episodes or steps"),
        ('[agents."$table"]', "[agents]", "give each agent a name"),
        ('[agents."$table"]', "[[agents]]", "must be a table"),
        ('type = "GridWorld"', "", "needs the key 'type'"),
        ("[0.0, 0.5]", "[0.0, 5]", "at most 1, not 5"),
        ("[0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]", "0.5", "must be a list"),
        ("[0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7]", "{}", "'learning_rate' needs from 1"),
        ("seeds = 6", "points = [{ discount = 0.5 }]", "either grid or points"),
        ("[grid]", "[points]", "each written [[points]]"),
        ("[grid]", "[search]", "unknown key 'exploration'"),
        ("[grid]", "[search.space]\ndiscount = { low = 0 }", "range of discount needs numbers"),
        ("[grid]", "[search.space]\ndiscount = { low = 0, hihg = 1 }", "did you mean 'high'"),
        ("[grid]", '[score]\nof = "length"\n[grid]', "minimize = true"),
        pytest.param("[0.0, 0.5]", "[" * 2000 + "]" * 2000, "nested too deeply", id="brackets"),
        pytest.param(".epsilon", ".a" * 2000, "nested too deeply", id="dots"),
    ],
)
def test_every_error_is_one_line(path, capsys, old, new, message):
    path.write_text(GRID_EXPERIMENT.replace(old, new))
    assert main(["run", str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not get_output_directory(path).exists()


def test_parses_points_flows_and_non_tabular_gymnasium_ids(path):
    points = '[[points]]\nwiring = { type = "Ring" }\n[[points]]\nexploration.epsilon = 0.1'
    for task, task_class in (
        ('"LorenzWing"', jc.LorenzWing),
        ('"Gymnasium"\nname = "Acrobot-v1"', jc.PythonTask),
    ):
        path.write_text(f'[task]\ntype = {task}\n[agents.a]\ntype = "ChaoticQ"\n{points}')
        experiment = read_experiment(path)
        assert isinstance(experiment["env"], task_class)
        assert repr(experiment["points"]) == "[{'wiring': Ring()}, {'exploration.epsilon': 0.1}]"


@pytest.mark.slow
def test_run_searches_and_saves_the_best_trial(path, capsys):
    distributions = pytest.importorskip("optuna").distributions
    search = '[agents.b]\ntype = "TabularQ"\n[search]\ntrials = 4\nfresh_seeds = 6\n[search.space]'
    path.write_text(
        f"{SMALL_EXPERIMENT}\n{search}\ntau_p = {{ low = 2, high = 90, log = true }}", "utf-8"
    )
    assert read_experiment(path)["space"] == {
        "tau_p": distributions.FloatDistribution(2, 90, log=True)
    }
    assert main(["run", str(path)]) == 0
    assert "selected on 4 seeds; on 6 other seeds" in capsys.readouterr().out
    trials = pandas.read_csv(get_output_directory(path) / "trials.csv")
    assert trials["agent"].tolist() == ["ε-greedy"] * 4 + ["b"]
    best_agent = jc.load_run(get_output_directory(path) / "best-agent.npz").agent
    assert best_agent.tau_p == pytest.approx(trials["tau_p"][trials["score"].idxmax()])


@pytest.mark.slow
def test_run_supports_wirings_and_python_tasks(path, capsys, monkeypatch):
    path.write_text(
        """
        episodes = 2
        [task]
        type = "Levels"
        env = { type = "PythonTask", make = "Pendulum-v1", options = { g = 5 }, max_steps = 7 }
        [agents.ring]
        type = "ChaoticQ"
        units = 20
        wiring = { type = "Ring" }
        [grid]
        options.g = [1, 9]
        """
    )
    with ThreadPoolExecutor(1) as executor:  # Each worker process would import and compile again.
        monkeypatch.setattr(jc, "sweep", functools.partial(jc.sweep, executor=executor))
        assert main(["run", str(path)]) == 0, capsys.readouterr().err
    assert jc.load_run(get_output_directory(path) / "best-agent.npz").steps == 14
    results = xarray.load_dataset(get_output_directory(path) / "results.nc")
    assert (results["episode_length"] == 7).all()
    assert (results["episode_return"].diff("options.g") != 0).all()
