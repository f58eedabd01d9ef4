"""Prefetches the weight files of waiting models into the page cache."""

import asyncio
import threading
from contextlib import suppress
from pathlib import Path

from hotseat.backends.server.threads import run_in_thread
from hotseat.config import ServerConfig
from hotseat.formats.command_line import CommandLine
from hotseat.system.page_cache import prefetch_file
from hotseat.system.ram import get_host_ram


class WeightPrefetcher:
    def __init__(self) -> None:
        self._disk_lock = asyncio.Lock()  # one model at a time, so that the first to wait is the first to be cached
        self._prefetched_bytes = 0

    async def prefetch_weights(self, server: ServerConfig, mapped_bytes: int) -> None:
        """Run until cancelled. Do nothing if it would evict running models' `mapped_bytes`, or another prefetch."""
        cancelled, claimed_bytes = threading.Event(), 0
        try:
            async with self._disk_lock:
                file_sizes, ram = await run_in_thread(_get_file_sizes, server), get_host_ram()
                if sum(file_sizes.values()) > ram.total_bytes - ram.used_bytes - mapped_bytes - self._prefetched_bytes:
                    return
                claimed_bytes = sum(file_sizes.values())
                self._prefetched_bytes += claimed_bytes
                for path in file_sizes:
                    with suppress(OSError):
                        await run_in_thread(prefetch_file, path, lambda: not cancelled.is_set())
            await asyncio.Future()
        finally:
            cancelled.set()
            self._prefetched_bytes -= claimed_bytes


def _get_file_sizes(server: ServerConfig) -> dict[Path, int]:
    with suppress(OSError):
        return {path: path.stat().st_size for path in CommandLine(server.argv, server.env).list_weight_files()}
    return {}
