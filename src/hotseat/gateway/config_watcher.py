"""Detects changes to the configuration files."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path

POLL_INTERVAL_S = 0.5


class ConfigWatcher:
    """Construct it before the files are read, so that it detects a save during start-up.

    It polls, because only `stat` behaves the same for replaced symlinks, atomic renames, bind mounts and network
    file systems.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = list(paths)
        self._initial_fingerprint = _compute_fingerprint(self._paths)

    async def watch_files(self, on_change: Callable[[], Awaitable[None]]) -> None:
        """Call `on_change` once a change has been stable for one interval, so that no partly written file is read."""
        applied = previous = self._initial_fingerprint
        while True:
            await asyncio.sleep(POLL_INTERVAL_S)
            current = await asyncio.to_thread(_compute_fingerprint, self._paths)
            if current == previous != applied:
                applied = current
                await on_change()
            previous = current


def _compute_fingerprint(paths: Iterable[Path]) -> set[tuple[Path, int, int, int]]:
    fingerprint = set()
    for path in paths:
        with suppress(OSError):
            for file in path.iterdir() if path.is_dir() else [path]:
                with suppress(OSError):
                    stat = file.stat()
                    fingerprint.add((file, stat.st_ino, stat.st_mtime_ns, stat.st_size))
    return fingerprint
