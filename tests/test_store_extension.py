"""Lists of points, and the extension of a store with new configurations."""

import shutil

import jax.numpy as jnp
import numpy as np
import pandas
import pytest
import xarray
from helpers import ConstantAgent, assert_same_results, record_compilations
from hypothesis import given, strategies as st

import jaxchaos as jc
from jaxchaos.sweeps import workers
from jaxchaos.sweeps.arguments import read_table
from jaxchaos.sweeps.experiments import Experiment, merge_tables
from jaxchaos.sweeps.store import Store

# At gain 2 the reservoir is chaotic, so a rounding difference soon changes the run.
AGENT, ENV = jc.ChaoticQ(gain=2), jc.GridWorld(rotate_every=20)
GRID = {"gain": [2, 2.2, 2.4, 2.6], "learning_rate": [0.003, 0.01, 0.005]}
MAZE = jc.TMaze()
pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture
def batch_sizes(monkeypatch):
    """The number of requested configurations in each batch that is started."""
    sizes, runner_class = [], workers.JobRunner

    def start_runner(compiled_job, batch, device):
        sizes.append(batch.config_mask.sum())
        return runner_class(compiled_job, batch, device)

    monkeypatch.setattr(workers, "JobRunner", start_runner)
    return sizes


def run_sweep(store=None, agent=AGENT, **options):
    return jc.sweep(agent, ENV, store=store, **{"seeds": 2, "episodes": 40} | options)


def run_maze_sweep(store, agent, **options):
    return jc.sweep(agent, MAZE, store=store, episodes=2, **options)


def read_files(store):
    return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_grid_equals_the_list_of_its_points():
    from_grid = run_sweep(grid=GRID)
    frame = pandas.MultiIndex.from_product(GRID.values(), names=GRID).to_frame(index=False)
    partial_points = [{"gain": 1 + index / 9} for index in range(11)] + [{"learning_rate": 0.1}]
    with record_compilations() as compilations:
        from_frame = run_sweep(points=frame)
        partial = run_sweep(points=partial_points)
    assert not compilations
    assert from_frame["episode_length"].dims == ("point", "seed", "episode")
    np.testing.assert_array_equal(
        from_frame["episode_return"], from_grid["episode_return"].data.reshape(12, 2, 40)
    )
    assert (partial["gain"][-1], partial["learning_rate"][0]) == (2, AGENT.learning_rate)

    grid_best, frame_best = (
        jc.select_best(results, "steps", minimize=True).reset_index()
        for results in (from_grid, from_frame)
    )
    pandas.testing.assert_frame_equal(grid_best, frame_best.drop(columns="point"))
    assert jc.compare(from_frame, 0, 1, along="point")["median"].size == 1


@pytest.mark.slow
def test_extension_executes_only_new_runs_and_preserves_stored_files(tmp_path, batch_sizes):
    first = run_sweep(tmp_path, grid=GRID)
    original_files = read_files(tmp_path)
    batch_sizes.clear()
    extended = run_sweep(tmp_path, grid=GRID | {"gain": [2, 2.1, 2.2, 2.4, 2.6]})
    assert sum(batch_sizes) == 3 * 2
    assert original_files.items() <= read_files(tmp_path).items()
    assert_same_results(extended.sel(gain=GRID["gain"]), first)
    xarray.testing.assert_identical(jc.load(tmp_path), extended)

    # A configuration keeps its index in its batch, in whichever form it is requested.
    batch_sizes.clear()
    single = run_sweep(tmp_path, points=[{"learning_rate": 0.005, "agent.gain": 2.4}], seeds=3)
    assert batch_sizes == [1]
    expected = run_sweep(grid=GRID, seeds=3).sel(gain=2.4, learning_rate=0.005)
    assert_same_results(single.isel(point=0), expected)
    loaded = jc.load(tmp_path)
    assert loaded["finished"].sum() == 15 * 2 + 1
    for gain in (2.1, 2.4):
        run = loaded.sel(gain=gain, learning_rate=0.005, seed=1)
        assert jc.trained(AGENT, ENV, run).agent.gain == gain  # It raises on any difference.


@pytest.mark.slow
def test_axis_applies_only_to_agents_that_have_the_field(tmp_path, batch_sizes):
    single = run_maze_sweep(tmp_path, ConstantAgent())
    agents = {"constant": ConstantAgent(), "tabular": jc.TabularQ()}
    grid = {"discount": [0.5, 0.9]}
    results = run_maze_sweep(tmp_path, agents, grid=grid)
    assert batch_sizes == [1, 2]
    for discount in grid["discount"]:
        assert_same_results(results.sel(agent="constant", discount=discount), single)
    xarray.testing.assert_identical(jc.load(tmp_path), results)
    run = results.sel(agent="constant", discount=0.9, seed=0)
    assert jc.replay(agents, MAZE, run).sizes["step"] == run["steps"]
    labels = [text.get_text() for text in jc.plot.learning_curves(results).get_legend().texts]
    assert labels == ["constant", "tabular, discount 0.5", "tabular, discount 0.9"]

    points = [{"agent": "tabular", "discount": discount} for discount in (0.5, 0.6, 0.7, 0.6)]
    from_points = run_maze_sweep(tmp_path, agents, points=points)
    assert batch_sizes == [1, 2, 2]
    loaded = jc.load(tmp_path)
    assert loaded["agent"].values.tolist() == ["constant", *["tabular"] * 4]
    assert_same_results(loaded.isel(point=[1, 3, 4, 3]), from_points)


@pytest.mark.slow
def test_extension_rejects_changed_code_or_agents(tmp_path):
    @jc.component
    class ClosureAgent(ConstantAgent):
        def init(self, weights, spec):
            return jnp.int32(initial_state)

    def extend_store(agent, **options):
        return run_maze_sweep(tmp_path, agent, measure=lambda run: run.steps * scale, **options)

    initial_state, scale = 1, 1
    extend_store({"a": ClosureAgent()})
    original_files = read_files(tmp_path)
    initial_state, scale = 2, 1
    with pytest.raises(ValueError, match="the code .* has changed"):
        extend_store({"a": ClosureAgent()}, grid={"action": [2]})
    initial_state, scale = 1, 2
    with pytest.raises(ValueError, match="the code .* has changed"):
        extend_store({"b": ClosureAgent(2)})
    with pytest.raises(ValueError, match="agent.a.action was 1, and is now 2"):
        extend_store({"a": ClosureAgent(2)})
    with pytest.raises(ValueError, match="to add one, pass a dict"):
        extend_store(ClosureAgent(2))
    assert read_files(tmp_path) == original_files


def test_concurrent_calls_assign_each_configuration_to_one_manifest(
    tmp_path, monkeypatch, batch_sizes
):
    add_manifest, grid = Store.add_manifest, {"discount": [0.6, 0.7, 0.8]}

    def add_after_other_call(store, manifest):
        monkeypatch.setattr(Store, "add_manifest", add_manifest)
        run_maze_sweep(tmp_path, jc.TabularQ(), grid={"discount": [0.5, 0.6]})
        return add_manifest(store, manifest)

    monkeypatch.setattr(Store, "add_manifest", add_after_other_call)
    results = run_maze_sweep(tmp_path, jc.TabularQ(), grid=grid)
    assert batch_sizes == [2, 2]
    assert jc.load(tmp_path)["finished"].values.ravel().tolist() == [True] * 4

    shutil.rmtree(tmp_path / "about/1")
    with pytest.warns(UserWarning, match="experiment.json is missing"):
        assert jc.load(tmp_path).sizes["discount"] == 2
    assert_same_results(run_maze_sweep(tmp_path, jc.TabularQ(), grid=grid), results)
    assert batch_sizes == [2, 2]


@pytest.mark.slow
def test_1000_batches_are_stored_in_few_shards(tmp_path):
    results = run_maze_sweep(tmp_path, ConstantAgent(), seeds=4000)
    assert len(list(tmp_path.glob("pieces/*"))) < 150
    xarray.testing.assert_identical(jc.load(tmp_path), results)


AGENTS = {"tabular": jc.TabularQ(), "myopic": jc.TabularQ(discount=0.5), "fisher": jc.FisherEigen()}
VALUES_BY_LABEL = {
    "discount": {x: x for x in (0.5, 0.7, 0.9)},
    "learning_rate": {x: x for x in (0.1, 1)},
    "rotate_every": {"never": None, "short": 5, "default": 20},
    "exploration": {"softmax": jc.Boltzmann(2), "epsilon": jc.EpsilonGreedy()},
}


def make_axis_strategy(values):
    """Return a strategy for a list of numbers, or a `{label: value}` dict, from `values`."""
    return st.lists(st.sampled_from(list(values)), min_size=1, unique=True).map(
        lambda labels: {x: values[x] for x in labels} if isinstance(labels[0], str) else labels
    )


GRIDS = st.fixed_dictionaries(
    {}, optional={name: make_axis_strategy(values) for name, values in VALUES_BY_LABEL.items()}
)
POINTS = st.fixed_dictionaries(
    {}, optional={name: st.sampled_from([*x.values()]) for name, x in VALUES_BY_LABEL.items()}
)
CALLS = st.tuples(
    st.lists(st.sampled_from(["myopic", "fisher"]), unique=True),
    st.builds(dict, grid=GRIDS) | st.builds(dict, points=st.lists(POINTS, min_size=1, max_size=4)),
)


@given(st.lists(CALLS, min_size=1, max_size=4))
def test_row_maps_preserve_configurations_across_any_calls(calls):
    manifests, expected_pairs, by_label = [], [], {}

    def check_row_maps(experiment, objects):
        for row_map, expected in zip(experiment.row_maps, expected_pairs, strict=True):
            for row in np.flatnonzero(row_map >= 0):
                assert repr(objects.build_pair(experiment.table, row_map[row])) == expected[row]

    for names, options in calls:
        table, objects = read_table({x: AGENTS[x] for x in ["tabular", *names]}, ENV, **options)
        by_label |= objects.by_label
        experiment = Experiment(table, manifests)
        check_row_maps(experiment, objects)
        pairs = [repr(objects.build_pair(table, row)) for row in range(len(table))]
        assert [pairs[row] for row in experiment.canonical_rows] == pairs
        groups = [{"points": experiment.unplanned_rows}]
        manifests.append(table.to_description() | {"groups": groups})
        expected_pairs.append(pairs)
    merged = Experiment(merge_tables(manifests), manifests)
    check_row_maps(merged, objects._replace(by_label=by_label))
    expected_counts = [len(manifest["groups"][0]["points"]) for manifest in manifests]
    assert [(row_map >= 0).sum() for row_map in merged.row_maps] == expected_counts
    assert all(labels.dtype.kind in "fiU" for _, labels in merged.table.get_coordinates().values())


def test_point_sets_its_fields_at_once_and_distinguishes_lambdas():
    @jc.component
    class IntervalAgent(ConstantAgent):
        low: float = 0.0
        high: float = 1.0
        function: object = jc.field(abs, static=True)

        def validate(self):
            assert self.low < self.high

    points = [{"low": 5, "high": 6, "function": function} for function in (lambda: 1, lambda: 2)]
    table, objects = read_table(IntervalAgent(), MAZE, points=points)
    assert [objects.build_pair(table, row).agent.function() for row in (0, 1)] == [1, 2]
    assert Experiment(table, []).unplanned_rows == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"points": []}, "number of points must be at least 1"),
        ({"points": {"gain": [1, 2]}}, "list of dicts"),
        ({"points": [1.2]}, "a point must be a dict"),
        ({"points": range(10**9)}, "at most 1,000,000"),
        ({"points": pandas.DataFrame([[1, 2]], columns=["gain"] * 2)}, "two columns named 'gain'"),
        ({"points": [{"gain": 1}], "grid": {"discount": [0.5]}}, "not both"),
        ({"points": [{"gain": 1}, {"gian": 1}]}, "did you mean 'gain'"),
        ({"points": [{"discount": 0.5}, {"discount": 2}]}, "at most 1, not 2"),
        ({"points": [{"gain": float("nan")}]}, "gain must be finite"),
        ({"points": [{"agent": "b"}], "agent": {"a": AGENT}}, "choose from a"),
        (
            {"grid": {"tau_p": [1]}, "agent": {"a": AGENT, "b": ConstantAgent()}},
            "neither .* nor ConstantAgent",
        ),
        ({"grid": {x: np.arange(9999) for x in ("gain", "optimism", "units")}}, "would take"),
    ],
)
def test_rejects_invalid_points_without_creating_the_store(options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        run_sweep(tmp_path / "store", **options)
    assert not (tmp_path / "store").exists()
