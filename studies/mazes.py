"""Twenty randomly generated maps, held out from all tuning."""

import numpy as np

import jaxchaos as jc


def generate_map(seed):
    """Sample a map: 7 to 15 cells a side, 20% walls, four starts at least 5 steps from the goal."""
    rng = np.random.default_rng(seed)
    shape = rng.integers(7, 16, size=2)
    while True:
        cells = np.where(rng.random(shape) < 0.2, "#", ".")
        cells.flat[rng.choice(cells.size, 5, replace=False)] = list("GSSSS")
        try:
            env = jc.GridWorld.from_text(["".join(row) for row in cells], rotate_every=500)
        except ValueError:  # The goal is unreachable from a start.
            continue
        if env.shortest_paths[env.map.starts].min() >= 5:
            return env


def generate_held_out_maps():
    return [generate_map(seed) for seed in range(20)]
