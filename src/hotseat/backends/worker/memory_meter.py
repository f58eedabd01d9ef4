"""Measures, in a worker, the memory that its models and jobs hold."""

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from types import FrameType

import psutil

from hotseat.system.fork_server.runtime.imports import is_library
from hotseat.system.ram import measure_resident_memory

RESOLUTION_BYTES = 1 << 20  # a full measurement takes longer than a trivial load, so a smaller change skips it


class WorkerMemoryMeter:
    """Only differences between its measurements are meaningful.

    It excludes what importing libraries allocates, which belongs to no model. For that it is a meta path finder.
    """

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._statm_descriptor = os.open("/proc/self/statm", os.O_RDONLY) if sys.platform == "linux" else None
        self._library_bytes = self._measured_bytes = 0
        self._sample_at_measurement: tuple[int, int] | None = None
        self._bytes_at_last_import = self.sample_host_bytes()
        sys.meta_path.insert(0, self)

    def find_spec(self, *_: object, **__: object) -> None:
        current_bytes = self.sample_host_bytes()
        if _is_library_importing():
            self._library_bytes += current_bytes - self._bytes_at_last_import
        self._bytes_at_last_import = current_bytes

    def sample_host_bytes(self) -> int:
        """Return this process's anonymous memory, with its libraries. It is fast enough for every job."""
        resident_bytes, shared_bytes = self._read_resident_bytes()
        return resident_bytes - shared_bytes

    def measure_host_bytes(self) -> int:
        """Return the RAM of this process and its children, without the page cache and the allocator's free blocks."""
        children = self._process.children(recursive=True) if may_have_children() else []
        if children or not self._is_measurement_current():
            with suppress(AttributeError, OSError, TypeError):  # only glibc has it
                ctypes.CDLL(None).malloc_trim(0)
            self._measured_bytes = measure_resident_memory([self._process, *children]).private_bytes
            self._measured_bytes -= self._library_bytes
            self._sample_at_measurement = None if children else self._read_resident_bytes()
        return self._measured_bytes

    def _is_measurement_current(self) -> bool:
        if not self._sample_at_measurement:
            return False
        pairs = zip(self._read_resident_bytes(), self._sample_at_measurement, strict=True)
        return all(abs(current - previous) < RESOLUTION_BYTES for current, previous in pairs)

    def _read_resident_bytes(self) -> tuple[int, int]:
        """Return the resident size, and the part of it that is mapped files or shared memory."""
        if self._statm_descriptor is None:
            return self._process.memory_info().rss, 0
        _, resident_pages, shared_pages, *_ = os.pread(self._statm_descriptor, 256, 0).split()
        return int(resident_pages) * mmap.PAGESIZE, int(shared_pages) * mmap.PAGESIZE


def get_gpu_tensor_bytes() -> int:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return sum(map(cuda.memory_allocated, range(cuda.device_count()))) if cuda and cuda.is_initialized() else 0


def _is_library_importing() -> bool:
    """Return whether the innermost module whose top-level code is running is a library."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    spec = frame and frame.f_globals.get("__name__") != "__main__" and frame.f_globals.get("__spec__")
    return bool(spec and is_library(spec))


def may_have_children() -> bool:
    """Listing the children reads the status of every process on the machine."""
    if sys.platform == "linux":
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return False
    return True
