"""`plot.control`, against trajectories that NumPy computes."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, ConstantAgent, skip_llvm_optimization
from matplotlib import pyplot
from matplotlib.figure import Figure

import jaxchaos as jc
from jaxchaos.dynamics.orbits import Orbit
from jaxchaos.envs.chaotic.system import System


@jc.component
class NoisyGrowth(System):
    """Doubles its state, and adds the force and noise. It has a fault beyond 100."""

    window: float = 0.1

    dt, dynamics = 0.5, None
    spec = jc.Spec(jc.Box(-2, 2), features=1, max_steps=4, reset_draws=1, step_draws=1)

    @property
    def orbit(self):
        return Orbit(jnp.zeros((1, 1)), True)

    def distance(self, x):
        return jnp.abs(x[0])

    def observe(self, state):
        return state

    def reset(self, draws):
        return 1 + draws

    def step(self, state, action, draws):
        return 2 * state + action + draws, 0.0, False

    def faults(self, state):
        return {"the state diverged": state[0] > 100}


@jc.component
class Deadbeat(jc.Agent):
    def init(self, weights, spec):
        return None

    def step(self, weights, state, now, draws):
        return None, -2 * now.observation, True


@pytest.fixture(autouse=True)
def _skip_optimization_and_close_figures():
    with skip_llvm_optimization():
        yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def run():
    """A run on `Levels`, whose force is always 2. Neither level is zero."""
    with skip_llvm_optimization():
        return jc.train(ConstantAgent(1), jc.Levels(NoisyGrowth(), 2), KEY, episodes=1)


def test_baseline_has_zero_force_and_the_same_initial_state_and_noise(run):
    ax = jc.plot.control(run)
    (time, controlled), (_, uncontrolled) = (line.get_data() for line in ax.lines)
    np.testing.assert_array_equal(time, 0.5 * np.arange(5))
    # The difference starts at 0, and follows d <- 2 d + 2.
    np.testing.assert_allclose(controlled - uncontrolled, [0, 2, 6, 14, 30], atol=1e-4)
    assert np.ptp(uncontrolled[1:] - 2 * uncontrolled[:-1]) > 0.01
    force_ax = ax.figure.axes[1]
    np.testing.assert_array_equal(force_ax.lines[0].get_ydata(), 2)
    assert ax.patches[0].get_height() == pytest.approx(0.1)
    assert force_ax.get_xlabel() == "time"
    labels = [text.get_text() for text in force_ax.get_legend().texts]
    assert labels == ["controlled", "no control", "window"]


def test_given_axes_are_split_or_used_as_a_pair(run):
    for figure in (Figure(), Figure(layout="constrained")):
        ax = figure.subplots() if figure.get_layout_engine() else figure.add_axes((0, 0, 1, 1))
        assert jc.plot.control(run, ax=ax) is ax
        assert figure.axes[1].get_position().y1 <= ax.get_position().y0
    axes = Figure().subplots(1, 2)
    assert jc.plot.control(run, ax=axes) is axes[0]
    assert [ax.get_ylabel() for ax in axes[0].figure.axes] == ["distance to target", "force"]


def test_invalid_arguments_raise_before_a_figure_is_created(run):
    with pytest.raises(TypeError, match="controls a map, a flow or a field"):
        jc.plot.control(run, env=jc.CartPole())
    with pytest.raises(TypeError, match="run must be a Run"):
        jc.plot.control(run.env)
    with pytest.raises(ValueError, match="steps must be at least 1 and at most 1,000,000, not 0"):
        jc.plot.control(run, steps=0)
    with pytest.raises(TypeError, match="ax must be an Axes"):
        jc.plot.control(run, ax=Figure())
    assert not pyplot.get_fignums()


@pytest.mark.slow
def test_episode_is_that_of_trace_and_a_diverging_baseline_ends():
    env = jc.Changing([NoisyGrowth(), NoisyGrowth(window=0.3)], after=[1])
    run = jc.train(Deadbeat(), env, KEY, episodes=2)
    ax, trace = jc.plot.control(run, steps=7, key=KEY), jc.trace(run, key=KEY)
    np.testing.assert_allclose(ax.lines[0].get_ydata()[:4], trace["x"][:, 0], atol=1e-5)
    force = ax.figure.axes[1].lines[0].get_ydata()
    np.testing.assert_allclose(force[1:5], trace["action"][:, 0], atol=1e-5)
    assert 50 < np.nanmax(uncontrolled := ax.lines[1].get_ydata()) <= 100
    assert np.isnan(uncontrolled[-1])
    assert ax.patches[0].get_height() == pytest.approx(0.3)


@pytest.mark.slow
def test_binned_map_with_discrete_controls():
    env = jc.LogisticControl(controls=(0.05, -0.1), max_steps=8)
    ax, target = jc.plot.control(jc.train(ConstantAgent(1), env, KEY, episodes=1)), 2.8 / 3.8
    for line, r in zip(ax.lines, (3.7, 3.8), strict=True):
        distances = line.get_ydata()
        x = [target + distances[0] * np.array([-1, 1])]  # The two states at the initial distance.
        for _ in range(8):
            x.append(r * x[-1] * (1 - x[-1]))
        errors = np.abs(np.abs(np.array(x) - target) - distances[:, None])
        assert errors.max(0).min() < 1e-4
    np.testing.assert_allclose(ax.figure.axes[1].lines[0].get_ydata(), -0.1)
    assert ax.figure.axes[1].get_xlabel() == "step"
