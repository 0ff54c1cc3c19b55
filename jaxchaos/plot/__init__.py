"""Matplotlib plots of results, trajectories and trained agents.

Each function draws on `ax`, or on new axes, and returns the axes. `animate` returns an animation
instead. matplotlib is imported when `jaxchaos.plot` is first used.
"""

from jaxchaos.plot.animation import animate
from jaxchaos.plot.curves import learning_curves
from jaxchaos.plot.forecasts import compare_attractor, compare_forecast
from jaxchaos.plot.mazes import grid_map, policy, visits
from jaxchaos.plot.orbits import bifurcation, orbit, phase_portrait, space_time
from jaxchaos.plot.scores import heat_map, sensitivity, trials
from jaxchaos.plot.traces import action_values, activity, readout_weights

__all__ = [
    "action_values",
    "activity",
    "animate",
    "bifurcation",
    "compare_attractor",
    "compare_forecast",
    "grid_map",
    "heat_map",
    "learning_curves",
    "orbit",
    "phase_portrait",
    "policy",
    "readout_weights",
    "sensitivity",
    "space_time",
    "trials",
    "visits",
]
