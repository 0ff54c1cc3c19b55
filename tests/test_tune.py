"""Hyperparameter search with `tune`."""

import itertools
import sys

import jax.numpy as jnp
import pandas
import pytest
from helpers import ConstantAgent, assert_same_results
from matplotlib.figure import Figure

import jaxchaos as jc
from jaxchaos.sweeps import workers

optuna = pytest.importorskip("optuna")
FloatDistribution = optuna.distributions.FloatDistribution


@jc.component
class QuadraticAgent(ConstantAgent):
    """An agent whose state is a loss with its minimum at (0.3, 0.6).

    For x > 0.8 a few seeds diverge, and the others have a loss below that minimum.
    """

    x: float = 0.5
    y: float = 0.5

    def draws(self, spec):
        return 1

    def init(self, weights, spec):
        return jnp.float32(0)

    def step(self, weights, state, now, draws):
        loss = jnp.where(self.x > 0.8, -1, (self.x - 0.3) ** 2 + (self.y - 0.6) ** 2)
        is_finite = (self.x <= 0.8) | ~now.first | (draws[0] > 0.1)
        return loss + 1e-3 * draws[0], jnp.int32(self.action), is_finite


def run_search(**options):
    defaults = {
        "agent": QuadraticAgent(),
        "space": {"x": FloatDistribution(0, 1), "y": FloatDistribution(0, 1)},
        "trials": 48,
        "steps": 2,
        "seeds": 8,
        "score": "measure",
        "minimize": True,
        "measure": lambda run: run.agent_state,
    }
    return jc.tune(env=jc.TMaze(), **defaults | options)


@pytest.mark.slow
@pytest.mark.usefixtures("on_the_cpu")
def test_search_finds_the_minimum_avoids_divergence_and_resumes(tmp_path, monkeypatch, capfd):
    batches, runner_class = [], workers.JobRunner

    def start_runner(compiled_job, batch, device):
        batches.append(batch)
        return runner_class(compiled_job, batch, device)

    monkeypatch.setattr(workers, "JobRunner", start_runner)
    shorter = run_search(trials=32, store=tmp_path)
    batches.clear()
    search = run_search(store=tmp_path)
    assert [x.config_mask.sum() for x in batches if x.layout.config_count > 1] == [16] * 8
    pandas.testing.assert_frame_equal(search.trials[:32], shorter.trials)
    assert search.best == pytest.approx({"x": 0.3, "y": 0.6}, abs=0.1)
    assert search.study.best_params == search.best
    failed = search.trials[search.trials["x"] > 0.8]
    assert len(failed)
    assert ((failed["failed"] > 0) & (failed["score"] < 0)).all()

    assert search.results["seed"].values.tolist() == list(range(8, 24))
    assert search.summary["median"].item() == pytest.approx(search.results["measure"].median())
    assert (
        jc.trained(QuadraticAgent(), jc.TMaze(), search.results.sel(seed=9)).agent.x
        == search.best["x"]
    )
    assert jc.load(tmp_path)["finished"].shape == (48, 8)
    batches.clear()
    assert_same_results(run_search(store=tmp_path).results, search.results)
    assert not batches
    assert capfd.readouterr() == ("", "")

    ax = jc.plot.trials(search, ax=Figure().subplots())
    assert [len(x.get_offsets()) for x in ax.collections] == [48 - len(failed), len(failed)]
    assert ax.get_legend().get_window_extent().y1 < ax.bbox.y0
    assert ax.lines[0].get_ydata()[-1] == search.study.best_value
    assert ax.lines[1].get_ydata()[0] == search.summary["median"].item()


@pytest.mark.slow
@pytest.mark.parametrize(("sampler_name", "batch"), [("GridSampler", 16), ("BruteForceSampler", 4)])
@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_exhaustive_sampler_ends_the_search_with_a_result(sampler_name, batch, capfd):
    space = {"x": [0.1, 0.3, 0.5], "y": [0.6, 0.9]}
    arguments = [space] if sampler_name == "GridSampler" else []
    sampler = getattr(optuna.samplers, sampler_name)(*arguments, seed=0)
    search = run_search(space=space, sampler=sampler, batch=batch, seeds=1, fresh_seeds=1)
    assert search.best == search.study.best_params == {"x": 0.3, "y": 0.6}
    configs = sorted(search.trials[["x", "y"]].itertuples(index=False, name=None))
    assert configs == list(itertools.product(*space.values()))
    assert len(search.study.trials) < len(configs) + batch
    assert capfd.readouterr() == ("", "")


def test_faulted_trials_rank_last_and_raise_if_all_trials_fault():
    options = {"agent": ConstantAgent(), "steps": None, "episodes": 2, "measure": None}
    options |= {"score": "episode_return", "minimize": False}
    options |= {"seeds": 1, "fresh_seeds": 1, "trials": 6, "batch": 1}
    with pytest.raises(ValueError, match="no trial is best.*action outside"):
        run_search(**options, space={"action": [9]})
    search = run_search(**options, space={"action": {"invalid": 9, "valid": 1}})
    assert search.best == {"action": 1}
    assert set(search.trials["action"]) == {"invalid", "valid"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"space": {}}, "space must be a dict"),
        ({"space": {"x": (0, 1)}}, "FloatDistribution"),
        ({"space": {"xx": FloatDistribution(0, 1)}}, "'xx' is a field of neither"),
        ({"minimize": None}, "minimize=True or False"),
        ({"fresh_seeds": [7, 8]}, "7 is in seeds"),
        ({"trials": 10**9}, "trials must be .* at most 100,000"),
        ({"statistic": "mode"}, "no statistic 'mode'"),
        ({"sampler": optuna.samplers.RandomSampler}, "must be an instance"),
    ],
)
def test_rejects_invalid_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        run_search(**options)


def test_import_error_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(ImportError, match="pip install optuna"):
        run_search()
