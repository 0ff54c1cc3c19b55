"""Memory use, and the limits on memory and cores."""

import sys
import types

import jax
import pytest
from helpers import KEY, ConstantAgent

import jaxchaos as jc
from jaxchaos.core import resources


def make_empty_map(size):
    return jc.GridWorld.from_text(["SG".ljust(size, "."), *["." * size] * (size - 1)])


def write_cgroup_files(directory, monkeypatch, line, files):
    for name, text in (files | {"cgroup": line}).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "CGROUP_ROOT", directory)
    monkeypatch.setattr(resources, "PROCESS_CGROUP_FILE", directory / "cgroup")


@pytest.mark.slow
def test_temporary_memory_on_a_large_map_is_small_relative_to_the_weights():
    program = jax.jit(
        lambda key: jc.train(jc.ChaoticQ(), make_empty_map(512), key, steps=9).weights
    )
    memory = program.lower(KEY).compile().memory_analysis()
    assert memory.output_size_in_bytes > 512**2 * 200 * 4
    assert memory.temp_size_in_bytes < 0.25 * memory.output_size_in_bytes


def test_rejects_run_that_exceeds_free_memory():
    agent, env = jc.ChaoticQ(units=10_000), jc.Centering(10**6)
    for start_run in (
        lambda: jc.train(agent, env, KEY, steps=1),
        lambda: jc.sweep(agent, env, steps=1),
    ):
        with pytest.raises(ValueError, match=r"one run would take 8\d.\d GB.*fewer states, units"):
            start_run()


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups need Linux")
@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/slurm/job/step", "slurm/job/memory.max"),
        ("5:memory:/docker/a1", "memory/memory.limit_in_bytes"),
    ],
)
def test_sweep_respects_cgroup_memory_limit(tmp_path, monkeypatch, line, file):
    files = {file: 1_000_000, "memory.max": "max"}
    write_cgroup_files(tmp_path, monkeypatch, f"3:cpu:/other\n{line}", files)
    with pytest.raises(ValueError, match="0.0 GB of memory is free"):
        jc.sweep(ConstantAgent(), jc.TMaze(), steps=1)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        (
            "0::/job/step",
            {
                "job/step/memory.max": "max",
                "job/step/memory.current": 10,
                "job/memory.max": 100_000_000_000,
                "job/memory.current": 99_999_999_000,
                "job/memory.stat": "anon 5\nactive_file 200\ninactive_file 30",
            },
        ),
        (
            "5:memory:/job/step",
            {
                "memory/job/memory.limit_in_bytes": 100_000_000_000,
                "memory/job/memory.usage_in_bytes": 99_999_999_000,
                "memory/job/memory.stat": "inactive_file 1\ntotal_inactive_file 230",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_free_memory_counts_other_processes_but_not_page_cache(tmp_path, monkeypatch, line, files):
    write_cgroup_files(tmp_path, monkeypatch, line, files)
    assert resources.get_free_memory() == 1230


@pytest.mark.parametrize(
    ("line", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "5000 100000", "a/cpu.max": "250000 100000"}, 1),
        ("0::/a", {"a/cpu.max": "max 100000"}, 64),
        (
            "3:cpu,cpuacct:/a/b",
            {
                "cpu,cpuacct/a/b/cpu.cfs_quota_us": -1,
                "cpu,cpuacct/a/b/cpu.cfs_period_us": 100000,
                "cpu,cpuacct/a/cpu.cfs_quota_us": 200000,
                "cpu,cpuacct/a/cpu.cfs_period_us": 50000,
            },
            4,
        ),
    ],
)
def test_core_count_respects_nested_cpu_quota(tmp_path, monkeypatch, line, files, expected):
    monkeypatch.setattr("loky.cpu_count", lambda: 64)
    write_cgroup_files(tmp_path, monkeypatch, line, files)
    assert resources.count_cores() == expected


def test_device_memory_in_use_is_not_free():
    statistics = {"bytes_limit": 8 * 10**9, "bytes_in_use": 6 * 10**9}
    device = types.SimpleNamespace(memory_stats=lambda: statistics)
    resources.require_memory(10**9, "one run", "", device)
    with pytest.raises(ValueError, match="2.0 GB of memory is free"):
        resources.require_memory(3 * 10**9, "one run", "", device)


def test_core_count_respects_loky_limit(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # It simulates a container's CPU limit.
    assert resources.count_cores() == 1


def test_grid_values_are_validated_before_tracing():
    @jc.component
    class Untraceable(jc.ChaoticQ):
        def build(self, key, spec):
            raise AssertionError

    grid = {"gain": [1, 2], "units": [*range(1, 3000), 0]}
    with pytest.raises(ValueError, match="units must be at least 1"):
        jc.sweep(Untraceable(), jc.TMaze(), grid=grid, steps=1)
