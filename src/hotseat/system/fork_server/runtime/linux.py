"""The Linux system calls that give a forked process the parent and the /proc entries of an executed one."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

_PR_SET_NAME = 15
_PR_SET_MM = 35
_PR_SET_MM_MAP = 14
_PR_SET_CHILD_SUBREAPER = 36
_PR_GET_CHILD_SUBREAPER = 37
# The numbers of startcode, endcode, start_data, end_data, start_brk and startstack in proc_pid_stat(5).
_STAT_FIELD_NUMBERS = (26, 27, 45, 46, 47, 28)
_UNCHANGED_EXECUTABLE = 0xFFFFFFFF


@contextmanager
def adopt_orphans() -> Iterator[None]:
    """In this block, a descendant whose parent exits becomes a child of this process, and remains one."""
    was_subreaper = ctypes.c_int()
    _call_prctl(_PR_GET_CHILD_SUBREAPER, ctypes.addressof(was_subreaper))
    if _call_prctl(_PR_SET_CHILD_SUBREAPER, 1):
        raise OSError("the kernel does not support PR_SET_CHILD_SUBREAPER")
    try:
        yield
    finally:
        _call_prctl(_PR_SET_CHILD_SUBREAPER, was_subreaper.value)


def set_process_title(name: str, argv: Sequence[str]) -> None:
    """Show `name`, `argv` and `os.environ` in /proc. A kernel without PR_SET_MM_MAP changes only the name."""
    name_buffer = ctypes.create_string_buffer(os.fsencode(name))
    _call_prctl(_PR_SET_NAME, ctypes.addressof(name_buffer))

    arguments = b"".join(os.fsencode(argument) + b"\0" for argument in argv)
    contents = arguments + b"".join(b"%s=%s\0" % item for item in os.environb.items())
    libc = ctypes.CDLL(None)
    libc.malloc.restype = libc.sbrk.restype = ctypes.c_void_p
    start = libc.malloc(ctypes.c_size_t(len(contents)))  # never freed, since the kernel reads it until the exit
    ctypes.memmove(start, contents, len(contents))
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    *segments, stack_start = (int(fields[number - 3]) for number in _STAT_FIELD_NUMBERS)
    memory_map = ctypes.create_string_buffer(struct.calcsize("=12Q2I"))
    ranges = (start, start + len(arguments), start + len(arguments), start + len(contents))
    heap_end = libc.sbrk(ctypes.c_ssize_t(0))
    struct.pack_into("=12Q2I", memory_map, 0, *segments, heap_end, stack_start, *ranges, 0, 0, _UNCHANGED_EXECUTABLE)
    _call_prctl(_PR_SET_MM, _PR_SET_MM_MAP, ctypes.addressof(memory_map), len(memory_map))


def redirect_to_memory_file(descriptor: int) -> None:
    # Portable builds of Python lack `os.memfd_create`.
    file_descriptor = ctypes.CDLL(None).memfd_create(b"output", 0)
    os.dup2(file_descriptor, descriptor)
    os.close(file_descriptor)


def _call_prctl(option: int, *arguments: int) -> int:
    padded_arguments = (*arguments, 0, 0, 0, 0)[:4]
    return int(ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, padded_arguments)))
