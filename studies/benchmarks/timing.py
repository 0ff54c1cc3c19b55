"""Timing and memory measurement for the benchmarks. Peak memory needs Linux."""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax


def time_call(function):
    """Return the seconds that `function()` takes, and its result."""
    start_time = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start_time, result


def get_peak_megabytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def run_in_new_process(function, *args, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *args, **options).result()
