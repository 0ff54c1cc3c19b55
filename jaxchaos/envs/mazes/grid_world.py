"""Grid worlds: the task of Matsuki, Inoue and Shibata (2020), and Sutton and Barto's mazes."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxchaos.backend.rows import compute_quotient, compute_remainder, take_row
from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Spec, Task
from jaxchaos.envs.finite import FiniteTask, Transitions
from jaxchaos.envs.mazes.layout import GOAL, HOLE, WALL, Map, get_paper_map
from jaxchaos.envs.mazes.parsing import MAX_CHARACTERS
from jaxchaos.envs.wrappers.changing import Changing

NORTH, EAST, SOUTH, WEST = range(4)


@component
class GridWorld(FiniteTask):
    """Navigation on a grid, from a random start cell to a goal.

    The observation is the cell index, `row * width + column`. The actions are north, east, south
    and west. A move into a wall or off the map leaves the state unchanged. Entering a goal or a
    hole terminates the episode. The defaults are the task of Matsuki, Inoue and Shibata (2020),
    which is non-stationary: the mapping from actions to directions rotates every 500 episodes.

    Args:
        map: The cells; by default an 11 x 11 reconstruction of the paper's map.
        max_steps: Time limit of an episode. Default: 200.
        rotate_every: Number of episodes after which every action's direction rotates by 90 degrees
            counter-clockwise. None disables the rotation. Default: 500.
        turns: Initial rotation, as an integer number of right angles. Default: 0.0.
        slip: Probability that a move is perpendicular to the intended direction, divided equally
            between the two sides. Default: 0.0.
        goal_reward: Reward for entering a goal. Default: 1.0.
        bump_reward: Reward for a move into a wall or off the map. Default: -0.1.
        hole_reward: Reward for entering a hole. Default: -1.0.
        step_reward: Added to the reward of every step. Default: 0.0.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.GridWorld().spec.states
        121
        >>> jc.GridWorld.from_text(["S.#", "..G"], slip=0.1).shortest_paths.tolist()
        [3.0, 2.0, inf, 2.0, 1.0, 0.0]
    """

    map: Map = field(default_factory=get_paper_map)
    max_steps: int = field(200, at_least=1, at_most=10**9)
    rotate_every: int | None = field(500, at_least=1, at_most=10**9)
    turns: float = field(0.0, at_least=0)
    slip: float = field(0.0, at_least=0, at_most=1)
    goal_reward: float = 1.0
    bump_reward: float = -0.1
    hole_reward: float = -1.0
    step_reward: float = 0.0

    action_names = ("north", "east", "south", "west")

    @classmethod
    def from_text(
        cls,
        text: str | Sequence[str],
        *,
        legend: Mapping[str, str] | None = None,
        start: Any = None,
        goal: Any = None,
        rotate_every: int | None = None,
        **fields: Any,
    ) -> "GridWorld":
        """Create a grid world from a map in text form.

        The characters are `S` start, `G` goal, `#` wall, `.` or `F` floor, and `*` or `H` hole. A
        map with a MovingAI header uses that format's characters. Cells may be separated by tabs,
        commas or semicolons, and an empty cell is then floor.

        Args:
            text: The map, as one string or a list of rows.
            legend: Mapping from each character to "floor", "wall", "goal", "hole" or "start". None
                uses the characters above.
            start: A zero-based (row, column) or a list of them. None keeps the map's start cells.
            goal: A zero-based (row, column) or a list of them. None keeps the map's goal cells.
            rotate_every: Number of episodes between rotations of the actions. None disables them.
            **fields: Other fields of `GridWorld`. `max_steps` defaults to the larger of 200 and
                four times the distance from the farthest start to a goal.

        Returns:
            The task.

        Raises:
            ValueError: If the map is malformed, or a start or a goal is missing or unreachable.
        """
        layout = Map.read(text, legend=legend, start=start, goal=goal)
        max_distance = int(layout.distance.ravel()[layout.starts].max())
        fields.setdefault("max_steps", max(cls.max_steps, 4 * max_distance))
        return cls(layout, rotate_every=rotate_every, **fields)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], **options: Any) -> "GridWorld":
        """Create a grid world from a map in a UTF-8 file.

        Args:
            path: Path of the file.
            **options: Keyword arguments of `from_text`.

        Returns:
            The task.

        Raises:
            ValueError: If the file is not UTF-8, or `from_text` rejects its content.
        """
        try:
            with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
                return cls.from_text(file.read(MAX_CHARACTERS + 1).split("\n"), **options)
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8 ({error})") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def validate(self) -> None:
        """Raise `ValueError` if `turns` is not an integer."""
        if self.turns % 1:
            raise ValueError(f"GridWorld.turns must be an integer, not {self.turns}")

    @property
    def spec(self) -> Spec:
        state_count = math.prod(self.map.distance.shape[-2:])
        return Spec(4, state_count, max_steps=self.max_steps, reset_draws=1, step_draws=1)

    @property
    def shortest_paths(self) -> Array:
        """The minimum number of moves from each state to a goal, of shape (states,)."""
        return self.map.distance.ravel()

    def prepare(self) -> Task:
        if self.rotate_every is None:
            return self
        stationary = dataclasses.replace(self, rotate_every=None)
        rotations = [self.turns + offset for offset in range(4)]
        return Changing.of(stationary, "turns", rotations, every=self.rotate_every).prepare()

    def reset(self, draws: Array) -> Array:
        return take_row(self.map.starts, (draws[0] * len(self.map.starts)).astype(jnp.int32))

    def chances(self, state: Array, action: Array) -> Array:
        return jnp.array([self.slip / 2, 1 - self.slip, self.slip / 2])

    def outcome(self, state: Array, action: Array, which: Array) -> tuple[Array, Array, Array]:
        width = self.map.distance.shape[1]
        direction = (action - jnp.int32(self.turns) + which - 1) & 3  # Outcome 1 is no slip.
        row = (
            compute_quotient(state, width)
            + jnp.int32(direction == SOUTH)
            - jnp.int32(direction == NORTH)
        )
        column = (
            compute_remainder(state, width)
            + jnp.int32(direction == EAST)
            - jnp.int32(direction == WEST)
        )
        cell_type = take_row(self.map.walled.ravel(), (row + 1) * (width + 2) + column + 1)
        reward = (
            self.step_reward
            + jnp.where(cell_type == WALL, self.bump_reward, 0)
            + jnp.where(cell_type == GOAL, self.goal_reward, 0)
            + jnp.where(cell_type == HOLE, self.hole_reward, 0)
        )
        next_state = jnp.where(cell_type == WALL, state, row * width + column)
        return next_state, reward, (cell_type == GOAL) | (cell_type == HOLE)

    def transitions(self) -> Transitions:
        """Tabulate the transition model. Walls, goals and holes are terminal, with reward 0."""
        table = super().transitions()
        is_unused = np.isin(self.map.cells, (WALL, GOAL, HOLE)).reshape(-1, 1, 1)
        return dataclasses.replace(
            table, reward=np.where(is_unused, 0, table.reward), terminal=is_unused | table.terminal
        )

    def _repr_png_(self) -> bytes:
        return self.map.to_png()


def blocking_maze(change_after: int = 500, unit: str = "episodes", **fields: Any) -> Changing:
    """Create Sutton and Barto's 6 x 9 blocking maze.

    At the change, the gap in the wall moves from the right end to the left, and the shortest path
    grows from 10 steps to 16.

    Args:
        change_after: Time of the change. Default: 500.
        unit: Unit of `change_after`, "episodes" or "steps". Default: "episodes".
        **fields: Fields of `GridWorld`. `bump_reward` defaults to 0.

    Returns:
        A non-stationary task of two grid worlds.

    Examples:
        >>> import jaxchaos as jc
        >>> [int(x.shortest_paths[x.map.starts[0]]) for x in jc.blocking_maze().tasks]
        [10, 16]
    """
    return _create_changing_maze(("########.", ".########"), change_after, unit, fields)


def shortcut_maze(change_after: int = 500, unit: str = "episodes", **fields: Any) -> Changing:
    """Create Sutton and Barto's 6 x 9 shortcut maze.

    At the change, a second gap opens at the right end of the wall, and the shortest path shrinks
    from 16 steps to 10.

    Args:
        change_after: Time of the change. Default: 500.
        unit: Unit of `change_after`, "episodes" or "steps". Default: "episodes".
        **fields: Fields of `GridWorld`. `bump_reward` defaults to 0.

    Returns:
        A non-stationary task of two grid worlds.

    Examples:
        >>> import jaxchaos as jc
        >>> [int(x.shortest_paths[x.map.starts[0]]) for x in jc.shortcut_maze().tasks]
        [16, 10]
    """
    return _create_changing_maze((".########", ".#######."), change_after, unit, fields)


def _create_changing_maze(
    wall_rows: tuple[str, str], change_after: int, unit: Any, fields: dict[str, Any]
) -> Changing:
    """Create a maze whose fourth row changes from the first of `wall_rows` to the second."""
    fields.setdefault("bump_reward", 0.0)
    mazes = tuple(
        GridWorld.from_text(
            ["........G", ".........", ".........", wall_row, ".........", "...S....."], **fields
        )
        for wall_row in wall_rows
    )
    return Changing(mazes, after=(change_after,), unit=unit)
