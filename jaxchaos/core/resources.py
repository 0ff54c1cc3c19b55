"""The resources available to this process: cores, memory and the instruction set."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import psutil

CGROUP_ROOT, PROCESS_CGROUP_FILE = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def count_cores() -> int:
    """Count the cores that the affinity mask and the quotas of all enclosing cgroups allow."""
    import loky

    counts = [loky.cpu_count()]
    for directory in _find_cgroup_directories("cpu"):
        quota_and_period = _read_text(directory / "cpu.max").split() or [
            *_read_text(directory / "cpu.cfs_quota_us").split(),
            *_read_text(directory / "cpu.cfs_period_us").split(),
        ]
        if len(quota_and_period) == 2 and all(map(str.isdigit, quota_and_period)):
            quota, period = map(int, quota_and_period)
            counts.append(math.ceil(quota / period))
    return max(min(counts), 1)


def get_free_memory() -> int:
    """Return the bytes that the host, all enclosing cgroups and `ulimit -v` still allow."""
    process, limits = psutil.Process(), [psutil.virtual_memory().available]
    with contextlib.suppress(OSError, AttributeError):  # Only Linux has this limit.
        if (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
            limits.append(address_space - process.memory_info().vms)
    for directory in _find_cgroup_directories("memory"):
        if (quota := _read_integer(directory, "memory.max", "memory.limit_in_bytes")) is not None:
            limits.append(quota - (_read_memory_usage(directory) or process.memory_info().rss))
    return max(min(limits), 0)


def _read_memory_usage(directory: Path) -> int:
    """Return the bytes that a cgroup uses, excluding reclaimable page cache, or 0 if unknown."""
    usage = _read_integer(directory, "memory.current", "memory.usage_in_bytes") or 0
    tokens = _read_text(directory / "memory.stat").split()
    statistics = dict(zip(tokens[::2], tokens[1::2], strict=False))
    for name in ("active_file", "inactive_file"):  # In version 1, "total_" includes descendants.
        usage -= int(statistics.get(f"total_{name}", statistics.get(name, 0)))
    return max(usage, 0)


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors, in version 1 or 2."""
    for line in _read_text(PROCESS_CGROUP_FILE).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / ancestor for ancestor in (path, *path.parents))


def _read_integer(directory: Path, *file_names: str) -> int | None:
    """Return the integer in the first of `file_names` that holds one."""
    tokens = (token for name in file_names for token in _read_text(directory / name).split())
    return next((int(token) for token in tokens if token.isdigit()), None)


def _read_text(path: Path) -> str:
    """Return the text, or "" if `path` cannot be read, as on systems without cgroups."""
    try:
        return path.read_text()
    except OSError:
        return ""


def require_memory(byte_count: int, subject: str, advice: str, device: Any = None) -> None:
    """Raise `ValueError` if `byte_count` exceeds the free memory of `device`, or of the host."""
    statistics = (device and device.memory_stats()) or {}
    if statistics.get("bytes_limit"):
        free_bytes = statistics["bytes_limit"] - statistics.get("bytes_in_use", 0)
    else:
        free_bytes = get_free_memory()
    if byte_count > free_bytes:
        raise ValueError(
            f"{subject} would take {byte_count / 1e9:,.1f} GB, and {free_bytes / 1e9:,.1f} GB of "
            f"memory is free: {advice}"
        )


def get_instruction_set() -> str:
    """Return the CPU's newest SIMD extension, and XLA's target flags. Both affect rounding."""
    simd = cast(Any, np.show_config(mode="dicts"))["SIMD Extensions"]
    extensions = [*simd["baseline"], *simd.get("found", [])]
    flags = re.findall(r"--xla_[cg]pu\S*", os.environ.get("XLA_FLAGS", ""))
    return " ".join([*extensions[-1:], *sorted(flags)])


def has_avx512() -> bool:
    """Return whether the CPU supports AVX-512, and `XLA_FLAGS` does not disable it."""
    isa = get_instruction_set()
    return bool(re.search("AVX512|X86_V4", isa)) and not re.search("max_isa=(?!AVX512)", isa)
