"""Prefetches files into the page cache."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

CHUNK_BYTES = 32 << 20


def prefetch_file(path: Path, should_continue: Callable[[], bool]) -> None:
    """Read `path` to its end, or until `should_continue` returns False."""
    with path.open("rb", buffering=0) as file, Path(os.devnull).open("wb") as null_device:
        if sys.platform == "linux":
            # sendfile copies no data here, so a file that is already cached costs almost no time.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            while should_continue() and os.sendfile(null_device.fileno(), file.fileno(), None, CHUNK_BYTES):
                pass
        else:
            while should_continue() and file.read(CHUNK_BYTES):
                pass
