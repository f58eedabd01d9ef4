"""The device buffers of a streamed model. This is the only place that orders their reuse against queued work."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass

from torch import Tensor

from hotseat.weights.blocks import WeightBlock
from hotseat.weights.transfer import DeviceEvent, DeviceTransfer


@dataclass(slots=True)
class _CacheEntry:
    # Unbound: the end of the side streams' work on the buffer. None: the block is bound, so the model may be using it.
    event: DeviceEvent | None = None
    is_dirty: Tensor | bool = False  # valid once `event` has completed
    pin_count: int = 0


class BlockCache[Owner: Hashable]:
    """A block is uploaded, bound for use, retired, and evicted. Until its eviction it can be bound again.

    `bind_block` points a block's tensors at its device buffer (True) or at its host copy (False).
    """

    def __init__(
        self,
        blocks: Iterable[WeightBlock[Owner]],
        capacity_bytes: int,
        transfer: DeviceTransfer,
        bind_block: Callable[[WeightBlock[Owner], bool], None],
    ) -> None:
        """Those of `blocks` that have a device buffer must be bound to it."""
        self._entries = {block: _CacheEntry() for block in blocks if block.device_buffer is not None}  # oldest first
        self.free_bytes = capacity_bytes - sum(block.size_bytes for block in self._entries)
        self._transfer = transfer
        self._bind_block = bind_block

    def prefetch_block(self, block: WeightBlock[Owner], protected: Container[WeightBlock[Owner]]) -> bool:
        """Start the upload if it fits without evicting one of `protected`. Return whether the block is cached."""
        if block not in self._entries:
            reusable_buffer = self.free_capacity(block.size_bytes, protected, block.buffer_bytes)
            if self.free_bytes < block.size_bytes:
                return False
            self._upload_block(block, reusable_buffer)
        return True

    def pin_block(self, block: WeightBlock[Owner], preferred: Container[WeightBlock[Owner]]) -> None:
        """Make the block usable on the current stream. Evict `preferred` last, and exceed the capacity if it must."""
        if not (self.prefetch_block(block, preferred) or self.prefetch_block(block, ())):
            self._upload_block(block, None)
        entry = self._entries[block] = self._entries.pop(block)
        if entry.event:
            entry.event.delay_current_stream()
            self._bind_block(block, True)
            entry.event = None
        entry.pin_count += 1

    def unpin_block(self, block: WeightBlock[Owner]) -> None:
        self._entries[block].pin_count -= 1

    def retire_block(self, block: WeightBlock[Owner]) -> bool:
        """Unbind the block, and start checking it for modifications. Return False if it is still in use."""
        entry = self._entries[block]
        if entry.event:
            return True
        if entry.pin_count or any(region.has_left_block for region in block.offsets_by_region):
            return False
        self._bind_block(block, False)
        if block.device_slices.is_any_alive():  # the holder of that view may read or write it at any time
            self._bind_block(block, True)
            return False
        self._transfer.delay_checksum_stream()
        with self._transfer.use_checksum_stream():
            entry.is_dirty = self._transfer.start_download(block.is_dirty())
            entry.event = self._transfer.record_event()
        return True

    def evict_block(self, block: WeightBlock[Owner]) -> Tensor | None:
        """Return the block's buffer, which no queued work uses any more, or None if it is not cached or is in use."""
        if block not in self._entries or not self.retire_block(block):
            return None
        entry = self._entries[block]
        assert entry.event, "a retired block has an event"
        entry.event.synchronize()
        if entry.is_dirty:
            self._bind_block(block, True)  # so that its own tensors do not count as references to the host copy
            try:
                block.write_back()
            finally:
                self._bind_block(block, False)
        buffer = block.device_buffer
        block.drop_device_buffer()
        del self._entries[block]
        self.free_bytes += block.size_bytes
        return buffer

    def free_capacity(
        self, size_bytes: int, protected: Container[WeightBlock[Owner]], buffer_bytes: int | None = None
    ) -> Tensor | None:
        """Evict until `size_bytes` are free, if that is possible. Return an evicted buffer of `buffer_bytes`."""
        if self.free_bytes >= size_bytes:
            return None
        entries = [(block, entry) for block, entry in self._entries.items() if block not in protected]
        # The oldest retired block is the first to be idle. Use is cyclic, so the newest bound one is needed last.
        victims = [block for block, entry in entries if entry.event]
        victims += [block for block, entry in reversed(entries) if not (entry.event or entry.pin_count)]
        reusable_buffer = None
        if self.free_bytes + sum(victim.size_bytes for victim in victims) >= size_bytes:
            for victim in victims:
                if self.free_bytes < size_bytes and victim.buffer_bytes != buffer_bytes:
                    self.evict_block(victim)
                elif self.free_bytes < size_bytes:
                    reusable_buffer = self.evict_block(victim)
        return reusable_buffer

    def _upload_block(self, block: WeightBlock[Owner], reusable_buffer: Tensor | None) -> None:
        block.upload(reusable_buffer)
        with self._transfer.use_checksum_stream():  # the model must not write before the upload's checksum is taken
            self._entries[block] = _CacheEntry(self._transfer.record_event())
        self.free_bytes -= block.size_bytes
