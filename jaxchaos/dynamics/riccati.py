"""The discrete-time Riccati equation of a linear system that varies along an orbit."""

import numpy as np

_MAX_DOUBLINGS = 48
_MAX_COST = 1e24
_RELATIVE_TOLERANCE = 1e-12


def solve_periodic_riccati(
    state_jacobians: np.ndarray,
    control_jacobians: np.ndarray,
    next_index: np.ndarray,
    control_cost: float,
) -> np.ndarray:
    """Return the gains K for which `u = -K x` minimises the sum of `|x|^2 + control_cost |u|^2`.

    This is the structure-preserving doubling algorithm. Each iteration doubles the horizon, so a
    short time step costs only a few more.

    Args:
        state_jacobians: A at each point, (points, coordinates, coordinates).
        control_jacobians: B at each point, (points, coordinates, controls).
        next_index: The index of the point that a step from each point reaches, (points,).
        control_cost: The weight of the squared control.

    Raises:
        ValueError: If no linear feedback stabilises the system.
    """
    a, b, identity = state_jacobians, control_jacobians, np.eye(state_jacobians.shape[1])
    transition, gramian, successor = a, b @ b.mT / control_cost, next_index
    cost_to_go = np.broadcast_to(identity, a.shape)
    for _ in range(_MAX_DOUBLINGS):
        next_transition, next_cost = transition[successor], cost_to_go[successor]
        coupling = identity + gramian @ next_cost
        closed_loop = np.linalg.solve(coupling, transition)
        increment = transition.mT @ next_cost @ closed_loop
        gramian_increment = (
            next_transition @ np.linalg.solve(coupling, gramian) @ next_transition.mT
        )
        transition, gramian = next_transition @ closed_loop, gramian[successor] + gramian_increment
        cost_to_go, successor = cost_to_go + increment, successor[successor]
        if not abs(cost_to_go).max() < _MAX_COST:
            break
        if abs(increment).max() <= _RELATIVE_TOLERANCE * abs(cost_to_go).max():
            bt_p = b.mT @ cost_to_go[next_index]
            return np.linalg.solve(control_cost * np.eye(b.shape[2]) + bt_p @ b, bt_p @ a)
    raise ValueError(
        "the linearisation at the target is not stabilisable: an unstable or marginally stable "
        "mode is uncontrollable by the force"
    )
