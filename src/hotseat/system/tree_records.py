"""Records process trees on disk, so that a later run stops those whose owner was killed together with its watchdog."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from hotseat.system.process_tree import TAG_PREFIX, ProcessTree

_TAG_PATTERN = f"{TAG_PREFIX}*"


class _TreeRecord(msgspec.Struct):
    owner_pid: int
    owner_start_s: float
    root_pid: int
    stop_argv: Sequence[str]


class TreeRecordStore:
    """One file for each tree, named by its tag. A directory that cannot be written only disables the records."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def add_record(self, tag: str, root_pid: int, stop_argv: Sequence[str]) -> None:
        with suppress(OSError):
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            path = self._directory / tag
            path.touch(0o600)  # `stop_argv` may contain a secret
            record = _TreeRecord(os.getpid(), _get_start_s(psutil.Process()), root_pid, stop_argv)
            path.write_bytes(msgspec.json.encode(record))

    def remove_record(self, tag: str) -> None:
        with suppress(OSError):
            (self._directory / tag).unlink()

    def stop_orphaned_trees(self) -> None:
        """Return once every recorded tree whose owner has died is stopped."""
        with ThreadPoolExecutor() as executor:
            executor.map(self._stop_if_orphaned, list(self._directory.glob(_TAG_PATTERN)))

    def _stop_if_orphaned(self, path: Path) -> None:
        with suppress(OSError, msgspec.DecodeError):
            # Another user's record could name any command.
            if hasattr(os, "getuid") and path.stat().st_uid != os.getuid():
                return
            record = msgspec.json.decode(path.read_bytes(), type=_TreeRecord)
            if _is_owner_running(record):
                return
            # Process ids may have been reused, so only the tag identifies the tree.
            tree = ProcessTree(path.name)
            if processes := {process.pid: process for process in tree.list_processes()}:
                stop_argv: Sequence[str] = ()
                env = None
                if root := processes.get(record.root_pid):
                    tree.set_root(root.pid)
                    with suppress(psutil.Error):
                        stop_argv, env = record.stop_argv, root.environ()
                tree.stop_orphans(stop_argv, env)
            path.unlink()


def _is_owner_running(record: _TreeRecord) -> bool:
    try:
        owner = psutil.Process(record.owner_pid)
        return abs(_get_start_s(owner) - record.owner_start_s) < 2 and owner.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _get_start_s(process: psutil.Process) -> float:
    """Return a start time that does not change when the clock is set. Linux derives it from the boot time."""
    return float(process.create_time() - (psutil.boot_time() if sys.platform == "linux" else 0))
