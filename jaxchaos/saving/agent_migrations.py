"""Migration of the built-in agents' fields, weights and state from earlier file formats."""

import dataclasses
import re
from typing import Any

import numpy as np

from jaxchaos.agents.chaotic_q import ReadoutQ
from jaxchaos.agents.fisher_eigen import FisherEigen
from jaxchaos.agents.network_q import NetworkQ
from jaxchaos.agents.tabular_q import TabularQ
from jaxchaos.core.components import map_subcomponents
from jaxchaos.core.interfaces import Agent
from jaxchaos.learning.normalization import EMPTY_BOUND

# From agent classes to the fields of their state that format 2 renamed.
_FORMAT_2_RENAMES: dict[Any, dict[str, str]] = {
    (FisherEigen, TabularQ): {
        "table": "table.array",
        "observation": "table.position",
        "here": "table.row.parts",
    },
    ReadoutQ: {"optimizer_state": "learning.optimizer_state", "trace": "learning.trace"},
}


# From the paths that identify a built-in state, at any depth, to the fields that format 4 renamed.
# Renames apply in order, and also to the descendants of a field.
_FORMAT_4_RENAMES: dict[tuple[str, ...], dict[str, str]] = {
    ("table.array", "table.position"): {"table.row.parts": "table.row.elements"},
    ("recurrent.strengths", "input", "feedback"): {"recurrent.strengths": "recurrent.values"},
    ("readout.from_hidden", "activity", "outputs"): {
        "pay": "reward_scaling",
        "moments": "input_scaling",
    },
    ("reward_scaling.usual", "activity"): {
        "reward_scaling.samples": "reward_scaling.sample_count",
        "reward_scaling.usual": "reward_scaling.median_reward",
        "reward_scaling.ordinary": "reward_scaling.step_rewards",
        "reward_scaling.final": "reward_scaling.terminal_rewards",
        "reward_scaling.length": "reward_scaling.episode_length",
        "reward_scaling.shortest": "reward_scaling.min_episode_length",
    },
    ("input_scaling.samples", "activity"): {"input_scaling.samples": "input_scaling.sample_count"},
    # The weights and the state of `ChaoticActorCritic`.
    ("senses.picks", "first_wander"): {
        "senses": "features",
        "features.picks": "features.center_positions",
        "wandering": "exploration",
        "first_wander": "initial_noise_state",
        "normals": "normal_samples",
    },
    ("readout.murk", "history.added"): {
        "readout.steepness": "readout.mean_slope_magnitude",
        "readout.murk": "readout.noise_to_signal",
        "readout.haze": "readout.td_error_correlation",
        "readout.doubts": "readout.slope_errors",
        "frame": "feature_statistics",
        "feature_statistics.landmarks": "feature_statistics.centers",
        "box": "action_transform",
        "wander": "noise_state",
        "resume": "saved_noise_state",
        "spread": "noise_std",
    },
    # The state of `LeastSquaresQ`.
    ("readout.steady", "history.added"): {
        "readout.steady": "readout.ema_weights",
        "readout.doubts": "readout.weight_errors",
        "readout.error": "readout.residual_rms",
        "table": "planner",
        "planner.outcomes": "planner.model",
        "planner.model.reward": "planner.model.reward_mean",
        "planner.model.scatter": "planner.model.reward_m2",
        "planner.surprise": "planner.cusum_statistic",
        "planner.top": "planner.max_value",
        "planner.variety": "planner.concentration",
        "planner.novelty": "planner.unseen_probability",
        "planner.reward_error": "planner.reward_standard_error",
        "scales": "feature_statistics",
        "feature_statistics.pace": "feature_statistics.delta_rms",
        "sums.grams": "grams",
        "sums.forecast": "change_detector",
        "change_detector.sums": "change_detector.xty",
        "change_detector.squares": "change_detector.mean_squares",
        "change_detector.reliable": "change_detector.is_reliable",
        "phases": "generator_state",
        "draws": "uniform_samples",
        "draw_due": "sample_index",
    },
    # The fields that the states of those two share.
    ("history.next_recount", "history.added"): {
        "feature_statistics.standard.centre": "feature_statistics.standardizer.mean",
        "feature_statistics.standard.spread": "feature_statistics.standardizer.scale",
        "history.next_recount": "schedule.next_recompute",
        "history": "buffer",
        "buffer.pages": "buffer.segments",
        "buffer.added": "buffer.commit_count",
        "buffer.page": "buffer.open_segment",
        "buffer.last": "buffer.last_index",
        "buffer.rewards": "buffer.reward_statistics",
    },
    ("moved", "first", "terminal", "features", "observation", "action", "reward"): {
        "first": "is_first",
        "terminal": "is_terminal",
        "moved": "is_valid",
    },
}


def migrate_agent(agent: Agent, version: int) -> Agent:
    """Return the agent that a file of format `version` meant by these fields."""
    return _migrate_format_1_agent(agent) if version == 1 else agent


def migrate_learned(learned: dict[str, Any], agent: Agent, version: int) -> dict[str, Any]:
    """Convert the weights and state in a file of format `version`, keyed by their dotted paths."""
    if version <= 1:
        learned = _migrate_format_1_learned(learned, agent)
    if version <= 2:
        learned = _migrate_format_2_learned(learned)
    if version <= 3:
        for marker_paths, renames in _FORMAT_4_RENAMES.items():
            for prefix in _find_prefixes(learned, *marker_paths):
                learned = _rename_paths(learned, re.escape(prefix), renames)
    return learned


def _migrate_format_1_agent(agent: Agent) -> Agent:
    """Disable `reward_scaling`, which format 1 did not have and which is now a default."""
    if isinstance(agent, ReadoutQ):
        return dataclasses.replace(agent, reward_scaling=None)
    return map_subcomponents(_migrate_format_1_agent, agent, Agent)


def _migrate_format_1_learned(learned: dict[str, Any], agent: Agent) -> dict[str, Any]:
    """Convert to format 2. In a user's agent that holds a built-in one, the paths are longer."""
    agents = [agent, *(x for x in vars(agent).values() if isinstance(x, Agent))]
    for classes, renames in _FORMAT_2_RENAMES.items():
        if any(isinstance(x, classes) for x in agents):
            learned = _rename_paths(learned, r"agent_state(?:\..*)?\.", renames)
    learned = dict(learned)
    for prefix in _find_prefixes(learned, "recurrent.levels"):
        prefix += "recurrent."
        floats, _, sources, _ = (
            learned.pop(prefix + x) for x in ("floats", "levels", "sources", "strengths")
        )
        units = sources.shape[1]
        learned[prefix + "entries"] = floats[:units, :units] / 2**15
        learned[prefix + "scale"] *= 2**15
    if any(isinstance(x, ReadoutQ | NetworkQ) for x in agents):  # Only `init` reads the seed.
        for path in list(learned):
            if match := re.fullmatch(r"(weights.*?\.)(initial_readout\.)?from_hidden", path):
                learned[match[1] + "optimizer_seed"] = np.zeros(2, np.uint32)
    return learned


def _migrate_format_2_learned(learned: dict[str, Any]) -> dict[str, Any]:
    """Add the robust statistics of format 3, with every stored extreme marked as confirmed.

    A built-in state is recognised by its field names, so it may be nested in a user's agent.
    """
    learned = dict(learned)
    for prefix in _find_prefixes(learned, "history.rewards", "history.next_recount"):
        low, high = learned.pop(prefix + "history.rewards")
        # The stored range includes zero, so the reward offset stays zero, as the weights assume.
        learned |= _make_reward_statistics(prefix + "history.rewards.", low, high)
    for prefix in _find_prefixes(learned, "table.top", "table.variety"):
        learned[prefix + "table.optimism_scale"] = np.float32(1)
    for prefix in _find_prefixes(learned, "pay.usual", "pay.ordinary.low", "pay.final.low"):
        low = min(learned[f"{prefix}pay.{kind}.low"] for kind in ("ordinary", "final"))
        high = max(learned[f"{prefix}pay.{kind}.high"] for kind in ("ordinary", "final"))
        best_terminal = learned[prefix + "pay.final.high"]
        learned |= _make_reward_statistics(prefix + "pay.statistics.", low, high, best_terminal)
    for prefix in _find_prefixes(learned, "moments.mean_square", "moments.samples", "activity"):
        high = 2 * np.sqrt(learned[prefix + "moments.mean_square"])  # Any bound above the RMS.
        learned |= _make_range(prefix + "moments.magnitudes.", np.zeros_like(high), high)
    return learned


def _rename_paths(
    learned: dict[str, Any], prefix_pattern: str, renames: dict[str, str]
) -> dict[str, Any]:
    """Apply `renames` in order to the fields under each path that matches `prefix_pattern`."""
    for old, new in renames.items():
        pattern = re.compile(rf"^({prefix_pattern}){re.escape(old)}(?=\.|$)")
        learned = {pattern.sub(rf"\g<1>{new}", path): x for path, x in learned.items()}
    return learned


def _find_prefixes(learned: dict[str, Any], *suffixes: str) -> list[str]:
    """Return each path prefix under which `learned` has all of `suffixes`."""
    first = suffixes[0]
    prefixes = [path.removesuffix(first) for path in learned if path.endswith("." + first)]
    return [prefix for prefix in prefixes if all(prefix + x in learned for x in suffixes)]


def _make_range(prefix: str, low: Any, high: Any) -> dict[str, Any]:
    fields = {"lowest": low, "second_lowest": low, "second_highest": high, "highest": high}
    return {prefix + name: value for name, value in fields.items()}


def _make_reward_statistics(
    prefix: str, low: Any, high: Any, best_terminal_reward: Any = -EMPTY_BOUND
) -> dict[str, Any]:
    return _make_range(prefix + "extremes.", low, high) | {
        prefix + "best_terminal_reward": np.float32(best_terminal_reward)
    }
