"""The workers of a `PythonTask` sweep exit with it, and a simulator cannot exit the sweep."""

import contextlib
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import psutil
import pytest
from helpers import KEY, ConstantAgent, start_python, wait_until

import jaxchaos as jc
from jaxchaos.sweeps.processes import _QueueingExecutor

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")

BLOCKING_SWEEP = """
    import pathlib, signal, sys, time, gymnasium, jaxchaos as jc
    signal.signal(signal.SIGINT, signal.default_int_handler)
    marker = pathlib.Path(sys.argv[1])

    class BlockingEnv(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            marker.touch()
            time.sleep(1000)

    try:
        jc.sweep(jc.TabularQ(), jc.PythonTask(BlockingEnv), seeds=30, steps=10)
    except KeyboardInterrupt:
        print("interrupted")
"""


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def find_workers(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [x for x in psutil.Process(pid).children() if "LokyProcess" in " ".join(x.cmdline())]
    return []


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("event", ["kill", "ctrl_c", "ctrl_c_during_startup"])
def test_workers_exit_with_the_sweep_and_print_no_traceback(tmp_path, event):
    marker = tmp_path / "simulating"
    sweep = start_python(BLOCKING_SWEEP, marker, start_new_session=True, LOKY_MAX_CPU_COUNT="1")
    try:
        wait_until(lambda: find_workers(sweep.pid))
        if event != "ctrl_c_during_startup":
            wait_until(marker.exists)
        workers = find_workers(sweep.pid)
        if event == "kill":
            sweep.kill()
        else:
            os.killpg(sweep.pid, signal.SIGINT)  # As a terminal does.
        output, errors = sweep.communicate(timeout=60)
        wait_until(lambda: not any(map(is_alive, workers)))
    except BaseException:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(sweep.pid, signal.SIGKILL)
        raise
    assert "Traceback" not in errors
    if event != "kill":
        assert (output, errors) == ("interrupted\n", "")


def test_queued_job_is_cancelled_without_reaching_the_process_pool():
    release_event = threading.Event()
    with ThreadPoolExecutor(2) as pool, _QueueingExecutor(pool, worker_count=1) as executor:
        running, queued = executor.submit(release_event.wait, 60), executor.submit(int)
        is_cancelled = queued.cancel()
        release_event.set()
        assert is_cancelled
        assert running.result()


class ExitingEnv(gymnasium.Env):
    """A simulator that calls `sys.exit(0)` at its third step if `should_exit` is set."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, should_exit=True):
        self.should_exit, self.step_count = should_exit, 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.step_count += 1
        if self.should_exit and self.step_count == 3:
            sys.exit(0)
        return 0, 1.0, True, False, {}


def test_sys_exit_in_a_simulator_is_a_fault_of_that_run(tmp_path):
    env, grid = jc.PythonTask(ExitingEnv), {"options.should_exit": [False, True]}
    with ThreadPoolExecutor(1) as executor, pytest.warns(UserWarning, match="1 of 2 runs"):
        results = jc.sweep(
            ConstantAgent(), env, grid=grid, steps=5, executor=executor, store=tmp_path
        )
    no_fault, fault = results["fault"].values.ravel()
    assert (no_fault, results["steps"].values.ravel().tolist()) == ("", [5, 2])
    assert "sys.exit(0)" in fault
    with pytest.raises(RuntimeError, match=r"sys.exit\(0\)"):
        jc.train(ConstantAgent(), env, KEY, steps=5)
