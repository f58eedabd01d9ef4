"""Packs storages into blocks. A block always has a host copy, and has a device buffer while it is resident."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, UntypedStorage

from hotseat.errors import Error
from hotseat.weights.host_copy import HostCopy, StorageSlices
from hotseat.weights.host_storage import copy_segments
from hotseat.weights.safetensors_files import SafetensorsLocator
from hotseat.weights.transfer import DeviceTransfer

# Enough blocks that a partial offload wastes little, and few enough that each transfer is large.
BLOCKS_PER_MODEL = 40
MIN_BLOCK_BYTES = 64 << 10
MAX_BLOCK_BYTES = 256 << 20
# A prime, so that checksum rows never align with the rows of a weight matrix.
CHECKSUM_ROW_WORDS = 4093


@dataclass(eq=False, slots=True)
class StorageRegion[Owner: Hashable]:
    """One storage and the tensors that view it. They move together, which preserves ties and layouts."""

    storage: UntypedStorage
    size_bytes: int
    tensors_by_owner: dict[Owner, list[Tensor]] = field(default_factory=dict)
    block: WeightBlock[Owner] | None = None
    address: int = 0  # of `storage` when it was set
    is_resizable: bool = False  # it has its own allocation instead of a block, since a slice of one cannot grow

    @property
    def has_left_block(self) -> bool:
        """`share_memory_()`, which multiprocessing's pickler calls, gives a storage other memory in place."""
        if self.block is None or (self.block.is_streamed and not self.block.is_on_device):  # no write can reach it
            return False
        return self.storage.data_ptr() != self.address

    def view_bytes(self) -> Tensor:
        view = torch.empty(0, dtype=torch.uint8, device=self.storage.device)
        return view.set_(self.storage, 0, (self.size_bytes,), (1,))

    def copy_storage(self, device: torch.device, transfer: DeviceTransfer) -> UntypedStorage:
        """Return a copy in ordinary memory."""
        offset = transfer.get_misalignment_bytes(self.storage) if self.size_bytes else 0
        if device.type == "cpu":
            memory = torch.empty(offset + self.size_bytes, dtype=torch.uint8, device=device)
            memory[offset:].copy_(self.view_bytes())
        else:
            memory = transfer.copy_to_device(self.view_bytes())
        return memory.untyped_storage()[offset:] if offset else memory.untyped_storage()

    def set_storage(self, storage: UntypedStorage, views: Iterable[Tensor] = ()) -> list[Tensor]:
        """Move and return the tensors and `views`, except those that have been given other data since the inspection.

        Each tensor keeps its identity, as optimizers, hooks and compiled code require.
        """
        moved = []
        for tensors in (*self.tensors_by_owner.values(), views):
            for tensor in tensors:
                if tensor.untyped_storage() is self.storage:
                    moved.append(tensor)
                    if tensor.is_inference():
                        with torch.inference_mode():
                            _set_tensor_storage(tensor, storage)
                    else:
                        _set_tensor_storage(tensor, storage)
        self.storage, self.address = storage, storage.data_ptr()
        return moved


class WeightBlock[Owner: Hashable]:
    def __init__(
        self, regions: list[StorageRegion[Owner]], transfer: DeviceTransfer, locator: SafetensorsLocator
    ) -> None:
        """Give the regions a host copy."""
        self.offsets_by_region: dict[StorageRegion[Owner], int] = {}
        end = 0
        for region in regions:
            end += -end % transfer.alignment_bytes + transfer.get_misalignment_bytes(region.storage)
            self.offsets_by_region[region] = end
            end += region.size_bytes
        self.size_bytes = sum(region.size_bytes for region in regions)
        self.buffer_bytes = end + 8 - end % 8  # the checksum reads whole 64-bit words
        self.device_buffer: Tensor | None = None
        self.device_slices = StorageSlices()
        self.is_on_device = False  # where its tensors are
        self.is_streamed = False  # only its streamer may move it
        self._upload_checksum: Tensor | None = None
        self._transfer = transfer
        segments = {offset: region.view_bytes() for region, offset in self.offsets_by_region.items()}
        self.host_copy = transfer.create_host_copy(segments, self.buffer_bytes, self._find_file_copy(locator))

    def get_owners(self) -> frozenset[Owner]:
        return frozenset().union(*[region.tensors_by_owner for region in self.offsets_by_region])

    def get_unused_bytes(self) -> int:
        return sum(region.size_bytes for region in self.offsets_by_region if not region.tensors_by_owner)

    def needs_repacking(self) -> bool:
        """Return whether a region is no longer used, or the regions no longer have the same owners."""
        owners = self.get_owners()
        return not owners or any(len(region.tensors_by_owner) != len(owners) for region in self.offsets_by_region)

    def upload(self, reusable_buffer: Tensor | None = None) -> None:
        if self.device_buffer is None:
            self.check_source_files()
            self.device_buffer = self._transfer.upload(self.host_copy, self.buffer_bytes, reusable_buffer)
            with self._transfer.use_checksum_stream():
                self._upload_checksum = compute_checksum(self.device_buffer)

    def is_dirty(self) -> Tensor | bool:
        """Return whether the device buffer has changed since its upload.

        Call it under `use_checksum_stream`, and read the result only after `synchronize_checksum_stream`.
        """
        if self.device_buffer is None or self._upload_checksum is None:  # there was no memory for a checksum
            return True
        if self.host_copy.find_overwritten_path():
            return True
        try:
            return (compute_checksum(self.device_buffer) != self._upload_checksum).any()
        except torch.cuda.OutOfMemoryError:  # eviction must work on a full device
            return True

    def check_source_files(self) -> None:
        if self.device_buffer is None and (path := self.host_copy.find_overwritten_path()):
            raise Error(
                f"{path} was overwritten in place while offloaded weights were mapped from it. Remove the model and "
                "add it again. To update a checkpoint that is in use, write a new file and rename it."
            )

    def isolate_host_copy(self) -> None:
        """Replace the host copy if it was written to, or if a tensor still views it and so could write to it."""
        if self.host_copy.is_referenced() or self.host_copy.has_private_pages():
            self.replace_host_copy()

    def replace_host_copy(self) -> None:
        self._transfer.synchronize_checksum_stream()  # an upload may still be reading the old one
        self.host_copy = self._transfer.create_host_copy(self.host_copy.segments, self.buffer_bytes)

    def write_back(self) -> None:
        """Only a buffer in RAM that nothing else refers to is written in place."""
        assert self.device_buffer is not None
        with self._transfer.use_checksum_stream():
            if self.host_copy.is_file_backed or self.host_copy.is_referenced():
                self.host_copy = self._transfer.create_host_copy({0: self.device_buffer}, self.buffer_bytes)
            else:
                copy_segments({0: self.device_buffer}, self.host_copy.segments[0])

    def drop_device_buffer(self) -> None:
        self.device_buffer = self._upload_checksum = None

    def slice_storages(self, is_on_device: bool) -> Iterator[tuple[StorageRegion[Owner], UntypedStorage]]:
        """Yield a separate storage for each region, so that torch.save and torch.compile see no aliasing."""
        for region, offset in self.offsets_by_region.items():
            if not is_on_device:
                yield region, self.host_copy.slice_storage(offset, region.size_bytes)
                continue
            assert self.device_buffer is not None
            if self._transfer.supports_storage_slices:
                yield region, self.device_slices.get_slice(self.device_buffer, offset, region.size_bytes)
            else:
                yield region, self.device_buffer.untyped_storage()

    def _find_file_copy(self, locator: SafetensorsLocator) -> HostCopy | None:
        segments, files = {}, set()
        for region, offset in self.offsets_by_region.items():
            if not (location := locator.locate_storage(region.storage)):
                return None
            file, segments[offset] = location
            files.add(file)
        return HostCopy(segments, is_file_backed=True, source_files=files)


def group_regions[Owner: Hashable](
    regions: Iterable[StorageRegion[Owner]],
    model_bytes: int,
    transfer: DeviceTransfer,
    get_key: Callable[[StorageRegion[Owner]], Hashable],
) -> list[list[StorageRegion[Owner]]]:
    """Return the regions of each new block. A block contains only regions with the same owners and the same key."""
    block_bytes = min(max(model_bytes // BLOCKS_PER_MODEL, MIN_BLOCK_BYTES), MAX_BLOCK_BYTES)
    groups: list[list[StorageRegion[Owner]]] = []
    open_groups: dict[Hashable, tuple[list[StorageRegion[Owner]], int]] = {}
    for region in regions:
        key = frozenset(region.tensors_by_owner), get_key(region)
        group, size_bytes = open_groups.get(key, ([], 0))
        # A small region, such as a bias, does not justify a block of its own.
        is_full = size_bytes >= block_bytes and region.size_bytes >= size_bytes // 16
        if not group or is_full or not transfer.supports_storage_slices:
            group, size_bytes = [], 0
            groups.append(group)
        group.append(region)
        open_groups[key] = group, size_bytes + region.size_bytes
    return groups


def compute_checksum(buffer: Tensor) -> Tensor:
    """Return row and column sums. A changed word alters both, and a moved word alters at least one."""
    words = buffer.view(torch.int64)
    if not (row_count := len(words) // CHECKSUM_ROW_WORDS):
        return words.clone()
    matrix = words[: row_count * CHECKSUM_ROW_WORDS].view(row_count, CHECKSUM_ROW_WORDS)
    return torch.cat([matrix.sum(1), matrix.sum(0), words[row_count * CHECKSUM_ROW_WORDS :]])


def _set_tensor_storage(tensor: Tensor, storage: UntypedStorage) -> None:
    view = torch.empty(0, dtype=tensor.dtype, device=storage.device)
    tensor.data = view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
