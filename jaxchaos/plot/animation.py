"""Animation of a trajectory, for a notebook or a GIF file."""

import base64
import io
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from xarray import Dataset

from jaxchaos.core.components import check_integer
from jaxchaos.core.components.validation import check_number
from jaxchaos.core.interfaces import Task
from jaxchaos.plot.mazes import get_grid_world, grid_map, make_wall_image
from jaxchaos.plot.orbits import get_states, is_on_target, phase_portrait, project_to_plane
from jaxchaos.plot.style import COLORS, sanitize_label, select_steps

MIN_FIELD_SIZE = 8  # A state with at least this many coordinates is drawn as a spatial field.
_TRAIL_STEPS = 24
_GIF_TICK_MS = 10  # The resolution of a GIF's frame durations.
_FINAL_PAUSE_MS = 1000  # The minimum duration of the last frame, before the animation repeats.

UpdateArtists = Callable[[int], list[Artist]]  # Sets the artists to a step index, and returns them.


class Animation:
    """A sequence of frames, which a notebook displays as a GIF.

    Attributes:
        frames: The Pillow images.
        rate: The frame rate, in frames per second.
    """

    def __init__(self, frames: list[Image.Image], rate: float) -> None:
        self.frames, self.rate = frames, rate

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the animation as a GIF file.

        Args:
            path: A path that ends in `.gif`. An existing file is replaced.
        """
        if Path(path).suffix.lower() != ".gif":
            raise ValueError(f"an animation is saved as a GIF, so {path} must end in .gif")
        Path(path).expanduser().write_bytes(self._encode_gif())

    def _encode_gif(self) -> bytes:
        buffer = io.BytesIO()
        self.frames[0].save(
            buffer,
            "GIF",
            save_all=True,
            append_images=self.frames[1:],
            duration=_compute_durations_ms(len(self.frames), self.rate),
            loop=0,
        )
        return buffer.getvalue()

    def _repr_html_(self) -> str:
        data = base64.b64encode(self._encode_gif()).decode()
        return f'<img alt="an animation of a run" src="data:image/gif;base64,{data}">'

    def __repr__(self) -> str:
        return f"<Animation of {len(self.frames)} frames>"


def animate(
    trace: Dataset,
    env: Task | None = None,
    episode: int | None = None,
    *,
    coordinates: tuple[int, int] | None = None,
    frames: int = 120,
    rate: float = 12.0,
) -> Animation:
    """Animate a trajectory in a grid world, in phase space, or of a spatial field.

    A trajectory with the signal `x` is drawn as by `phase_portrait` or, if `x` has at least 8
    coordinates, as a field. The last frame is shown for at least a second.

    Args:
        trace: A trajectory from `trace` or `replay`.
        env: The task of that trajectory. A grid world needs it. An orbit shows its target.
        episode: The episode to animate. None animates all the steps.
        coordinates: The indices of two state coordinates for a phase portrait. None means the
            first two, or the whole field.
        frames: The maximum number of frames. A longer trajectory is subsampled evenly.
            Default: 120.
        rate: The frame rate, from 0.1 to 50 frames per second. Default: 12.0.

    Returns:
        An animation that a notebook plays. Its method `save(path)` writes a GIF file.

    Examples:
        >>> import jaxchaos as jc
        >>> env = jc.LogisticControl()
        >>> jc.plot.animate(jc.trace(jc.no_control(env)), env, frames=5)
        <Animation of 5 frames>
    """
    steps = select_steps(trace, episode, "observation")
    frames = check_integer("frames", frames, 2, 10_000)
    rate = check_number("rate", rate, {"at least": 0.1, "at most": 50})
    figure = Figure((4.4, 4.0), dpi=80, layout="constrained")
    canvas, ax = FigureCanvasAgg(figure), figure.subplots()
    if "x" not in steps:
        update_artists = _draw_maze(steps, env, ax)
    elif steps["x"][0].size >= MIN_FIELD_SIZE and coordinates is None:
        update_artists = _draw_field(steps, ax)
    else:
        update_artists = _draw_orbit(steps, env, coordinates or (0, 1), ax)
    # A maze also shows the state after the last step.
    last_index = steps.sizes["step"] - 1 if "x" in steps else steps.sizes["step"]

    caption = figure.suptitle(_format_caption(steps, 0), fontsize="medium", x=0.03, ha="left")
    canvas.draw()
    figure.set_layout_engine("none")
    for artist in (*update_artists(0), caption):
        artist.set_visible(False)
    canvas.draw()
    background = canvas.copy_from_bbox(figure.bbox)
    images = []
    for index in np.unique(np.linspace(0, last_index, frames).round().astype(int)):
        canvas.restore_region(background)
        caption.set_text(_format_caption(steps, index))
        for artist in (*update_artists(index), caption):
            artist.set_visible(True)
            figure.draw_artist(artist)
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        images.append(image.quantize(64, Image.Quantize.FASTOCTREE))
    return Animation(images, rate)


def _compute_durations_ms(frame_count: int, rate: float) -> list[int]:
    """Round each frame's end time, not its duration, so that rounding errors do not accumulate."""
    durations = np.full(frame_count, 1000 / rate)
    durations[-1] = max(durations[-1], _FINAL_PAUSE_MS)
    end_ticks = np.floor(np.cumsum(durations) / _GIF_TICK_MS + 0.5).astype(int)
    return (_GIF_TICK_MS * np.diff(end_ticks, prepend=0)).tolist()


def _get_episode_prefix(steps: Dataset, index: int) -> slice:
    """Return the steps from the start of an episode to its step `index`, inclusive."""
    episodes = steps["episode"].values
    return slice(int(np.argmax(episodes == episodes[min(index, len(episodes) - 1)])), index + 1)


def _format_caption(steps: Dataset, index: int) -> str:
    start = _get_episode_prefix(steps, index).start
    caption = f"episode {int(steps['episode'][start])}, step {index - start}"
    if (action_names := steps.attrs.get("actions")) is None or index >= steps.sizes["step"]:
        return caption
    return f"{caption}: {sanitize_label(action_names[int(steps['action'][index])])}"


def _draw_maze(steps: Dataset, env: Task | None, ax: Axes) -> UpdateArtists:
    if env is None or steps["observation"].ndim > 1:
        raise ValueError(
            "animate needs a grid world, as in animate(trace, env), or a trace with the signal "
            "'x', such as that of a map, a flow or a field"
        )
    episodes, step_counts = steps["episode"].values, steps["step"].values
    clock = {"episode": int(episodes[0]), "step": int(step_counts[0])}
    cells = np.append(steps["observation"], steps["next_observation"][-1])
    rows, columns = np.unravel_index(cells, get_grid_world(env, **clock).map.distance.shape)
    walls = grid_map(env, ax=ax, **clock).images[0]
    (path,) = ax.plot([], [], color=COLORS[1], linewidth=1.5, alpha=0.6, scalex=False, scaley=False)
    (marker,) = ax.plot([], [], "o", color=COLORS[0], markersize=9, scalex=False, scaley=False)
    prepared_env = env.prepare()
    has_changes = any(
        prepared_env.changes(unit, int(counts[-1]) + 1)
        for unit, counts in (("episodes", episodes), ("steps", step_counts))
    )

    def update_artists(index: int) -> list[Artist]:
        prefix = _get_episode_prefix(steps, index)
        path.set_data(columns[prefix], rows[prefix])
        marker.set_data([columns[index]], [rows[index]])
        if has_changes:
            index = min(index, len(episodes) - 1)
            world = get_grid_world(prepared_env, int(episodes[index]), int(step_counts[index]))
            walls.set_data(make_wall_image(world))
        return [walls, path, marker]

    return update_artists


def _draw_orbit(
    steps: Dataset, env: Task | None, coordinates: tuple[int, int], ax: Axes
) -> UpdateArtists:
    for line in phase_portrait(steps, env, coordinates=coordinates, ax=ax).lines[:2]:
        line.set_color("0.85")
    ax.legend_.remove()  # type: ignore[union-attr]
    points, on_target = project_to_plane(steps, coordinates), is_on_target(steps)
    (trail,) = ax.plot(
        [], [], marker=".", markersize=3, linestyle=ax.lines[0].get_linestyle(), color=COLORS[0]
    )
    (marker,) = ax.plot([], [], "o", markersize=8)

    def update_artists(index: int) -> list[Artist]:
        trail.set_data(points[_get_episode_prefix(steps, index)][-_TRAIL_STEPS:].T)
        marker.set(data=points[index, :, None], color=COLORS[int(on_target[index])])
        return [trail, marker]

    return update_artists


def _draw_field(steps: Dataset, ax: Axes) -> UpdateArtists:
    states, on_target = get_states(steps), is_on_target(steps)
    (curve,) = ax.plot(states[0], linewidth=2)
    limit = 1.05 * np.nanmax(abs(states)) or 1
    ax.axhline(0, color="0.7", linewidth=0.8)
    ax.set(xlabel="point", ylabel="field", xlim=(0, states.shape[1] - 1), ylim=(-limit, limit))

    def update_artists(index: int) -> list[Artist]:
        curve.set(ydata=states[index], color=COLORS[int(on_target[index])])
        return [curve]

    return update_artists
