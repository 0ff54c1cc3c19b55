"""Progress bars, and the metrics that `train` reports between compiled calls."""

import math
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxchaos.training.budget import Count
from jaxchaos.training.loop import Carry, Loop
from jaxchaos.training.probes import EPISODES, Totals

Callback = Callable[[dict[str, Any]], Any]

_REPORT_COUNT = 100  # The number of equal parts of the budget after which metrics are reported.
_MAX_REPORT_SECONDS = 1.0  # They are also reported after this time.
_BAR_DELAY_SECONDS = 1.0  # By default a shorter run shows no bar.
_REFRESH_SECONDS = 0.2
_COMPILING_FORMAT = "compiling [{elapsed}]"


def is_interactive() -> bool:
    """Return whether this process runs in a notebook, or its stderr is a terminal."""
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


def make_progress_bar(
    is_shown: bool | None, total: int, initial: int, unit: str = "run", **options: Any
) -> tqdm:
    """Return a progress bar. If `is_shown` is None, it is shown only in a terminal or notebook."""
    is_shown = is_interactive() if is_shown is None else is_shown
    return tqdm(
        total=total, initial=initial, unit=unit, disable=not is_shown, smoothing=0, **options
    )


class TrainingMonitor:
    """A context that reports a run to a progress bar and a callback, as `train` specifies them.

    It reads the loop's carry with NumPy, so it compiles nothing and cannot affect the run.
    """

    def __init__(self, loop: Loop, progress: bool | None, callback: Callback | None) -> None:
        self._loop, self._callback = loop, callback
        # One episode has no intermediate progress. The classical controllers run such a budget.
        has_bar = progress or (progress is None and loop.budget.episodes != 1 and is_interactive())
        delay = 0 if progress else _BAR_DELAY_SECONDS
        self._bar = _TrainingBar(loop, delay) if has_bar else None
        self.is_active = bool(has_bar) or callback is not None
        self.progress_per_call = None if callback is None else 0.5 / _REPORT_COUNT
        self._report_index, self._report_time = 0, math.inf
        self._record_index = 0  # Of the episode totals at the last report.
        self._partial_sums = np.zeros(())
        self._episode_length = self._episode_return = math.nan

    def __enter__(self) -> "TrainingMonitor":
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._bar:
            self._bar.stop()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self._report_time >= _MAX_REPORT_SECONDS

    def report_carry(self, carry: Carry, is_finished: bool) -> None:
        """Update the bar, and report the metrics if they are due."""
        count = Count(*(np.asarray(x).item() for x in carry.healthy_elapsed))
        elapsed, total = int(self._loop.budget.get_elapsed(count)), self._loop.budget.total
        self._report_time = min(self._report_time, time.monotonic())  # This excludes compilation.
        report_index = _REPORT_COUNT * elapsed // total
        is_due = is_finished or self.is_overdue or report_index > self._report_index
        if is_due:
            self._report_index, self._report_time = report_index, time.monotonic()
            self._update_episode_means(carry.records[EPISODES])
        if self._bar:
            self._bar.status = elapsed, self._episode_return
        if is_due and self._callback is not None:
            start_step, start_episode = map(int, self._loop.start_count or (0, 0))
            self._callback(
                {
                    "step": start_step + count.step,
                    "episode": start_episode + count.episode,
                    "progress": elapsed / total,
                    "episode_return": self._episode_return,
                    "episode_length": self._episode_length,
                }
            )

    def _update_episode_means(self, totals: Totals) -> None:
        """Average over the episodes that have ended since the last call, if there are any."""
        record_index = np.asarray(totals.record_index).item()
        partial_sums = np.array([np.asarray(x) for x in totals.running_sums.elements], float)
        new_rows = np.asarray(totals.table)[self._record_index : record_index]
        with np.errstate(invalid="ignore"):  # The return of a diverged run may be infinite.
            sums = new_rows.sum(0, float) + partial_sums - self._partial_sums
        self._record_index, self._partial_sums = record_index, partial_sums
        if episode_count := sums[-1]:
            self._episode_length, self._episode_return = (sums[:2] / episode_count).tolist()


class _TrainingBar(threading.Thread):
    """A thread that draws the bar, so that it advances while the caller traces and compiles.

    Attributes:
        status: The elapsed budget and the recent return, or None until the run starts.
    """

    def __init__(self, loop: Loop, delay_seconds: float) -> None:
        super().__init__(daemon=True)
        self.status: tuple[int, float] | None = None
        self._budget, self._delay_seconds = loop.budget, delay_seconds
        self._stop_event = threading.Event()

    def stop(self) -> None:
        self._stop_event.set()
        self.join()

    def run(self) -> None:
        if self._delay_seconds and self._stop_event.wait(self._delay_seconds):
            return
        if self.status is None:
            with self._make_bar(0, bar_format=_COMPILING_FORMAT, leave=False) as bar:
                while self.status is None and not self._stop_event.wait(_REFRESH_SECONDS):
                    bar.refresh()
        if self.status is None:
            return
        # This is a new bar so that its rate excludes compilation. A nested bar is not left behind.
        with self._make_bar(self.status[0], leave=None, dynamic_ncols=True) as bar:
            is_stopped = False
            while not is_stopped:
                is_stopped = self._stop_event.wait(_REFRESH_SECONDS)
                bar.n, recent_return = self.status
                bar.set_postfix_str(
                    "" if math.isnan(recent_return) else f"return={recent_return:.4g}"
                )

    def _make_bar(self, initial: int, **options: Any) -> tqdm:
        unit = "episode" if self._budget.episodes else "step"
        return make_progress_bar(True, self._budget.total, initial, unit, **options)
