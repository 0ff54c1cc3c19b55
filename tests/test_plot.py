"""Plots and animations of real runs and of synthetic trajectories."""

import io

import jax
import numpy as np
import pytest
import xarray
from helpers import KEY, ConstantAgent
from matplotlib import pyplot
from matplotlib.figure import Figure
from PIL import Image, ImageSequence

import jaxchaos as jc
from jaxchaos.plot.animation import Animation
from jaxchaos.plot.style import format_labels

WORLD = jc.GridWorld.from_text("S..\n.#.\n*.G", rotate_every=20, max_steps=30)
AGENTS = {"_$cost^$": jc.ChaoticQ(units=20, density=0.3)}


def assert_legend_is_visible_and_outside(ax):
    ax.figure.savefig(io.BytesIO())
    if legend := ax.get_legend():
        extent = legend.get_window_extent().padded(-1)
        for other_ax in ax.figure.axes:
            assert not extent.overlaps(other_ax.bbox)
        assert not extent.overlaps(ax.xaxis.get_tightbbox())
        assert all(ax.figure.bbox.contains(*corner) for corner in extent.corners())


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def ax():
    """Axes that must have labels and a visible legend at the end of the test."""
    axes = Figure().subplots()
    yield axes
    assert axes.get_xlabel()
    assert axes.get_ylabel()
    assert_legend_is_visible_and_outside(axes)


@pytest.fixture(scope="module")
def results():
    return jc.sweep(
        AGENTS, WORLD, grid={"gain": [1.0, 2.0], "learning_rate": [0.01, 1e9]}, seeds=3, episodes=40
    )


@pytest.fixture(scope="module")
def trace(results):
    return jc.replay(AGENTS, WORLD, results.isel(gain=0, learning_rate=0, seed=0), episodes=[0, 1])


def test_learning_curves_show_medians_changes_and_divergence(results, ax):
    assert jc.plot.learning_curves(results.sel(gain=1), smooth=4, ax=ax) is ax
    bin_means = results["episode_length"].values[0, 0, 0].reshape(3, 10, 4).mean(axis=2)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.median(bin_means, axis=0))
    assert ax.lines[-1].get_xdata() == [20, 20]
    assert [text.get_text() for text in ax.get_legend().texts] == [
        r"_\$cost^\$, learning_rate 0.01",
        r"_\$cost^\$, learning_rate 1e+09, 3 of 3 diverged",
    ]


@pytest.mark.parametrize("layout", ["new figure", "constrained", "tight", None])
@pytest.mark.parametrize("plot", ["learning_curves", "sensitivity"])
def test_legend_of_12_curves_covers_no_data(results, plot, layout):
    one_agent = results.isel(agent=0, learning_rate=0, drop=True)
    names = [f"agent {index}" for index in range(11)] + ["a very long name " * 8]
    twelve_agents = one_agent.expand_dims(agent=names).drop_attrs()
    if plot == "learning_curves":
        twelve_agents = twelve_agents.isel(gain=0)
    ax = None if layout == "new figure" else Figure(layout=layout).subplots()
    ax = getattr(jc.plot, plot)(twelve_agents, ax=ax)
    assert len(ax.get_legend().texts) == 12
    assert_legend_is_visible_and_outside(ax)
    assert ax.bbox.height > (3 if layout == "new figure" else 1) * ax.figure.dpi


@pytest.mark.slow
def test_bins_end_at_changes_that_differ_between_points(ax):
    results = jc.sweep(ConstantAgent(0), WORLD, grid={"rotate_every": [5, 7]}, episodes=10)
    jc.plot.learning_curves(results, smooth=4, ax=ax)
    assert ax.lines[0].get_xdata().tolist() == [3, 4, 6, 9]


def test_heat_map_marks_divergence(results, ax):
    with pytest.raises(ValueError, match="two axes"):
        jc.plot.heat_map(results)
    mesh, failure_markers = jc.plot.heat_map(results.isel(agent=0), "steps", ax=ax).collections
    np.testing.assert_array_equal(mesh.get_array()[:, 0], results["steps"][0, :, 0].median("seed"))
    assert failure_markers.get_offsets().tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.array([0.999, 0.9995, 0.9999]), "0.999 0.9995 0.9999"),
        (np.float32([0.01, 0.9995, 1500]), "0.01 0.9995 1500"),
        (np.arange(0.1, 0.35, 0.1), "0.1 0.2 0.3"),
        (np.geomspace(1, 10, 3), "1 3.16 10"),
        (1 - np.array([1e-7, 1e-8]), "0.9999999 1"),
    ],
)
def test_labels_distinguish_values(values, expected):
    assert format_labels(values) == expected.split()


@pytest.mark.parametrize("smooth", [2.5, 0])
def test_rejects_smooth_that_is_not_a_positive_integer(results, smooth):
    with pytest.raises(ValueError, match="smooth must be"):
        jc.plot.learning_curves(results, smooth=smooth)


def test_visits_counts_the_steps_of_one_episode(trace, ax):
    counts = jc.plot.visits(trace, WORLD, 1, ax=ax).images[-1].get_array()
    assert counts.sum() == (trace["episode"] == 1).sum()
    assert counts[0, 0] >= 1 > counts[1, 1]
    with pytest.raises(ValueError, match="no episode 5"):
        jc.plot.visits(trace, WORLD, 5)


@pytest.mark.parametrize(
    ("plot", "signal"), [("action_values", "outputs"), ("activity", "activity")]
)
def test_line_matches_the_signal(trace, ax, plot, signal):
    getattr(jc.plot, plot)(trace, ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), trace[signal][:, 0])


def test_policy_arrows_follow_the_rotated_greedy_actions(ax):
    world = jc.GridWorld.from_text("S..\n##.\n##G", turns=1)
    run = jc.train(jc.TabularQ(0.5), world, KEY, episodes=100)
    arrows = jc.plot.policy(run, ax=ax).collections[-1]
    np.testing.assert_allclose([arrows.U, arrows.V], [[1, 1, 0, 0], [0, 0, 1, 1]], atol=1e-6)


def test_readout_weights_show_inputs_then_units(results, ax):
    run = jc.trained(AGENTS, WORLD, results.isel(gain=0, learning_rate=0, seed=0))
    from_input, from_hidden = map(np.asarray, run.agent_state.readout)
    weights = jc.plot.readout_weights(run, ax=ax).lines[2].get_ydata()
    np.testing.assert_array_equal(weights, np.append(from_input[:, 2], from_hidden[2]))


def test_orbit_marks_the_steps_on_target(ax):
    run = jc.train(ConstantAgent(0), jc.LogisticControl(window=0.1), KEY, episodes=2)
    on_target = jc.plot.orbit(jc.trace(run, episodes=2), ax=ax).lines[1].get_ydata()
    assert len(on_target) > 5
    assert np.abs(on_target - (1 - 1 / 3.8)).max() < 0.1


def test_bifurcation_shows_the_fixed_point_and_the_period_2_orbit(ax):
    jc.plot.bifurcation(lambda x, r: r * x * (1 - x), [2.5, 3.2], 0.3, points=4, ax=ax)
    attractors = np.sort(ax.lines[0].get_ydata().reshape(2, 4))
    np.testing.assert_allclose(attractors, [[0.6] * 4, [0.513, 0.513, 0.799, 0.799]], atol=1e-3)


def test_bifurcation_retraces_a_loop_body_whose_free_variable_changed(ax):
    def body(_, x):
        return 0 * x + fixed_point

    for fixed_point in (1.0, 2.0):
        jc.plot.bifurcation(lambda x, _: jax.lax.fori_loop(0, 2, body, x), [0], 0, points=1, ax=ax)
        assert ax.lines[-1].get_ydata().tolist() == [fixed_point]


def test_map_renders_as_png_and_on_new_axes():
    assert WORLD._repr_png_().startswith(b"\x89PNG")
    assert jc.plot.grid_map(jc.shortcut_maze(), episode=500).images[0].get_array().count() == 7


def make_trace(x, episode_count=1):
    """Return a trajectory of the states `x`, in which every fourth step is on target."""
    steps = np.arange(len(x))
    return xarray.Dataset(
        {
            "x": (("step", "coordinate"), x),
            "action": ("step", steps),
            "observation": ("step", steps),
            "on_target": ("step", steps % 4 == 3),
            "episode": ("step", steps * episode_count // len(x)),
        }
    )


def test_route_arrows_match_the_transitions(trace, ax):
    arrows = jc.plot.visits(trace, WORLD, ax=ax).collections[-1]
    endpoints = [
        3 * (arrows.Y + k * arrows.V).round() + (arrows.X + k * arrows.U).round()
        for k in (-0.5, 0.5)
    ]
    transitions = zip(trace["observation"].values, trace["next_observation"].values, strict=True)
    assert set(zip(*endpoints, strict=True)) == {(a, b) for a, b in transitions if a != b}


def test_action_values_legend_has_the_action_names(trace, ax):
    legend = jc.plot.action_values(trace, ax=ax).get_legend()
    assert [text.get_text() for text in legend.texts] == ["north", "east", "south", "west"]


def test_phase_portrait_separates_episodes_and_marks_the_steps_on_target(ax):
    x = np.arange(24.0).reshape(8, 3)
    path, on_target = jc.plot.phase_portrait(make_trace(x, 2), coordinates=(2, 0), ax=ax).lines
    np.testing.assert_array_equal(path.get_xdata(), [2, 5, 8, 11, np.nan, 14, 17, 20, 23])
    assert on_target.get_xydata().tolist() == [[11, 9], [23, 21]]
    with pytest.raises(ValueError, match="coordinates must be two of 0 to 2"):
        jc.plot.phase_portrait(make_trace(x), coordinates=(0, 3))


def test_space_time_has_time_on_the_x_axis_and_symmetric_color_limits(ax):
    x = np.arange(40.0).reshape(4, 10)
    image = jc.plot.space_time(make_trace(x), ax=ax).images[0]
    np.testing.assert_array_equal(image.get_array(), x.T)
    assert image.get_clim() == (-39, 39)


@pytest.mark.parametrize("size", [None, 1, 3, 16], ids=["maze", "map", "flow", "field"])
def test_animation_has_distinct_frames_and_is_saved_as_gif(size, trace, tmp_path):
    arguments = (
        (make_trace(np.random.default_rng(0).random((9, size))),) if size else (trace, WORLD)
    )
    animation = jc.plot.animate(*arguments, frames=5)
    animation.save(tmp_path / "run.gif")
    with Image.open(tmp_path / "run.gif") as gif:
        assert gif.n_frames == 5
    # The first 40 rows of pixels hold the caption.
    distinct_images = {np.array(frame.convert("RGB"))[40:].tobytes() for frame in animation.frames}
    assert len(distinct_images) > 2
    assert "data:image/gif;base64,R0lGOD" in animation._repr_html_()


@pytest.mark.parametrize("rate", [0.5, 12, 30, 40, 49, 50])
def test_gif_has_the_requested_duration(rate, tmp_path):
    frames = [Image.new("L", (2, 2), level) for level in range(61)]
    Animation(frames, rate).save(tmp_path / "run.gif")
    with Image.open(tmp_path / "run.gif") as gif:
        *durations, last_duration = (
            frame.info["duration"] for frame in ImageSequence.Iterator(gif)
        )
    assert sum(durations) == pytest.approx(60 * 1000 / rate, abs=5)
    assert min(durations) >= 20  # Browsers replace shorter durations by 100 ms.
    assert last_duration == max(1000, 1000 / rate)


def test_animate_rejects_missing_env_and_non_gif_path(trace, tmp_path):
    with pytest.raises(ValueError, match=r"animate\(trace, env\)"):
        jc.plot.animate(trace)
    with pytest.raises(ValueError, match="must end in .gif"):
        jc.plot.animate(trace, WORLD, frames=2).save(tmp_path / "run.mp4")
