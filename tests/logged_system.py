"""A log of a driven linear system and a small model of it, which several test modules share."""

import functools

import numpy as np
import pandas
from scipy import signal

import jaxchaos as jc

ROW_COUNT, DT = 600, 0.5
OUTPUT_NAMES, INPUT_NAMES = ["$level$", "flow"], ["valve"]
POLES, OFFSETS, GAINS = np.array([0.9, 0.5]), np.array([10, 0]), np.array([2, -1])
FIXED_SETTINGS = {
    "units": 16,
    "memory": 2,
    "gain": 0.5,
    "leak_rate": 1,
    "input_scale": 0.1,
    "input_ratio": 1,
    "bias_scale": 1,
    "penalty": 1e-7,
    "prefilter": 1,
}


def make_log():
    """Return outputs that relax to `OFFSETS + GAINS * valve` at the rates `POLES`, with noise."""
    generator = np.random.default_rng(0)
    valve = np.repeat(generator.uniform(-1, 1, ROW_COUNT // 5), 5)
    responses = [signal.lfilter([0, 1 - pole], [1, -pole], valve) for pole in POLES]
    noise = generator.normal(0, 1e-3, (ROW_COUNT, 2))
    outputs = OFFSETS + GAINS * np.transpose(responses) + noise
    log = pandas.DataFrame(outputs, columns=OUTPUT_NAMES)
    return log.assign(valve=valve, t=DT * np.arange(ROW_COUNT))


LOG = make_log()


@functools.cache
def fit_driven_model():
    return jc.fit_model(LOG[OUTPUT_NAMES], LOG[INPUT_NAMES], DT, **FIXED_SETTINGS)
