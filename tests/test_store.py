"""The durability of stores under signals, corruption and concurrent writers, and remote workers."""

import collections
import json
import multiprocessing
import os
import shutil
import signal
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from helpers import ConstantAgent, assert_same_results, run_python, start_python, wait_until

import jaxchaos as jc
from jaxchaos.sweeps import workers

SAMPLES = Path(__file__).parent / "samples"
AGENT, ENV = jc.ChaoticQ(gain=2), jc.GridWorld(rotate_every=20)  # A batch has one seed.
FakeGpu = collections.namedtuple("FakeGpu", ["id", "platform"], defaults=["gpu"])

# It starts one batch of four seeds per delay, so the sweep lasts long on any number of cores.
THROTTLED_SWEEP = """
    import signal, sys, threading, time, jaxchaos as jc
    from jaxchaos.sweeps import workers
    signal.signal(signal.SIGINT, signal.default_int_handler)
    lock, runner_class = threading.Lock(), workers.JobRunner

    def start_runner(*args):
        runner = runner_class(*args)
        with lock:
            time.sleep(float(sys.argv[2]))
        return runner

    workers.JobRunner = start_runner
    agent, env = jc.TabularQ(0.5), jc.GridWorld(rotate_every=20)
    jc.sweep(agent, env, seeds=200, episodes=40, store=sys.argv[1])
"""
pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture
def executed_seeds(monkeypatch):
    """The seed of each batch that is started."""
    seeds, runner_class = [], workers.JobRunner

    def start_runner(compiled_job, batch, device):
        seeds.append(int(batch.seeds))
        return runner_class(compiled_job, batch, device)

    monkeypatch.setattr(workers, "JobRunner", start_runner)
    return seeds


def run_sweep(store, agent=AGENT, env=ENV, **options):
    return jc.sweep(agent, env, store=store, **{"seeds": 3, "episodes": 40} | options)


def list_shards(store):
    return sorted(store.glob("pieces/*.npz"))


def read_files(store):
    return {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_two_processes_resume_a_sweep_after_sigint_and_sigkill(tmp_path, monkeypatch):
    store = tmp_path / "store"
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

    def stop_sweep(signal_number):
        min_shard_count = len(list_shards(store)) + 3
        process = start_python(THROTTLED_SWEEP, store, 0.2)
        wait_until(lambda: process.poll() is not None or len(list_shards(store)) >= min_shard_count)
        assert process.poll() is None, process.stderr.read()
        process.send_signal(signal_number)
        errors = process.communicate(timeout=60)[1]
        assert process.returncode != 0
        return errors

    assert "of 200 runs. Repeat the call to resume" in stop_sweep(signal.SIGINT)
    stop_sweep(signal.SIGKILL)
    partial = jc.load(store)
    assert partial.sizes["seed"] == 200
    assert 6 <= partial["finished"].sum() < 200
    assert (partial["episode_length"].notnull() == partial["finished"]).all()

    for process in [start_python(THROTTLED_SWEEP, store, 0.05) for _ in range(2)]:
        _, errors = process.communicate(timeout=200)
        assert process.returncode == 0, errors
    expected = run_sweep(None, jc.TabularQ(0.5), seeds=200)
    assert_same_results(jc.load(store), expected)
    assert_same_results(run_sweep(store, jc.TabularQ(0.5), seeds=200), expected)


@pytest.mark.slow
def test_full_disk_preserves_stored_runs(tmp_path, executed_seeds):
    import resource

    run_sweep(tmp_path, seeds=2)
    original_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, original_limits[1]))  # Less than one shard.
    try:
        with pytest.raises(OSError, match="too large"):
            run_sweep(tmp_path, seeds=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, original_handler)
    assert len(list((tmp_path / "pieces").iterdir())) == 2
    executed_seeds.clear()
    resumed = run_sweep(tmp_path, seeds=4)
    assert sorted(executed_seeds) == [2, 3]
    assert_same_results(resumed, run_sweep(None, seeds=4))


def test_only_new_seeds_are_executed(tmp_path, executed_seeds):
    store = tmp_path / "name with spaces"
    first = run_sweep(store)
    xarray.testing.assert_identical(jc.load(store), first)
    executed_seeds.clear()
    extended = run_sweep(store, seeds=[7, 1])
    assert executed_seeds == [7]
    assert_same_results(extended, run_sweep(None, seeds=[7, 1]))
    assert jc.load(store)["seed"].values.tolist() == [0, 1, 2, 7]


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data.replace(b"\0\0\x48\x43", b"\0\0\x48\x42", 1),  # float32 200 becomes 50.
    ],
    ids=["truncated", "empty", "bit flip"],
)
def test_corrupt_shard_is_detected_and_recomputed(tmp_path, executed_seeds, corrupt):
    expected = run_sweep(tmp_path)
    shard = list_shards(tmp_path)[1]
    shard.write_bytes(corrupt(shard.read_bytes()))
    with pytest.warns(UserWarning, match="1 corrupt shard"):
        assert jc.load(tmp_path)["finished"].values.tolist() == [True, False, True]
    executed_seeds.clear()
    with pytest.warns(UserWarning, match="1 corrupt shard"):
        assert_same_results(run_sweep(tmp_path), expected)
    assert executed_seeds == [1]
    assert_same_results(jc.load(tmp_path), expected)


@pytest.mark.slow
def test_rejects_another_experiment_without_modifying_the_store(tmp_path):
    def make_agent(policy):
        @jc.component
        class LookupAgent(ConstantAgent):
            def step(self, weights, state, now, draws):
                return state, jnp.asarray(policy)[now.observation], True

        return LookupAgent()

    policy, env = np.ones(5000, int), jc.TMaze()
    edited_policy = np.where(np.arange(5000) == 4321, 0, policy)
    run_sweep(tmp_path, make_agent(policy), env)
    original_files = read_files(tmp_path)
    for options, message in [
        ({"agent": make_agent(edited_policy)}, "the code .* has changed"),
        ({"agent": ConstantAgent()}, "agent was LookupAgent, and is now ConstantAgent"),
        ({"env": jc.TMaze(goal_reward=2)}, "env.goal_reward was 1.0, and is now 2.0"),
        ({"episodes": 41}, "budget.episodes was 40, and is now 41"),
        ({"measure": lambda run: run.steps}, "variables.measure was None"),
    ]:
        with pytest.raises(ValueError, match=f"another experiment: .*{message}"):
            run_sweep(tmp_path, **{"agent": make_agent(policy), "env": env} | options)
    assert read_files(tmp_path) == original_files
    assert run_sweep(tmp_path, make_agent(policy.copy()), env)["finished"].all()


def test_call_whose_runs_all_fault_is_rolled_back(tmp_path):
    with pytest.raises(ValueError, match="action outside"):
        run_sweep(tmp_path, ConstantAgent(9), jc.TMaze(), episodes=2)
    assert run_sweep(tmp_path, ConstantAgent(1), jc.TMaze(), episodes=2)["finished"].all()


def test_rejects_a_directory_with_other_files(tmp_path):
    (tmp_path / "thesis.tex").write_text("unrelated")
    with pytest.raises(ValueError, match="holds other files, such as thesis.tex"):
        run_sweep(tmp_path)
    with pytest.raises(FileNotFoundError, match="not a store"):
        jc.load(tmp_path)


def test_rejects_a_newer_format(tmp_path):
    store = shutil.copytree(SAMPLES / "store-1", tmp_path / "store")
    manifest = store / "about/experiment.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 3}))
    with pytest.raises(ValueError, match="format 3.*upgrade"):
        jc.load(store)


def sort_manifest_keys(store):
    manifest = store / "about/experiment.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), sort_keys=True))


def replace_manifest_value(store):
    manifest = store / "about/experiment.json"
    manifest.write_text(manifest.read_text().replace('"discount": 0.9', '"discount": 0.8'))


@pytest.mark.parametrize(
    "modify_store",
    [
        sort_manifest_keys,
        replace_manifest_value,
        lambda store: (store / "about/experiment.json").write_text("{"),
        lambda store: shutil.rmtree(store / "about"),
        lambda store: list_shards(store)[0].rename(list_shards(store)[0].with_suffix(".damaged")),
    ],
    ids=["sorted keys", "edited value", "invalid JSON", "deleted", "shard marked as damaged"],
)
def test_valid_shards_are_reused_after_metadata_changes(tmp_path, executed_seeds, modify_store):
    expected = run_sweep(tmp_path)
    modify_store(tmp_path)
    original_files = read_files(tmp_path)
    with pytest.raises(ValueError, match="another experiment"):
        run_sweep(tmp_path, episodes=41)
    assert read_files(tmp_path) == original_files
    executed_seeds.clear()
    assert_same_results(run_sweep(tmp_path), expected)
    assert_same_results(jc.load(tmp_path), expected)
    assert not executed_seeds


def test_file_is_synced_before_it_replaces_the_old_one(tmp_path, monkeypatch):
    agent, env = ConstantAgent(), jc.TMaze()
    run = jc.trained(agent, env, run_sweep(None, agent, env, seeds=1, episodes=2))
    path, fsync_calls = tmp_path / "run.npz", []
    path.write_bytes(b"old")
    monkeypatch.setattr(
        os, "fsync", lambda fd: fsync_calls.append((os.fstat(fd).st_size, path.read_bytes()))
    )
    jc.save_run(run, path)
    assert fsync_calls == [(path.stat().st_size, b"old")]


@pytest.mark.parametrize("should_sort_keys", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_loads_every_format(version, should_sort_keys, tmp_path):
    store = shutil.copytree(SAMPLES / f"store-{version}", tmp_path / "store")
    if should_sort_keys:
        sort_manifest_keys(store)
    results = jc.load(store)
    assert (results["fault"] == "").all()
    expected_sizes = {"agent": 2, "discount": 2, "seed": 2, "episode": 5, "state": 4}
    assert dict(results["visits"].sizes) == expected_sizes
    assert results["finished"].all()
    np.testing.assert_array_equal(results["visits"].sum("state"), results["episode_length"])
    np.testing.assert_array_equal(results["episode_length"].sum("episode"), results["steps"])


def test_accelerator_runs_one_batch_at_a_time():
    gpus, active_devices, used_devices = [FakeGpu(index) for index in range(4)], [], set()

    def run_batch(_):
        with workers._allocate_device(gpus) as device:
            assert device not in active_devices
            active_devices.append(device)
            used_devices.add(device)
            time.sleep(0.02)
            active_devices.remove(device)

    with ThreadPoolExecutor(16) as executor:
        list(executor.map(run_batch, range(32)))
    assert used_devices == set(gpus)


def test_rejects_a_forking_executor():
    executor = ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork"))
    with executor, pytest.raises(ValueError, match="forks.*spawn"):
        run_sweep(None, executor=executor)


def test_rejects_a_worker_with_other_package_versions(monkeypatch):
    context = workers.CallerContext.from_current_thread()._replace(versions={"jax": "0.1"})
    monkeypatch.setattr(workers.CallerContext, "from_current_thread", lambda: context)
    with ThreadPoolExecutor() as executor, pytest.raises(ValueError, match="a worker has .*0.1"):
        run_sweep(None, executor=executor)


@pytest.mark.slow
def test_dask_runs_a_class_from_main_and_recovers_from_a_killed_worker(tmp_path):
    run_python(
        """
        import os, pathlib, signal, sys, threading, time
        import distributed, jax.numpy as jnp, xarray
        import jaxchaos as jc

        @jc.component
        class PenalizedQ(jc.TabularQ):
            step_penalty: float = 0.01

            def step(self, weights, state, now, draws):
                now = now._replace(reward=now.reward - self.step_penalty)
                return super().step(weights, state, now, draws)

        def list_shards():
            return list(pathlib.Path(sys.argv[1]).glob("pieces/*.npz"))

        def stop_worker(pid):
            while not list_shards():
                time.sleep(0.005)
            os.kill(pid, signal.SIGKILL)
            shard_counts_at_kill.append(len(list_shards()))

        sine = lambda x, r: r * jnp.sin(jnp.pi * x)
        env = jc.MapControl(sine, 0.95, [0, -0.02, 0.02], [[0, 1]], [[0.1, 0.9]], near=[0.7])
        options = dict(agent=PenalizedQ(), env=env.binned(20), seeds=240, steps=20_000)
        shard_counts_at_kill = []
        cluster = distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        )
        with cluster, distributed.Client(cluster) as client:
            worker_pid = min(client.run(os.getpid).values())
            threading.Thread(target=stop_worker, args=[worker_pid], daemon=True).start()
            remote = jc.sweep(**options, executor=client.get_executor(), store=sys.argv[1])
        assert shard_counts_at_kill[0] < len(list_shards())
        xarray.testing.assert_equal(remote, jc.sweep(**options))
        """,
        tmp_path / "store",
        JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache"),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
