"""The T-maze: a partially observable task that needs memory."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxchaos.core.components import component, field
from jaxchaos.core.interfaces import Spec, Task

NORTH, EAST, SOUTH, WEST = range(4)
CUE_NORTH, CUE_SOUTH, CORRIDOR, JUNCTION = range(4)


class TMazeState(NamedTuple):
    position: Array  # Number of cells east of the start.
    cue: Array  # CUE_NORTH or CUE_SOUTH.


@component
class TMaze(Task):
    """Bakker's T-maze: move east to a junction, then turn in the direction of the initial cue.

    The actions are north, east, south and west. The four observations are the north cue, the south
    cue, the corridor and the junction. All corridor cells are aliased, so the agent has to remember
    the cue. Moving north or south at the junction terminates the episode.

    Args:
        length: Number of moves from the start to the junction. Default: 10.
        max_steps: Time limit of an episode. Default: 200.
        goal_reward: Reward for turning in the cued direction. Default: 1.0.
        wrong_reward: Reward for turning in the other direction. Default: -0.1.
        bump_reward: Reward for moving into a wall. Default: -0.1.

    Examples:
        >>> import jaxchaos as jc
        >>> jc.TMaze(length=50).spec.states
        4
    """

    length: int = field(10, at_least=1, at_most=10**6)
    max_steps: int = field(200, at_least=1, at_most=10**9)
    goal_reward: float = 1.0
    wrong_reward: float = -0.1
    bump_reward: float = -0.1

    action_names = ("north", "east", "south", "west")

    @property
    def spec(self) -> Spec:
        return Spec(4, states=4, max_steps=self.max_steps, reset_draws=1)

    def reset(self, draws: Array) -> TMazeState:
        return TMazeState(jnp.int32(0), jnp.int32(draws[0] >= 0.5))

    def observe(self, state: TMazeState) -> Array:
        cell_type = jnp.where(state.position == self.length, JUNCTION, CORRIDOR)
        return jnp.where(state.position == 0, state.cue, cell_type)

    def step(
        self, state: TMazeState, action: Array, draws: Array
    ) -> tuple[TMazeState, Array, Array]:
        move = jnp.int32(action == EAST) - jnp.int32(action == WEST)
        position = jnp.clip(state.position + move, 0, self.length)
        is_terminal = (state.position == self.length) & (move == 0)
        is_correct = action == jnp.where(state.cue == CUE_NORTH, NORTH, SOUTH)
        terminal_reward = jnp.where(is_correct, self.goal_reward, self.wrong_reward)
        step_reward = jnp.where(position == state.position, self.bump_reward, 0)
        reward = jnp.where(is_terminal, terminal_reward, step_reward)
        return TMazeState(position, state.cue), reward, is_terminal

    def signals(self, state: TMazeState) -> dict[str, Array]:
        return state._asdict()
