"""Points a streamed block's tensors, and the views made of them, at the device or at the host with a guard."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from weakref import WeakValueDictionary

from torch import Tensor

from hotseat.weights.blocks import StorageRegion, WeightBlock
from hotseat.weights.guards import TensorGuards, iterate_tensors
from hotseat.weights.inspection import has_storage
from hotseat.weights.storage_registry import StorageRegistry

type _TensorSet = WeakValueDictionary[int, Tensor]  # by id, since tensors compare by element


class BlockBinder[Owner: Hashable]:
    """Call it under `disable_tensor_modes`."""

    def __init__(
        self, blocks: Iterable[WeightBlock[Owner]], registry: StorageRegistry[Owner], guards: TensorGuards
    ) -> None:
        self.blocks = set(blocks)
        self._registry = registry
        self._guards = guards
        self._tensors: defaultdict[StorageRegion[Owner], _TensorSet] = defaultdict(WeakValueDictionary)
        self._wrappers: defaultdict[WeightBlock[Owner], _TensorSet] = defaultdict(WeakValueDictionary)

    def find_blocks(self, values: object) -> list[WeightBlock[Owner]]:
        regions = map(self._find_region, iterate_tensors(values))
        return list({region.block: None for region in regions if region and region.block})

    def find_unguarded_tensors(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Return those that view the host copy of a streamed block without a guard."""
        return [
            tensor
            for tensor in tensors
            if not self._guards.is_guarded(tensor)
            and (region := self._find_region(tensor))
            and region.block
            and not region.block.is_on_device
        ]

    def track_tensors(self, values: object) -> list[Tensor]:
        """Move those of `values` that view a streamed block with it from now on, and return them."""
        tracked = []
        for tensor in iterate_tensors(values):
            if region := self._find_region(tensor):
                self._tensors[region][id(tensor)] = tensor
            blocks = self.find_blocks(tensor)
            for block in blocks if hasattr(tensor, "__tensor_flatten__") else ():
                self._wrappers[block][id(tensor)] = tensor
            if any(not block.is_on_device for block in blocks):
                self._guards.add_guard(tensor)
            if blocks:
                tracked.append(tensor)
        return tracked

    def bind_block(self, block: WeightBlock[Owner], is_on_device: bool) -> None:
        with self._registry.lock:
            block.is_on_device = is_on_device
            for region, storage in block.slice_storages(is_on_device):
                tracked = self._tensors[region]
                for tensor in self._registry.bind_region(region, storage, list(tracked.values())):
                    if is_on_device:
                        self._guards.remove_guard(tensor)
                    else:
                        self._guards.add_guard(tensor)
                        if id(tensor) not in tracked:  # it keeps moving if it is removed from the model
                            tracked[id(tensor)] = tensor
            for wrapper in list(self._wrappers[block].values()) if block in self._wrappers else ():
                if all(each.is_on_device for each in self.find_blocks(wrapper)):
                    self._guards.remove_guard(wrapper)
                else:
                    self._guards.add_guard(wrapper)

    def remove_guards(self) -> None:
        for tensors in (*self._tensors.values(), *self._wrappers.values()):
            for tensor in list(tensors.values()):
                self._guards.remove_guard(tensor)
        self._tensors.clear()
        self._wrappers.clear()
        self.blocks.clear()

    def _find_region(self, tensor: Tensor) -> StorageRegion[Owner] | None:
        region = self._registry.find_region(tensor) if has_storage(tensor) else None
        return region if region and region.block in self.blocks else None
