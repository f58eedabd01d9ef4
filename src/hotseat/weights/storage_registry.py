"""Tracks which models own which storages. Models that share a storage form a group, and move one at a time."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, UntypedStorage

from hotseat.weights.blocks import StorageRegion, WeightBlock
from hotseat.weights.inspection import ModelInventory

# Buffers that stay resizable are copied one at a time, and stay in RAM while offloaded, so their total is limited.
MAX_RESIZABLE_BYTES_PER_MODEL = 1 << 20


class StorageRegistry[Owner: Hashable]:
    def __init__(self) -> None:
        # Held while tensors are inspected or given another storage, never while bytes are copied.
        self.lock = threading.Condition()
        self._regions_by_storage: dict[tuple[int, int], StorageRegion[Owner]] = {}  # by its id and size
        self._regions_by_owner: dict[Owner, list[StorageRegion[Owner]]] = {}
        self._moving_owners: set[Owner] = set()

    @property
    def region_count(self) -> int:
        return len(self._regions_by_storage)

    def set_inventory(self, owner: Owner, inventory: ModelInventory) -> None:
        """Replace the tensors of `owner` with those in `inventory`."""
        with self.lock:
            old_regions = self._regions_by_owner.pop(owner, [])
            for region in old_regions:
                region.tensors_by_owner.pop(owner, None)
            buffer_ids, resizable_bytes = set(map(id, inventory.buffers)), 0
            regions = self._regions_by_owner[owner] = []
            for tensors, are_weights in ((inventory.weights, True), (inventory.attributes, False)):
                for tensor in tensors:
                    storage = tensor.untyped_storage()
                    key = id(storage), storage.nbytes()
                    if (known := self._regions_by_storage.get(key)) and known.has_left_block:
                        self._regions_by_storage[key] = self._detach_region(known)
                    if are_weights and key not in self._regions_by_storage:
                        self._regions_by_storage[key] = StorageRegion(storage, storage.nbytes())
                        fits = resizable_bytes + storage.nbytes() <= MAX_RESIZABLE_BYTES_PER_MODEL
                        is_resizable = not storage.nbytes() or (id(tensor) in buffer_ids and fits)
                        self._regions_by_storage[key].is_resizable = is_resizable
                    if known := self._regions_by_storage.get(key):
                        if owner not in known.tensors_by_owner:
                            known.tensors_by_owner[owner] = []
                            regions.append(known)
                            resizable_bytes += known.is_resizable * known.size_bytes
                        known.tensors_by_owner[owner].append(tensor)
            unused = [region for region in old_regions if not region.tensors_by_owner]
            regions += [region for region in unused if region.block]  # its last owner frees the block
            self._drop_regions(region for region in unused if not region.block)

    def remove_owner(self, owner: Owner) -> list[StorageRegion[Owner]]:
        """Return the tensors that no other owner has, grouped by storage."""
        with self.lock:
            private_regions = []
            for region in self._regions_by_owner.get(owner, ()):
                by_owner = region.tensors_by_owner
                shared_ids = {id(tensor) for other in by_owner if other is not owner for tensor in by_owner[other]}
                if tensors := [tensor for tensor in by_owner.get(owner, ()) if id(tensor) not in shared_ids]:
                    private_regions.append(
                        StorageRegion(region.storage, region.size_bytes, {owner: tensors}, region.block)
                    )
            self.set_inventory(owner, ModelInventory())
            for block in self.get_blocks(owner):
                if not block.get_owners():
                    self.unpack_block(block)
            del self._regions_by_owner[owner]
            return private_regions

    def list_owners(self) -> list[Owner]:
        with self.lock:
            return list(self._regions_by_owner)

    def find_region(self, tensor: Tensor) -> StorageRegion[Owner] | None:
        storage = tensor.untyped_storage()
        return self._regions_by_storage.get((id(storage), storage.nbytes()))

    def get_blocks(self, owner: Owner) -> list[WeightBlock[Owner]]:
        with self.lock:
            return list({region.block: None for region in self._regions_by_owner.get(owner, ()) if region.block})

    def get_unpacked_regions(self, owner: Owner) -> list[StorageRegion[Owner]]:
        with self.lock:
            regions = self._regions_by_owner.get(owner, ())
            return [region for region in regions if not region.block and region.tensors_by_owner]

    def get_bytes_by_owners(self, owner: Owner) -> Counter[frozenset[Owner]]:
        """Return the bytes that must be resident for `owner` to run, by the set of models that share them."""
        sizes: Counter[frozenset[Owner]] = Counter()
        with self.lock:
            for block in self.get_blocks(owner):
                sizes[block.get_owners() | {owner}] += block.size_bytes
            for region in self.get_unpacked_regions(owner):
                sizes[frozenset(region.tensors_by_owner)] += region.size_bytes
        return sizes

    def get_sharing_group(self, owner: Owner) -> frozenset[Owner]:
        return frozenset([owner]).union(*self.get_bytes_by_owners(owner))

    def is_moving(self, owner: Owner) -> bool:
        return owner in self._moving_owners

    @contextmanager
    def lock_sharing_group(self, owner: Owner) -> Iterator[frozenset[Owner]]:
        """Wait until no model in the group of `owner` is moving, and keep the others from moving."""
        with self.lock:
            while self._moving_owners & (group := self.get_sharing_group(owner)):
                self.lock.wait()
            self._moving_owners |= group
        try:
            yield group
        finally:
            with self.lock:
                self._moving_owners -= group
                self.lock.notify_all()

    def bind_block(self, block: WeightBlock[Owner], is_on_device: bool) -> None:
        """Make the block's tensors views of its device buffer or of its host copy."""
        with self.lock:
            block.is_on_device = is_on_device
            for region, storage in block.slice_storages(is_on_device):
                region.block = block
                self.bind_region(region, storage)

    def bind_region(
        self, region: StorageRegion[Owner], storage: UntypedStorage, views: Iterable[Tensor] = ()
    ) -> list[Tensor]:
        """Return the tensors that have moved to `storage`."""
        with self.lock:
            if self._regions_by_storage.get(key := (id(region.storage), region.size_bytes)) is region:
                del self._regions_by_storage[key]
            self._regions_by_storage[id(storage), region.size_bytes] = region
            return region.set_storage(storage, views)

    def unpack_block(self, block: WeightBlock[Owner]) -> None:
        """Detach the block's regions. They keep its memory alive for as long as they view it."""
        with self.lock:
            for region in block.offsets_by_region:
                region.block = None
            self._drop_regions(region for region in block.offsets_by_region if not region.tensors_by_owner)
            block.drop_device_buffer()

    def _detach_region(self, region: StorageRegion[Owner]) -> StorageRegion[Owner]:
        """Return an unpacked region with the storage and tensors of `region`, which stays in its block, unused."""
        detached = StorageRegion(region.storage, region.size_bytes, region.tensors_by_owner)
        region.storage, region.tensors_by_owner = torch.empty(0, device="cpu").untyped_storage(), {}
        for owner in detached.tensors_by_owner:
            self._regions_by_owner[owner].append(detached)
        return detached

    def _drop_regions(self, regions: Iterable[StorageRegion[Owner]]) -> None:
        for region in regions:
            if self._regions_by_storage.get(key := (id(region.storage), region.size_bytes)) is region:
                del self._regions_by_storage[key]
            region.storage = torch.empty(0, device="cpu").untyped_storage()
