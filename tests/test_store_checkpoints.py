"""An interrupted batch resumes from its checkpoint, with bitwise identical results."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from helpers import ConstantAgent, assert_same_results, start_python

import jaxchaos as jc
from jaxchaos.backend.jobs import JobRunner
from jaxchaos.sweeps import checkpoints

SWEEP_OPTIONS = {
    "agent": jc.ChaoticQ(gain=2),
    "env": jc.GridWorld(rotate_every=20),
    "grid": {"gain": [2, 2.2, 2.4, 2.6], "learning_rate": [0.003, 0.01, 0.005]},
    "seeds": 6,
    "episodes": 40,
}
CHECKPOINTING_SWEEP = """
    import os, pathlib, signal, sys, jaxchaos as jc
    from jaxchaos.sweeps import checkpoints
    from test_store_checkpoints import SWEEP_OPTIONS, list_checkpoints

    def truncate_and_exit(fd):
        if sys.argv[2] == "during a write" and list_checkpoints(pathlib.Path(sys.argv[1])):
            os.ftruncate(fd, os.fstat(fd).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)

    os.fsync = truncate_and_exit
    checkpoints.INTERVAL_SECONDS, checkpoints._MAX_OVERHEAD_FRACTION = 0, 1
    jc.sweep(**SWEEP_OPTIONS, store=sys.argv[1])
"""
pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture
def restored_progress(monkeypatch):
    """The completed fraction of each batch that is restored from a checkpoint."""
    fractions, restore_state = [], JobRunner.restore_state

    def restore_and_record(runner, snapshot):
        restore_state(runner, snapshot)
        fractions.append(float(runner.advance(0)))

    monkeypatch.setattr(JobRunner, "restore_state", restore_and_record)
    return fractions


def list_checkpoints(store):
    return list(store.glob("checkpoints/*.npz"))


@pytest.mark.slow
def test_resumes_after_sigkill_during_a_write_and_at_a_random_time(
    tmp_path, monkeypatch, restored_progress
):
    store = tmp_path / "store"
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

    def get_inodes():
        return {file.stat().st_ino for file in list_checkpoints(store)}

    for kill_time in ("during a write", "random"):
        original_inodes, deadline = get_inodes(), time.monotonic() + 200
        process = start_python(CHECKPOINTING_SWEEP, store, kill_time)
        try:
            while process.poll() is None and time.monotonic() < deadline:
                if kill_time == "random" and get_inodes() - original_inodes:
                    time.sleep(random.Random(0).uniform(0, 0.05))
                    break
                time.sleep(0.005)
        finally:
            process.kill()
        errors = process.communicate()[1]
        assert process.returncode == -signal.SIGKILL, errors
    assert any(store.rglob(".*.tmp"))
    checkpoint_count = len(list_checkpoints(store))
    assert_same_results(jc.sweep(**SWEEP_OPTIONS, store=store), jc.sweep(**SWEEP_OPTIONS))
    assert 0 < len(restored_progress) <= checkpoint_count
    assert min(restored_progress) > 0
    assert not list_checkpoints(store)


def run_until_first_checkpoint(monkeypatch, store, **options):
    write_arrays = checkpoints.write_arrays

    def write_and_interrupt(*args):
        write_arrays(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "INTERVAL_SECONDS", 0)
        patch.setattr(checkpoints, "write_arrays", write_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            jc.sweep(**options, store=store)


@jc.component
class ExtendedDtypeAgent(ConstantAgent):
    """An agent with an `update`, and a state of types that NumPy cannot save: key and bfloat16."""

    def init(self, weights, spec):
        return jax.random.key(0), jnp.zeros(3, "bfloat16")

    def step(self, weights, state, now, draws):
        key, counts = state
        return (key, counts + 1), jnp.int32(counts[0] % 4), True

    def update(self, weights, state, turn):
        key, subkey = jax.random.split(state[0])
        return key, jax.random.randint(subkey, (3,), 0, 9).astype("bfloat16")


def test_executor_restores_any_dtype_and_restarts_after_a_corrupt_checkpoint(
    tmp_path, monkeypatch, restored_progress
):
    valid_store, corrupt_store = tmp_path / "valid", tmp_path / "corrupt"
    options = {"agent": ExtendedDtypeAgent(), "env": jc.TMaze(), "steps": 5000}
    with ThreadPoolExecutor(1) as executor:
        for store in (valid_store, corrupt_store):
            run_until_first_checkpoint(monkeypatch, store, **options, executor=executor)
        resumed = jc.sweep(**options, store=valid_store, executor=executor)
        (file,) = list_checkpoints(corrupt_store)
        file.write_bytes(file.read_bytes()[:-99])
        with pytest.warns(UserWarning, match="corrupt, so its batch restarts"):
            restarted = jc.sweep(**options, store=corrupt_store, executor=executor)
    assert_same_results(restarted, resumed)
    assert len(restored_progress) == 1
    assert 0 < restored_progress[0] < 1
