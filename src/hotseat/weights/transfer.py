"""Transfers between host buffers and one device."""

import logging
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from hotseat.weights.host_copy import HostCopy, Segments
from hotseat.weights.host_storage import PinnedStorage, allocate_pageable, copy_segments, copy_to_file

log = logging.getLogger("hotseat")

SHARED_MEMORY_CHUNK_BYTES = 4 << 20  # what an upload adds to the resident set, beyond its destination
STAGING_BUFFER_COUNT = 4
STAGING_BUFFER_BYTES = 32 << 20


class DeviceEvent:
    """A point in a side stream. On a device without streams it has always been reached."""

    def synchronize(self) -> None:
        """Block the calling thread until then."""

    def delay_current_stream(self) -> None:
        """Order the model's next kernels after it, without blocking."""


class CudaEvent(DeviceEvent):
    def __init__(self, stream: Any, device: torch.device) -> None:
        self._event = stream.record_event()
        self._device = device

    def synchronize(self) -> None:
        self._event.synchronize()

    def delay_current_stream(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._event)


class DeviceTransfer:
    """Synchronous transfers, for a device that shares the host's memory."""

    alignment_bytes = 64
    total_device_bytes = 0  # of a device whose allocations fail when it is full; 0 for one that pages instead

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.supports_storage_slices = device.type in ("cpu", "cuda")  # a storage can start inside another
        self._warnings: set[str] = set()

    def get_misalignment_bytes(self, storage: torch.UntypedStorage) -> int:
        """Memory-mapped weights are misaligned, which changes a CPU kernel's rounding, so copies must be too."""
        is_on_cpu_device = self.device.type == "cpu" and storage.device == self.device
        return storage.data_ptr() % self.alignment_bytes if is_on_cpu_device else 0

    def create_host_copy(self, segments: Segments, size_bytes: int, existing: HostCopy | None = None) -> HostCopy:
        """Copy `segments` to the host, unless `existing`, a file with the same contents, is as good."""
        return existing or copy_to_file(segments, size_bytes, self.warn_once)

    def upload(self, host_copy: HostCopy, size_bytes: int, device_buffer: Tensor | None = None) -> Tensor:
        """Start copying to a new buffer, or to `device_buffer`, which no queued work may use. Return that buffer."""
        if device_buffer is None and self.device.type == "cpu":
            device_buffer = allocate_pageable(size_bytes)
        elif device_buffer is None:
            device_buffer = torch.empty(size_bytes, dtype=torch.uint8, device=self.device)
        for offset, chunk in host_copy.iterate_chunks(SHARED_MEMORY_CHUNK_BYTES):
            device_buffer[offset : offset + len(chunk)].copy_(chunk)
        return device_buffer

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        """Return a copy that is complete after `synchronize_checksum_stream`."""
        return tensor.to(self.device, copy=True)

    def use_checksum_stream(self) -> AbstractContextManager[Any]:
        """Order the block's work after the uploads started so far, without delaying later ones or any model."""
        return nullcontext()

    def delay_checksum_stream(self) -> None:
        """Order its next work after the kernels that the model has queued so far."""

    def record_event(self) -> DeviceEvent:
        """Return the end of the work started under `use_checksum_stream` so far."""
        return DeviceEvent()

    def start_download(self, flag: Tensor | bool) -> Tensor | bool:
        """Under `use_checksum_stream`, copy to the host. The result is valid once a later event has been reached."""
        return flag

    def is_capturing_graph(self) -> bool:
        return False

    def synchronize_checksum_stream(self) -> None:
        """Wait for the work started under `use_checksum_stream`."""

    def synchronize_device(self) -> None:
        """Wait for all queued work, including the user's."""

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            log.warning("%s", message)


class CudaTransfer(DeviceTransfer):
    """Asynchronous transfers on side streams: directly from pinned buffers, and through staging buffers otherwise."""

    alignment_bytes = 512  # as in torch's allocator: alignment selects the kernel, and kernels round differently

    def __init__(self, device: torch.device, max_pinned_bytes: int) -> None:
        super().__init__(device)
        properties = torch.cuda.get_device_properties(device)
        self.total_device_bytes = properties.total_memory
        self.pinned_storage = PinnedStorage(device, max_pinned_bytes, self.warn_once)
        self._shares_host_memory = properties.is_integrated
        self._staging_lock = threading.Lock()
        self._upload_stream: Any = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._checksum_stream: Any = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def create_host_copy(self, segments: Segments, size_bytes: int, existing: HostCopy | None = None) -> HostCopy:
        if self._shares_host_memory or (buffer := self.pinned_storage.allocate(size_bytes)) is None:
            return super().create_host_copy(segments, size_bytes, existing)
        return HostCopy({0: copy_segments(segments, buffer)})

    def upload(self, host_copy: HostCopy, size_bytes: int, device_buffer: Tensor | None = None) -> Tensor:
        with self._use_stream(self._upload_stream):
            if device_buffer is None:
                device_buffer = torch.empty(size_bytes, dtype=torch.uint8, device=self.device)
                # A view that outlives the lease can free the buffer while the user's kernels still read it.
                device_buffer.record_stream(torch.cuda.default_stream(self.device))
            if not host_copy.is_file_backed and self.pinned_storage.is_pinned(host_copy.segments[0]):
                device_buffer.copy_(host_copy.segments[0], non_blocking=True)
            else:
                self._copy_through_staging(host_copy, device_buffer)
        return device_buffer

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        with self.use_checksum_stream():  # the default stream may be busy with another model
            copy = super().copy_to_device(tensor)
        copy.record_stream(torch.cuda.default_stream(self.device))
        return copy

    def use_checksum_stream(self) -> AbstractContextManager[Any]:
        self._checksum_stream.wait_stream(self._upload_stream)
        return self._use_stream(self._checksum_stream)

    def delay_checksum_stream(self) -> None:
        self._checksum_stream.wait_stream(torch.cuda.current_stream(self.device))

    def record_event(self) -> DeviceEvent:
        return CudaEvent(self._checksum_stream, self.device)

    def start_download(self, flag: Tensor | bool) -> Tensor | bool:
        return flag.to("cpu", non_blocking=True) if isinstance(flag, Tensor) else flag

    def is_capturing_graph(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def synchronize_checksum_stream(self) -> None:
        self._checksum_stream.synchronize()

    def synchronize_device(self) -> None:
        torch.cuda.synchronize(self.device)

    def _copy_through_staging(self, host_copy: HostCopy, device_buffer: Tensor) -> None:
        with self._staging_lock:
            for offset, source in host_copy.iterate_chunks(STAGING_BUFFER_BYTES):
                chunk = slice(offset, offset + len(source))
                staging_buffer, copied_event = self._staging_ring[0]
                copied_event.synchronize()
                device_buffer[chunk].copy_(staging_buffer[: len(source)].copy_(source), non_blocking=True)
                copied_event.record()
                self._staging_ring.rotate()

    @contextmanager
    def _use_stream(self, stream: Any) -> Iterator[None]:
        # Leaving only the stream's context would select the thread's previous GPU, and so open a context on it.
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            yield

    @cached_property
    def _staging_ring(self) -> deque[tuple[Tensor, Any]]:
        buffers = (self.pinned_storage.allocate_pinned(STAGING_BUFFER_BYTES) for _ in range(STAGING_BUFFER_COUNT))
        return deque((buffer, torch.cuda.Event()) for buffer in buffers)  # type: ignore[no-untyped-call]
