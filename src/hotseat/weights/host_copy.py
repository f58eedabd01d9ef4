"""The bytes of one block on the host."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

from hotseat.system.file_mappings import has_modified_pages
from hotseat.system.temp_files import page_out_mapping
from hotseat.weights.safetensors_files import SafetensorsFile

type Segments = Mapping[int, Tensor]  # bytes, by their offset in a block


class HostCopy:
    """One buffer, or one segment of a safetensors file for each storage.

    A file is mapped copy-on-write, so a write never reaches the file or the other side of a fork.
    """

    def __init__(
        self, segments: Segments, is_file_backed: bool = False, source_files: Collection[SafetensorsFile] = ()
    ) -> None:
        self.segments = segments
        self.is_file_backed = is_file_backed
        self.source_files = source_files
        self._slices = StorageSlices()

    def slice_storage(self, offset: int, size_bytes: int) -> UntypedStorage:
        start = offset if offset in self.segments else 0
        return self._slices.get_slice(self.segments[start], offset - start, size_bytes)

    def take_slices(self) -> StorageSlices:
        """Return the slices created so far, which `is_referenced` then ignores."""
        slices, self._slices = self._slices, StorageSlices()
        return slices

    def is_referenced(self) -> bool:
        """Return whether a tensor views this copy."""
        return self._slices.is_any_alive()

    def has_private_pages(self) -> bool:
        """Return whether part of a file-backed copy has moved to RAM, because it was written to."""
        segments = self.segments.values() if self.is_file_backed else ()
        return any(has_modified_pages(segment.data_ptr(), len(segment)) for segment in segments)

    def find_overwritten_path(self) -> str | None:
        return next((file.path for file in self.source_files if file.is_overwritten()), None)

    def iterate_chunks(self, chunk_bytes: int) -> Iterator[tuple[int, Tensor]]:
        """Yield each offset and its bytes. A file's chunk leaves RAM again as soon as it has been read."""
        droppable = []
        for offset, segment in self.segments.items():
            if is_droppable := self.is_file_backed and has_modified_pages(segment.data_ptr(), len(segment)) is False:
                droppable.append(segment)
            for start in range(0, len(segment), chunk_bytes):
                chunk = segment[start : start + chunk_bytes]
                yield offset + start, chunk
                if is_droppable:
                    page_out_mapping(chunk.data_ptr(), len(chunk))
        for segment in droppable:  # a page fault maps the neighboring pages too
            page_out_mapping(segment.data_ptr(), len(segment))


class StorageSlices:
    """Creates storages inside buffers, and tracks whether any of them is still in use."""

    def __init__(self) -> None:
        self._references: dict[int, Any] = {}  # by address

    def get_slice(self, buffer: Tensor, offset: int, size_bytes: int) -> UntypedStorage:
        """Return the storage that is still in use at that address, if any, so that its tensors stay tied."""
        address, storage = buffer.data_ptr() + offset, None
        if reference := self._references.get(address):
            storage = UntypedStorage._new_with_weak_ptr(reference.cdata)
        if storage is None or storage.data_ptr() != address:
            start = int(buffer.storage_offset()) + offset
            storage = buffer.untyped_storage()[start : start + size_bytes]
            self._references[address] = StorageWeakRef(storage)  # type: ignore[no-untyped-call]
        return storage

    def is_any_alive(self) -> bool:
        self._references = {address: each for address, each in self._references.items() if not each.expired()}
        return bool(self._references)
