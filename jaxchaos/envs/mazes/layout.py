"""The map of a grid world: its cells, start states and distances to the goal."""

import functools
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxchaos.core.components import check_integer, component, suggest_name
from jaxchaos.envs.finite import compute_shortest_paths
from jaxchaos.envs.mazes.parsing import SPACE, parse_rows, split_header, split_lines

CELL_TYPES = ("floor", "wall", "goal", "hole", "start")
FLOOR, WALL, GOAL, HOLE, START = range(len(CELL_TYPES))

CELL_COLORS = (255, 255, 255), (89, 89, 89), (0, 158, 115), (0, 0, 0), (230, 159, 0)  # By type.
THUMBNAIL_SIZE = 260  # In pixels.
DEFAULT_LEGEND = {".": FLOOR, "F": FLOOR, "#": WALL, "G": GOAL, "*": HOLE, "H": HOLE, "S": START}
MOVING_AI_LEGEND = dict.fromkeys(".GS", FLOOR) | dict.fromkeys("@OTW", WALL)


@component
class Map:
    """The layout of a grid world. Create one with `Map.read`.

    States are numbered in row-major order: `row * width + column`.

    Args:
        walled: `cells` padded with a border of walls, of shape (height + 2, width + 2), so that a
            move needs no bounds check.
        starts: State indices of the start cells.
        distance: Minimum number of moves from each cell to a goal, of shape (height, width).
            Infinite where no goal is reachable.

    Examples:
        >>> import jaxchaos as jc
        >>> layout = jc.Map.read(["S.#", "..G"])
        >>> layout.cells.tolist(), layout.starts.tolist()
        ([[4, 0, 1], [0, 0, 2]], [0])
    """

    walled: Any
    starts: Any
    distance: Any

    @classmethod
    def read(
        cls,
        text: str | Sequence[str],
        *,
        legend: Mapping[str, str] | None = None,
        start: Any = None,
        goal: Any = None,
    ) -> "Map":
        """Parse a map, in any format that `GridWorld.from_text` accepts.

        Args:
            text: The map, as one string or a list of rows.
            legend: Mapping from each character to "floor", "wall", "goal", "hole" or "start". None
                uses the standard characters.
            start: A zero-based (row, column) or a list of them. None keeps the map's start cells.
            goal: A zero-based (row, column) or a list of them. None keeps the map's goal cells.

        Returns:
            The map.

        Raises:
            ValueError: If the map is malformed, or a start or a goal is missing or unreachable.
        """
        header, lines = split_header(split_lines(text))
        default_legend = MOVING_AI_LEGEND if header else DEFAULT_LEGEND
        cells = _parse_cells(lines, default_legend if legend is None else _parse_legend(legend))
        for name, size in zip(("height", "width"), cells.shape, strict=True):
            if header.get(name, str(size)) != str(size):
                raise ValueError(f"the header gives {name} {header[name]}, but the map's is {size}")
        _replace_cells(cells, START, start)
        _replace_cells(cells, GOAL, goal)
        for name in ("start", "goal"):
            if CELL_TYPES.index(name) not in cells:
                raise ValueError(f"the map has no {name}: mark one, or pass {name}=(row, column)")
        starts = np.flatnonzero(cells == START).astype(np.int32)
        return cls(np.pad(cells, 1, constant_values=WALL), starts, _compute_distances(cells))

    @property
    def cells(self) -> Any:
        """The cell types, of shape (height, width): 0 floor, 1 wall, 2 goal, 3 hole, 4 start."""
        return self.walled[..., 1:-1, 1:-1]

    def to_png(self) -> bytes:
        """Return a PNG thumbnail, with one colour for each cell type."""
        from PIL import Image

        pixels = np.array(CELL_COLORS, np.uint8)[np.asarray(self.walled)]
        cell_size = max(THUMBNAIL_SIZE // max(pixels.shape), 1)
        file = io.BytesIO()
        Image.fromarray(pixels.repeat(cell_size, 0).repeat(cell_size, 1)).save(file, "PNG")
        return file.getvalue()

    def __repr__(self) -> str:
        return (
            "paper's map" if self is get_paper_map() else "<{} x {} map>".format(*self.cells.shape)
        )


@functools.cache
def get_paper_map() -> Map:
    """Return a reconstruction of the map of Matsuki, Inoue and Shibata (2020).

    Each of its four starts is eight steps from the goal.
    """
    return Map.read(
        """
        ...........
        .S.......S.
        ...........
        ...##.##...
        ...#...#...
        .....G.....
        ...#...#...
        ...##.##...
        ...........
        .S.......S.
        ...........
        """
    )


def _parse_legend(legend: Mapping[str, str]) -> dict[str, int]:
    """Convert the cell type names in a user's `legend` to indices in `CELL_TYPES`."""
    if not isinstance(legend, Mapping):
        raise TypeError(f"legend must be a mapping from characters to cell types, not {legend!r}")
    for character, name in legend.items():
        if not isinstance(character, str) or len(character) != 1:
            raise ValueError(f"the keys of legend must be single characters, not {character!r}")
        if name not in CELL_TYPES:
            raise ValueError(
                f"legend maps {character!r} to the unknown cell type {name!r}: "
                f"{suggest_name(name, CELL_TYPES)}"
            )
    return {character: CELL_TYPES.index(name) for character, name in legend.items()}


def _parse_cells(lines: dict[int, str], legend: dict[str, int]) -> np.ndarray:
    """Return the cell types, of shape (height, width). An exact match of case takes precedence."""
    rows = parse_rows(lines, legend, [x for x, cell_type in legend.items() if cell_type == FLOOR])
    other_case = {x.swapcase(): legend[x] for x in legend if len(x.swapcase()) == 1}
    codes = "".join(rows).translate(str.maketrans({SPACE: FLOOR} | other_case | legend))
    return np.frombuffer(codes.encode(), np.int8).reshape(len(rows), -1).copy()


def _replace_cells(cells: np.ndarray, cell_type: int, positions: Any) -> None:
    """Move the starts or the goals to `positions`, in place. None leaves `cells` unchanged."""
    if positions is None:
        return
    name = CELL_TYPES[cell_type]
    pairs = np.atleast_2d(np.array(positions, object))
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ValueError(f"{name} must be (row, column) or a list of such pairs, not {positions!r}")
    cells[cells == cell_type] = FLOOR
    for pair in pairs:
        position = tuple(
            check_integer(f"the {axis} of the {name} {tuple(pair)}", index, 0, size - 1)
            for axis, index, size in zip(("row", "column"), pair, cells.shape, strict=True)
        )
        if cells[position] not in (FLOOR, cell_type):
            raise ValueError(f"the {name} {position} is on a {CELL_TYPES[cells[position]]}")
        cells[position] = cell_type


def _compute_distances(cells: np.ndarray) -> np.ndarray:
    """Return each cell's distance to a goal. Raise `ValueError` for an isolated start or goal."""
    states = np.arange(cells.size).reshape(cells.shape)
    is_passable = ((cells != WALL) & (cells != HOLE)).ravel()
    edges = np.hstack(
        [[states[:, :-1].ravel(), states[:, 1:].ravel()], [states[:-1].ravel(), states[1:].ravel()]]
    )
    edges = edges[:, is_passable[edges].all(axis=0)]
    sources, targets = np.hstack([edges, edges[::-1]])

    # The last iteration computes the result: the distances to the goals.
    for origin, destination in ((GOAL, START), (START, GOAL)):
        distances = compute_shortest_paths(
            cells.size, sources, targets, goals=states[cells == destination]
        ).reshape(cells.shape)
        if len(unreachable := np.argwhere((cells == origin) & np.isinf(distances))):
            raise ValueError(
                f"the {CELL_TYPES[origin]} at (row, column) {tuple(unreachable[0].tolist())}, "
                f"counting from 0, is unreachable from any {CELL_TYPES[destination]}"
            )
    return distances
