"""Allocates the host buffers that hold offloaded weights."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from hotseat.system.huge_pages import allocate_buffer
from hotseat.system.temp_files import create_backing_file, page_out_mapping
from hotseat.units import format_size
from hotseat.weights.host_copy import HostCopy, Segments

FILE_CHUNK_BYTES = 8 << 20  # what writing a file adds to the resident set


def allocate_pageable(size_bytes: int) -> Tensor:
    """Allocate a mapping that returns to the system as soon as it is dropped, which malloc does not guarantee."""
    return torch.frombuffer(allocate_buffer(size_bytes), dtype=torch.uint8)


def copy_segments(segments: Segments, buffer: Tensor) -> Tensor:
    for offset, segment in segments.items():
        buffer[offset : offset + len(segment)].copy_(segment)
    return buffer


def copy_to_file(segments: Segments, size_bytes: int, warn_once: Callable[[str], None]) -> HostCopy:
    """Copy to an unlinked temporary file, or to RAM if the disk is full."""
    try:
        with create_backing_file(size_bytes) as path:
            map_file = partial(torch.from_file, path, size=size_bytes, dtype=torch.uint8, device="cpu")
            contents = map_file(shared=True)
            for offset, chunk in HostCopy(segments).iterate_chunks(FILE_CHUNK_BYTES):
                destination = contents[offset : offset + len(chunk)].copy_(chunk)
                page_out_mapping(destination.data_ptr(), len(destination))  # a shared mapping keeps its changes
            return HostCopy({0: map_file(shared=False)}, is_file_backed=True)
    except OSError as error:
        warn_once(f"Offloaded weights stay in RAM: {error.strerror}. Set TMPDIR to a disk with free space.")
        return HostCopy({0: copy_segments(segments, allocate_pageable(size_bytes))})


class PinnedStorage:
    """Page-locks buffers with `cudaHostRegister`, as torch's pinned allocator rounds sizes up to a power of two."""

    def __init__(self, device: torch.device, max_pinned_bytes: int, warn_once: Callable[[str], None]) -> None:
        self.pinned_bytes_by_address: dict[int, int] = {}
        self._device = device
        self._max_pinned_bytes = max_pinned_bytes
        self._warn_once = warn_once
        self._lock = threading.Lock()
        self._cuda_runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]

    def allocate(self, size_bytes: int) -> Tensor | None:
        """Return a pinned buffer, or None beyond the limit or if the driver refuses."""
        with self._lock:
            # A copy, because a finalizer may delete an entry during the sum.
            if sum(self.pinned_bytes_by_address.copy().values()) + size_bytes <= self._max_pinned_bytes:
                buffer = self.allocate_pinned(size_bytes)
                return buffer if self.is_pinned(buffer) else None
        self._warn_once(
            f"Weights beyond the first {format_size(self._max_pinned_bytes)} are kept on disk, to stay within "
            "the RAM budget, and will load more slowly."
        )
        return None

    def allocate_pinned(self, size_bytes: int) -> Tensor:
        """Return a pinned buffer regardless of the limit, or a pageable one if the driver refuses."""
        mapping = allocate_buffer(size_bytes)
        view = memoryview(mapping)  # alive as long as any tensor refers to the buffer
        buffer = torch.frombuffer(view, dtype=torch.uint8).zero_()  # faults the pages in on all cores; CUDA uses one
        with torch.cuda.device(self._device):
            error_code = self._cuda_runtime.cudaHostRegister(buffer.data_ptr(), size_bytes, 0)
        if int(error_code):
            # CUDA reports the error again at this thread's next launch, which must not be the user's.
            with suppress(RuntimeError):
                torch.ones(1, device=self._device)
            cause = self._cuda_runtime.cudaGetErrorString(error_code)
            self._warn_once(f"Weights will load more slowly, because page-locking them was refused: {cause}.")
        else:
            self.pinned_bytes_by_address[buffer.data_ptr()] = size_bytes
            weakref.finalize(view, self._unpin, buffer.data_ptr(), mapping).atexit = False
        return buffer

    def is_pinned(self, buffer: Tensor) -> bool:
        return buffer.data_ptr() in self.pinned_bytes_by_address

    def _unpin(self, address: int, mapping: object) -> None:
        """`mapping` is kept alive until now: unmapping it while it is registered would break a later allocation."""
        del self.pinned_bytes_by_address[address]
        with torch.cuda.device(self._device):
            self._cuda_runtime.cudaHostUnregister(address)
