"""Temporary files and directories on disk, for data that should not stay in RAM."""

import ctypes
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

DIRECTORY_PREFIX = "hotseat-folder-"  # fixed, so that the stale directories of every release are found

if sys.platform == "linux":
    _LIBC = ctypes.CDLL(None)


@contextmanager
def create_backing_file(size_bytes: int) -> Iterator[str]:
    """Yield the path of a private file to map. It is unlinked after the block, and freed when it is unmapped."""
    descriptor, path = tempfile.mkstemp(prefix="hotseat-", dir=_get_disk_temp_directory())
    try:
        with os.fdopen(descriptor, "wb") as file:
            # A full disk must raise here. During a write to the mapping it would kill the process.
            if sys.platform == "linux":
                os.posix_fallocate(descriptor, 0, size_bytes)
            else:
                file.write(bytes(size_bytes))
        yield path
    finally:
        with suppress(PermissionError):  # Windows cannot unlink a mapped file
            Path(path).unlink()


def create_temp_directory() -> Path:
    """Create a directory that only this user can read, and remove stale ones from before the last boot."""
    directory = Path(tempfile.mkdtemp(prefix=DIRECTORY_PREFIX, dir=_get_disk_temp_directory()))
    for sibling in directory.parent.glob(f"{DIRECTORY_PREFIX}*"):
        with suppress(OSError):
            if sibling != directory and sibling.lstat().st_mtime < psutil.boot_time():
                shutil.rmtree(sibling)
    return directory


def page_out_mapping(address: int, size_bytes: int) -> None:
    """Remove the whole pages in a range of a file mapping from the resident set. Private changes to them are lost."""
    start, end = address + -address % mmap.PAGESIZE, (address + size_bytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and start < end:
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _get_disk_temp_directory() -> str | None:
    """Prefer /var/tmp, because /tmp is often a tmpfs. None: the default of `tempfile`."""
    return "/var/tmp" if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK) else None
