"""Which of a model's blocks can be streamed, and the least device memory that the model then needs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from hotseat.weights.blocks import StorageRegion, WeightBlock
from hotseat.weights.storage_registry import StorageRegistry
from hotseat.weights.units import StreamUnit

# Shares of a grant that are left for activations and for the allocator's rounding.
MIN_HEADROOM_SHARE = 1 / 16
MIN_ESTIMATED_HEADROOM_SHARE, MAX_ESTIMATED_HEADROOM_SHARE = 1 / 8, 1 / 4  # until the peak has been measured


class StreamLayout[Owner: Hashable]:
    """A snapshot. Weights that belong to no unit, or to another model too, are always resident."""

    def __init__(self, owner: Owner, units: Iterable[StreamUnit], registry: StorageRegistry[Owner]) -> None:
        self.blocks_by_unit: dict[StreamUnit, list[WeightBlock[Owner]]] = {}
        # A region that is not packed yet counts as the block that it will become.
        parts_by_unit: dict[StreamUnit, set[WeightBlock[Owner] | StorageRegion[Owner]]] = {}
        private_blocks = {block for block in registry.get_blocks(owner) if block.get_owners() == {owner}}
        for unit in units:
            regions = [region for region in map(registry.find_region, unit.weights) if region]
            blocks = list({region.block: None for region in regions if region.block and region.block in private_blocks})
            unpacked = (each for each in regions if not (each.block or each.is_resizable))
            parts_by_unit[unit] = {*blocks, *(each for each in unpacked if len(each.tensors_by_owner) == 1)}
            if blocks:
                self.blocks_by_unit[unit] = blocks
        self.streamable_bytes = sum(part.size_bytes for part in set().union(*parts_by_unit.values()))
        self.largest_call_bytes = 0  # of a unit together with the units that enclose it
        for unit, parts in parts_by_unit.items():
            enclosing, call_parts = unit.parent, set(parts)
            while enclosing:
                call_parts |= parts_by_unit[enclosing]
                enclosing = enclosing.parent
            self.largest_call_bytes = max(self.largest_call_bytes, sum(part.size_bytes for part in call_parts))

    def get_cache_bytes(self, granted_bytes: int, private_bytes: int, peak_bytes: int, is_peak_estimated: bool) -> int:
        """Return the part of a grant that the streamable blocks get, after resident weights and activations."""
        if is_peak_estimated:
            peak_bytes = max(peak_bytes, int(granted_bytes * MIN_ESTIMATED_HEADROOM_SHARE))
            peak_bytes = min(peak_bytes, int(granted_bytes * MAX_ESTIMATED_HEADROOM_SHARE))
        headroom_bytes = max(peak_bytes, int(granted_bytes * MIN_HEADROOM_SHARE))
        return max(self.largest_call_bytes, granted_bytes - headroom_bytes - (private_bytes - self.streamable_bytes))
