"""The length of a run in episodes or steps, and its division into records."""

from typing import NamedTuple

from jax import Array

from jaxchaos.backend.rows import compute_quotient
from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Clock

MAX_WINDOWS = 100


class Count(NamedTuple):
    """The number of steps taken and of episodes finished."""

    step: Array
    episode: Array


@component
class Budget:
    """The length of a run. It has one record per episode, or per window of consecutive steps."""

    episodes: int | None = field(None, at_least=1, at_most=10**8)
    steps: int | None = field(None, at_least=1, at_most=10**9)

    def validate(self) -> None:
        if (self.episodes is None) == (self.steps is None):
            raise ValueError("pass a budget of either episodes or steps, and not both")

    @property
    def total(self) -> int:
        return self.episodes or self.steps or 0

    @property
    def window_length(self) -> int:
        return 1 if self.episodes else -(-self.total // MAX_WINDOWS)

    @property
    def record_count(self) -> int:
        return -(-self.total // self.window_length)

    def get_record_index(self, elapsed: Array) -> Array:
        return elapsed if self.episodes else compute_quotient(elapsed, self.window_length)

    def get_elapsed(self, count: Count | Clock) -> Array:
        """Return `count` in the unit of this budget."""
        return count.episode if self.episodes else count.step
