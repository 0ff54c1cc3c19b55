"""The hyperparameter grids of the benchmarks."""

import numpy as np

GRID_16 = {"gain": [1.2, 1.4, 1.7, 2.0], "learning_rate": [0.003, 0.005, 0.007, 0.01]}
GRID_64 = {"gain": np.linspace(1.2, 1.7, 8), "learning_rate": np.geomspace(0.004, 0.01, 8)}
# Some of these runs never learn, and take more than ten times the steps of the best.
UNBALANCED_GRID_64 = {
    "gain": np.linspace(0.9, 2.2, 8),
    "learning_rate": np.geomspace(0.001, 0.01, 8),
}
FISHER_EIGEN_GRID = {"tau_p": np.geomspace(1, 1e4, 16), "tau_v": np.geomspace(1, 1e3, 16)}
Q_LEARNING_GRID = {
    "exploration.temperature": np.geomspace(3e-3, 10, 16),
    "learning_rate": np.geomspace(1e-3, 1, 16),
}
