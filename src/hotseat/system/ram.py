"""Measures host RAM, and the resident memory of processes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


class HostRam(NamedTuple):
    total_bytes: int
    used_bytes: int  # excludes the page cache


class ResidentMemory(NamedTuple):
    total_bytes: int  # includes mapped files
    private_bytes: int  # excludes the page cache


class _CgroupFiles(NamedTuple):
    limit_path: Path
    usage_path: Path
    stat_path: Path
    page_cache_keys: tuple[str, ...]


def get_host_ram() -> HostRam:
    """Return the machine's RAM, capped by the cgroup limits of this process's container or service."""
    machine_memory = psutil.virtual_memory()
    total_bytes, available_bytes = machine_memory.total, machine_memory.available
    for cgroup in _find_memory_cgroups(CGROUP_MEMBERSHIP_PATH, CGROUP_ROOT):
        with suppress(OSError, ValueError):  # an unlimited cgroup reads "max"
            limit_bytes = int(cgroup.limit_path.read_text())
            if limit_bytes < machine_memory.total:
                stats = dict(line.split() for line in cgroup.stat_path.read_text().splitlines())
                page_cache_bytes = sum(int(stats.get(key, 0)) for key in cgroup.page_cache_keys)
                used_bytes = int(cgroup.usage_path.read_text()) - page_cache_bytes
                total_bytes = min(total_bytes, limit_bytes)
                available_bytes = min(available_bytes, max(0, limit_bytes - used_bytes))
    return HostRam(total_bytes, max(0, total_bytes - available_bytes))


def measure_resident_memory(processes: Sequence[psutil.Process]) -> ResidentMemory:
    """Return the sum for `processes`. Pages that forked workers share with the largest process count once."""
    samples = []
    for process in processes:
        with suppress(psutil.Error):
            rss_bytes = process.memory_info().rss
            samples.append((rss_bytes, max(0, rss_bytes - _read_mapped_file_bytes(process.pid)), process))
    samples.sort(key=lambda sample: sample[0], reverse=True)
    total_bytes = private_bytes = 0
    for index, (process_bytes, process_private_bytes, process) in enumerate(samples):
        if index:  # reading the USS walks the page tables, so it is skipped for the largest process
            with suppress(psutil.Error):
                process_bytes = process.memory_full_info().uss
        total_bytes += process_bytes
        private_bytes += min(process_bytes, process_private_bytes)
    return ResidentMemory(total_bytes, private_bytes)


def get_oom_kill_count() -> int:
    """Return the number of OOM kills since boot, or 0 if the kernel does not report it."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/vmstat").read_text().split("oom_kill ")[1].split()[0])
    return 0


def _read_mapped_file_bytes(pid: int) -> int:
    """Return RssFile. psutil adds it to shared memory, which is not reclaimable and holds CUDA's pinned buffers."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_bytes().split(b"\nRssFile:")[1].split()[0]) << 10
    return 0


@cache
def _find_memory_cgroups(membership_path: Path, root: Path) -> list[_CgroupFiles]:
    if not membership_path.exists():
        return []
    return [cgroup for cgroup in _iterate_cgroup_hierarchy(membership_path, root) if cgroup.limit_path.exists()]


def _iterate_cgroup_hierarchy(membership_path: Path, root: Path) -> Iterator[_CgroupFiles]:
    """Yield this process's cgroup and its ancestors. In a container, only the last few exist."""
    for line in membership_path.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        cgroup_path = PurePosixPath(name.lstrip("/"))
        for ancestor in (cgroup_path, *cgroup_path.parents):
            if not controllers:  # cgroup v2
                directory = root / ancestor
                for limit_name in ("memory.max", "memory.high"):
                    yield _CgroupFiles(
                        directory / limit_name,
                        directory / "memory.current",
                        directory / "memory.stat",
                        ("active_file", "inactive_file"),
                    )
            elif "memory" in controllers.split(","):
                directory = root / "memory" / ancestor
                yield _CgroupFiles(
                    directory / "memory.limit_in_bytes",
                    directory / "memory.usage_in_bytes",
                    directory / "memory.stat",
                    ("total_active_file", "total_inactive_file"),
                )
