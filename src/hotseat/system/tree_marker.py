"""Marks a process tree with a value that a daemon keeps when it forks, leaves its session and clears its environment.

The marker is the soft `RLIMIT_LOCKS`: every child inherits it, and Linux has not enforced it since 2.4.25. Unlike a
cgroup it needs no privilege, and unlike a subreaper it outlives the tree's root. Other systems have no marker.
"""

import hashlib
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_spawn_lock = threading.Lock()


def compute_marker(tag: str) -> int:
    return int.from_bytes(hashlib.blake2b(tag.encode(), digest_size=7).digest())


def read_marker(pid: int) -> int | None:
    if sys.platform == "linux":
        with suppress(psutil.Error, OSError):
            return int(psutil.Process(pid).rlimit(psutil.RLIMIT_LOCKS)[0])
    return None


def write_marker(pid: int, marker: int | None) -> None:
    """Do nothing if `marker` is None or exceeds the hard limit."""
    if sys.platform == "linux" and marker is not None:
        with suppress(psutil.Error, OSError, ValueError):
            process = psutil.Process(pid)
            process.rlimit(psutil.RLIMIT_LOCKS, (marker, process.rlimit(psutil.RLIMIT_LOCKS)[1]))


@contextmanager
def mark_spawned_process(marker: int) -> Iterator[set[int]]:
    """Let the child that this block spawns inherit `marker`. Add its process id to the yielded set.

    Marking it after the spawn would miss a daemon that it forks at once.
    """
    own_pid = os.getpid()
    with _spawn_lock:
        own_marker, known_pids = read_marker(own_pid), set(psutil.pids())
        write_marker(own_pid, marker)
        try:
            yield known_pids
        finally:
            write_marker(own_pid, own_marker)
            # The limit is per process, so a child that another thread spawned meanwhile has inherited it too.
            for pid in set(psutil.pids()) - known_pids:
                with suppress(psutil.Error):
                    if read_marker(pid) == marker and psutil.Process(pid).ppid() == own_pid:
                        write_marker(pid, own_marker)


def _reset_lock_after_fork() -> None:
    global _spawn_lock
    _spawn_lock = threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_lock_after_fork)
