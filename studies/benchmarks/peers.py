"""Baseline implementations of the same agents in NumPy, reservoirpy and Numba.

Each `train_` function trains one run and returns its step count.
"""

import gymnasium
import numba
import numpy as np
from reservoirpy.nodes import Reservoir

compile_with_numba = numba.njit(fastmath=True, nogil=True, error_model="numpy")
f32 = np.float32
CONTROL_OFFSETS = np.array([0.0, -0.05, 0.05, -0.1, 0.1])


def train_numpy_reservoir(network, arrays, episodes, seed):
    recurrent, from_input, feedback, input_readout, readout = (x.copy() for x in network)
    next_cells, rewards, terminals, starts = arrays

    def compute_outputs(cell, activity, outputs):
        activity = np.tanh(
            f32(1.4) * (activity @ recurrent) + from_input[cell] + outputs @ feedback
        )
        return activity, input_readout[cell] + readout @ activity

    steps = 0
    for cell in np.random.default_rng(seed).choice(starts, episodes):
        activity, outputs = compute_outputs(cell, np.zeros(len(recurrent), f32), np.zeros(4, f32))
        for _ in range(200):
            action, steps = outputs.argmax(), steps + 1
            next_state = compute_outputs(next_cells[cell, action], activity, outputs)
            target = rewards[cell, action] + (
                0 if terminals[cell, action] else 0.9 * next_state[1].max()
            )
            update = 0.01 * (target - outputs[action])
            input_readout[cell, action] += update
            readout[action] += update * activity
            if terminals[cell, action]:
                break
            cell, (activity, outputs) = next_cells[cell, action], next_state
    return steps


class GridEnv(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(121), gymnasium.spaces.Discrete(4)

    def __init__(self, arrays):
        self.next_cells, self.rewards, self.terminals, self.starts = arrays

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = self.np_random.choice(self.starts)
        return self.cell, {}

    def step(self, action):
        previous_cell, self.cell = self.cell, self.next_cells[self.cell, action]
        return (
            self.cell,
            self.rewards[previous_cell, action],
            self.terminals[previous_cell, action],
            False,
            {},
        )


def train_reservoirpy(arrays, episodes, seed):
    """Train with reservoirpy. The output feedback enters as four additional inputs."""
    env, one_hot = gymnasium.wrappers.TimeLimit(GridEnv(arrays), 200), np.eye(121)
    weights = {"Win": lambda *shape, **_: rng.uniform(-1, 1, shape) * (rng.random(shape) < 0.5)}
    rng = np.random.default_rng(seed)
    reservoir = Reservoir(200, sr=1.4, rc_connectivity=0.1, seed=seed, **weights)
    reservoir.initialize(np.zeros(125))
    readout, steps = rng.uniform(-0.01, 0.01, (4, 321)), 0

    def compute_outputs(cell, outputs):
        features = np.append(one_hot[cell], reservoir.step(np.append(one_hot[cell], outputs)))
        return features, readout @ features

    for episode in range(episodes):
        reservoir.reset()
        features, outputs = compute_outputs(
            env.reset(seed=None if episode else seed)[0], np.zeros(4)
        )
        terminated = truncated = False
        while not (terminated or truncated):
            action, steps = outputs.argmax(), steps + 1
            cell, reward, terminated, truncated, _ = env.step(action)
            next_state = compute_outputs(cell, outputs)
            target = reward + (0 if terminated else 0.9 * next_state[1].max())
            readout[action] += 0.01 * (target - outputs[action]) * features
            features, outputs = next_state
    return steps


@compile_with_numba
def _advance(
    recurrent,
    from_input,
    feedback,
    input_readout,
    readout,
    gain,
    cell,
    activity,
    outputs,
    next_activity,
    next_outputs,
):
    """Take one reservoir step, with a BLAS product and a vectorisable Padé approximant of tanh."""
    np.dot(activity, recurrent, next_activity)
    for i in range(len(next_activity)):
        x = gain * next_activity[i] + from_input[cell, i]
        for k in range(4):
            x += outputs[k] * feedback[k, i]
        x = min(max(x, f32(-4.97)), f32(4.97))
        y = x * x
        numerator = ((y + f32(378)) * y + f32(17325)) * y + f32(135135)
        next_activity[i] = (
            x * numerator / (((f32(28) * y + f32(3150)) * y + f32(62370)) * y + f32(135135))
        )
    for k in range(4):
        output = input_readout[cell, k]
        for i in range(len(next_activity)):
            output += readout[k, i] * next_activity[i]
        next_outputs[k] = output


@compile_with_numba
def train_numba_reservoir(network, arrays, episodes, max_steps, seed, gain=1.4, learning_rate=0.01):
    np.random.seed(seed)
    recurrent, from_input, feedback, input_readout, readout = (
        network[0],
        network[1],
        network[2],
        network[3].copy(),
        network[4].copy(),
    )
    next_cells, rewards, terminals, starts = arrays
    activity, next_activity = np.zeros(len(recurrent), f32), np.zeros(len(recurrent), f32)
    outputs, next_outputs, steps = np.zeros(4, f32), np.zeros(4, f32), 0
    for _ in range(episodes):
        cell, next_activity[:], next_outputs[:] = starts[np.random.randint(len(starts))], 0, 0
        _advance(
            recurrent,
            from_input,
            feedback,
            input_readout,
            readout,
            f32(gain),
            cell,
            next_activity,
            next_outputs,
            activity,
            outputs,
        )
        for _ in range(200):
            action, steps = np.argmax(outputs), steps + 1
            next_cell, target, is_terminal = (
                next_cells[cell, action],
                rewards[cell, action],
                terminals[cell, action],
            )
            if not is_terminal:
                _advance(
                    recurrent,
                    from_input,
                    feedback,
                    input_readout,
                    readout,
                    f32(gain),
                    next_cell,
                    activity,
                    outputs,
                    next_activity,
                    next_outputs,
                )
                target += f32(0.9) * next_outputs.max()
            update = f32(learning_rate) * (target - outputs[action])
            input_readout[cell, action] += update
            for i in range(len(activity)):
                readout[action, i] += update * activity[i]
            if steps == max_steps:
                return steps
            if is_terminal:
                break
            cell, activity, next_activity, outputs, next_outputs = (
                next_cell,
                next_activity,
                activity,
                next_outputs,
                outputs,
            )
    return steps


@numba.njit(inline="always")
def _sample_action(weights, threshold):
    for action in range(4):
        threshold -= weights[action]
        if threshold < 0:
            return action
    return 4


@compile_with_numba
def train_numba_fisher_eigen(steps, seed, tau_p, tau_v):
    np.random.seed(seed)
    probabilities, values = np.full((200, 5), 0.2), np.zeros(200)
    rate_p, rate_v = 1 / tau_p, 1 / tau_v
    for _ in range(steps // 50):
        x = 0.05 + 0.9 * np.random.random()
        for _ in range(50):
            state, threshold, action = np.uint32(200 * x), np.random.random(), 0
            while action < 4 and threshold > probabilities[state, action]:
                threshold, action = threshold - probabilities[state, action], action + 1
            x = (3.8 + CONTROL_OFFSETS[action]) * (x * (1 - x))
            reward = abs(x - (1 - 1 / 3.8)) < 0.005
            error = reward + 0.9 * values[np.uint32(200 * x)] - values[state]
            values[state] += rate_v * error
            excess_mass = 0.0
            for k in range(5):
                updated = probabilities[state, k] + (rate_p * error if k == action else 0.0)
                probabilities[state, k] = max(updated - 0.01, 1e-12)
                excess_mass += probabilities[state, k]
            for k in range(5):
                probabilities[state, k] = 0.01 + 0.95 / excess_mass * probabilities[state, k]
    return steps if np.isfinite(probabilities.sum()) else 0


@compile_with_numba
def train_numba_q_learning(steps, seed, temperature, learning_rate):
    np.random.seed(seed)
    q, weights = np.zeros((200, 5)), np.zeros(5)
    for _ in range(steps // 50):
        x = 0.05 + 0.9 * np.random.random()
        max_q = q[int(200 * x)].max()
        for _ in range(50):
            state, total = int(200 * x), 0.0
            for k in range(5):
                weights[k] = np.exp((q[state, k] - max_q) / temperature)
                total += weights[k]
            action = _sample_action(weights, total * np.random.random())
            x *= (3.8 + CONTROL_OFFSETS[action]) * (1 - x)
            max_q = q[int(200 * x)].max()
            target = (abs(x - (1 - 1 / 3.8)) < 0.005) + 0.9 * max_q
            q[state, action] += learning_rate * (target - q[state, action])
            if int(200 * x) == state:
                max_q = q[state].max()
    return steps if np.isfinite(q.sum()) else 0
