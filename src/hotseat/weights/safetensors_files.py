"""Finds weights that are unmodified bytes of a memory-mapped safetensors file, which can serve as their host copy."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage

from hotseat.system.file_mappings import FileMapping, has_modified_pages, list_private_mappings

_HEADER_OFFSET = 8  # the JSON header follows its length


class SafetensorsFile:
    """A separate mapping of the file, which the tensors of the user's own mapping cannot modify."""

    def __init__(self, path: str, status: os.stat_result) -> None:
        self.path = path
        self.contents = torch.from_file(path, shared=False, size=status.st_size, dtype=torch.uint8, device="cpu")
        self._status = status

    def is_overwritten(self) -> bool:
        """A file that was deleted or replaced by a rename stays intact for as long as it is mapped."""
        try:
            status = Path(self.path).stat()
        except OSError:
            return False
        has_changed = (status.st_mtime_ns, status.st_size) != (self._status.st_mtime_ns, self._status.st_size)
        return has_changed and os.path.samestat(status, self._status)


class SafetensorsLocator:
    """Lives for the packing of one model."""

    def __init__(self) -> None:
        self._files_by_path: dict[str, SafetensorsFile | None] = {}

    def locate_storage(self, storage: UntypedStorage) -> tuple[SafetensorsFile, Tensor] | None:
        """Return the file that has the storage's contents, and those bytes of it."""
        address, size_bytes = storage.data_ptr(), storage.nbytes()
        if storage.device.type != "cpu" or storage.resizable():
            return None
        for mapping in self._mappings:
            if mapping.start_address <= address <= mapping.end_address - size_bytes:
                if mapping.path not in self._files_by_path:
                    self._files_by_path[mapping.path] = _open_file(mapping)
                if (file := self._files_by_path[mapping.path]) and has_modified_pages(address, size_bytes) is False:
                    offset = mapping.file_offset + address - mapping.start_address
                    return file, file.contents[offset : offset + size_bytes]
        return None

    @cached_property
    def _mappings(self) -> list[FileMapping]:
        return list_private_mappings()


def _open_file(mapping: FileMapping) -> SafetensorsFile | None:
    """Check the contents, since files in the Hugging Face cache have no extension."""
    try:
        with Path(mapping.path).open("rb") as file:
            status, prefix = os.fstat(file.fileno()), file.read(_HEADER_OFFSET + 2)
        is_safetensors = status.st_ino == mapping.inode and prefix[_HEADER_OFFSET:] == b'{"'
        return SafetensorsFile(mapping.path, status) if is_safetensors else None
    except (OSError, RuntimeError):
        return None
