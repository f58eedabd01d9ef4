"""Inspects this process's private file mappings. Only Linux exposes them; elsewhere none is found."""

import mmap
import os
from pathlib import Path
from typing import NamedTuple

_ENTRY_BYTES = 8  # of /proc/self/pagemap, for each page
_PRESENT, _SWAPPED, _FILE_PAGE = 0x80, 0x40, 0x20  # in the most significant byte of an entry
_UNMODIFIED_FLAGS = bytes(flags for flags in range(256) if flags & _FILE_PAGE or not flags & (_PRESENT | _SWAPPED))


class FileMapping(NamedTuple):
    start_address: int
    end_address: int
    file_offset: int
    inode: int
    path: str


def list_private_mappings() -> list[FileMapping]:
    """Return the writable copy-on-write mappings of files that still exist."""
    try:
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    except OSError:
        return []
    mappings = []
    for line in lines:
        if " rw-p " in line and " /" in line and not line.endswith(" (deleted)"):
            addresses, _, offset, _, inode, path = line.split(maxsplit=5)
            start, end = addresses.split("-")
            mappings.append(FileMapping(int(start, 16), int(end, 16), int(offset, 16), int(inode), path))
    return mappings


def has_modified_pages(address: int, size_bytes: int) -> bool | None:
    """Return whether this process has written to the range of a private file mapping, or None if that is unknown."""
    first_page = address // mmap.PAGESIZE
    table_bytes = ((address + size_bytes - 1) // mmap.PAGESIZE - first_page + 1) * _ENTRY_BYTES
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as file:
            entries = os.pread(file.fileno(), table_bytes, first_page * _ENTRY_BYTES)
    except OSError:
        return None
    if len(entries) < table_bytes:
        return None
    return bool(entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(None, _UNMODIFIED_FLAGS))
