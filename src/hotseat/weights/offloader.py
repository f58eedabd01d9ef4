"""Offloads one torch model to its host copy, and restores it to the device."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from hotseat.errors import Error, OutOfMemory
from hotseat.system.torch_runtime import free_cached_memory, is_out_of_memory
from hotseat.units import format_duration, format_size
from hotseat.weights.activation_profiler import ActivationProfiler
from hotseat.weights.blocks import StorageRegion, WeightBlock, group_regions
from hotseat.weights.footprint import Footprint
from hotseat.weights.host_copy import StorageSlices
from hotseat.weights.host_storage import allocate_pageable, copy_segments
from hotseat.weights.inspection import ModelInventory, disable_tensor_modes, inspect_model, set_input_device
from hotseat.weights.safetensors_files import SafetensorsLocator
from hotseat.weights.storage_registry import StorageRegistry
from hotseat.weights.stream_layout import StreamLayout
from hotseat.weights.streamer import WeightStreamer
from hotseat.weights.transfer import DeviceTransfer
from hotseat.weights.units import StreamUnit, find_units

MAX_INSPECTION_TIME_SHARE = 0.002  # of the time that a model is resident, spent on detecting growth

type _Block = WeightBlock[WeightOffloader]


class WeightOffloader:
    """While the model is offloaded its tensors view the host buffers, so a stray call finds a valid CPU model."""

    _ids = itertools.count()

    def __init__(
        self,
        name: str,
        model: Any,
        transfer: DeviceTransfer,
        registry: StorageRegistry[WeightOffloader],
        profiler: ActivationProfiler[WeightOffloader],
        update_footprints: Callable[[Iterable[WeightOffloader]], None],
    ) -> None:
        self.id = next(self._ids)
        self.name = name
        self.model = model
        self.footprint = Footprint()
        self.is_registered = False
        self.is_resident = False
        self._transfer = transfer
        self._registry = registry
        self._profiler = profiler
        self._update_footprints = update_footprints
        self._inventory = ModelInventory()
        self._units: list[StreamUnit] = []
        self._next_inspection_at_s = 0.0
        self._streamer: WeightStreamer[WeightOffloader] | None = None
        self._granted_bytes: int | None = None
        self._plan_inputs: object = None  # what the last restore with a grant depended on
        self._has_reported_streaming = False
        self._transition_lock = threading.RLock()

    @property
    def is_moving(self) -> bool:
        return self._registry.is_moving(self)

    def restore(self, granted_bytes: int | None = None) -> None:
        """Return once the model can run. It streams if its private weights exceed `granted_bytes`.

        After a failure the model is offloaded.
        """

        def start_uploads() -> None:
            if granted_bytes is not None:
                self.is_resident = False  # so that its new tensors are packed
            self._stop_streaming()
            # They may not all fit, if the inspection is about to find that some were replaced.
            with suppress(torch.cuda.OutOfMemoryError, Error):
                for block in self._registry.get_blocks(self) if granted_bytes is None else ():
                    if not block.is_streamed:
                        block.upload()

        profiled = self._profiler.sample_peak()
        with self._transition_lock:
            try:
                with self._begin_move(start_uploads):
                    self._pack_blocks()
                    self._granted_bytes = granted_bytes
                    if granted_bytes is None or not self._start_streaming(granted_bytes):
                        self._restore_blocks(self._registry.get_blocks(self))
                    self.is_resident = True
                    profiled += self._profiler.sample_peak()
            except Exception as error:
                self.offload()
                if is_out_of_memory(error):
                    raise OutOfMemory(str(error)) from None
                raise
            self._plan_inputs = self._get_plan_inputs()
        self._update_footprints(profiled)

    def offload(self, retained_bytes: int = 0, retained_allocations: Container[str] = ()) -> None:
        """Keep on the device at most `retained_bytes`, `retained_allocations`, and what resident models share."""
        dirty_flags: dict[_Block, Tensor | bool] = {}

        def check_remaining_blocks() -> None:
            with self._transfer.use_checksum_stream():
                for block in self._select_blocks_to_evict(retained_bytes, retained_allocations):
                    if block not in dirty_flags:
                        dirty_flags[block] = block.is_dirty()

        def start_checksums() -> None:
            self.is_resident = False
            self._stop_streaming()
            self._transfer.synchronize_device()
            dirty_flags.clear()
            check_remaining_blocks()

        for other in self._registry.list_owners():  # it may have been given a part of this model since its restore
            if other.is_resident and other is not self:
                other.refresh_footprint()
        with self._transition_lock, self._begin_move(start_checksums):
            self._pack_blocks()
            check_remaining_blocks()
            self._transfer.synchronize_checksum_stream()
            freed = [
                self._evict_block(block, bool(dirty_flags[block])) for block in dirty_flags if _is_evictable(block)
            ]
            self._move_resizable_regions(torch.device("cpu"))
        if not all(storage.expired() for storage in freed):  # type: ignore[no-untyped-call]
            self._transfer.warn_once(
                f"Part of {self.name!r} stays on the device, because something still refers to its weights: a "
                "state_dict, or an output made outside torch.no_grad(). Drop it, or copy it, before the lease ends."
            )
        free_cached_memory()

    def record_use(self, error: BaseException | None = None) -> None:
        """Update the footprint after a lease, which ended with `error` if it raised one."""
        if self._profiler.record_use(self):
            self._update_footprints(self._profiler.sample_peak())
        if self._granted_bytes is not None or monotonic() >= self._next_inspection_at_s:
            with self._registry.lock, disable_tensor_modes():
                if self.is_resident and not self.is_moving:
                    self.refresh_inventory()
            self._update_footprints(self._registry.get_sharing_group(self))
        if is_out_of_memory(error):
            self._profiler.record_out_of_memory(self, self._granted_bytes or self.footprint.weight_bytes)
            self._update_footprints([self])
        if self._granted_bytes is not None:
            self._revise_plan()

    def refresh_footprint(self) -> None:
        """Inspect the model again, once no model that it shares weights with is moving."""
        with self._registry.lock_sharing_group(self), disable_tensor_modes():
            if self.is_registered:
                self.refresh_inventory()
        self._update_footprints(self._registry.get_sharing_group(self))

    def release(self, keeps_model: bool = True) -> None:
        """Give up the weights. With `keeps_model`, those in pinned memory are copied to ordinary memory first."""
        if not self.is_registered:
            return
        self.offload()
        self.is_registered = False
        with self._registry.lock_sharing_group(self) as group, disable_tensor_modes():
            regions = self._registry.remove_owner(self)
            while keeps_model and regions:  # each host buffer is freed once its last tensor has left
                region = regions.pop()
                block = region.block
                if not (block and block.host_copy.is_file_backed and not block.is_on_device and not block.get_owners()):
                    region.set_storage(region.copy_storage(torch.device("cpu"), self._transfer))
            self._inventory.finish_move()
            self._inventory, self._units = ModelInventory(), []
        set_input_device(self.model, torch.device("cpu"))
        self._profiler.remove_owner(self)
        self._update_footprints(group)

    def update_footprint(self) -> bool:
        """Recompute `footprint`, and return whether it changed."""
        sizes = self._registry.get_bytes_by_owners(self)
        peak_bytes, device_bytes = self._profiler.get_peak_bytes(self), self._transfer.total_device_bytes
        is_estimated = peak_bytes is None and device_bytes > 0
        if is_estimated:
            peak_bytes = sizes.total() // 2
        private_bytes = sizes.pop(frozenset([self]), 0)
        # Gradients and replaced weights use memory, but must not make the model unschedulable.
        blocks = self._registry.get_blocks(self)
        unused_bytes = sum(block.get_unused_bytes() for block in blocks)
        transient_bytes = min(self._inventory.gradient_bytes + unused_bytes, private_bytes)
        with disable_tensor_modes():
            layout = StreamLayout(self, self._units, self._registry)
        saved_bytes = layout.streamable_bytes - layout.largest_call_bytes
        can_stream = saved_bytes > 0 and self._transfer.supports_storage_slices
        previous, self.footprint = (
            self.footprint,
            Footprint(
                private_bytes=private_bytes - transient_bytes,
                shared_bytes={_get_allocation_name(owners): size for owners, size in sizes.items()},
                peak_bytes=(peak_bytes or 0) + transient_bytes,
                unmeasured_device_bytes=device_bytes if is_estimated else 0,
                min_private_bytes=max(private_bytes - transient_bytes - saved_bytes, layout.largest_call_bytes)
                if can_stream
                else None,
                copied_bytes=sum(block.size_bytes for block in blocks if not block.host_copy.source_files),
                ram_bytes=sum(block.size_bytes for block in blocks if not block.host_copy.is_file_backed),
            ),
        )
        return self.footprint != previous

    def refresh_inventory(self) -> None:
        with self._registry.lock:
            started_at_s = monotonic()
            inventory = inspect_model(self.model)
            if not inventory.has_same_structure(self._inventory):
                self._units = find_units(self.model, inventory)
            self._inventory = inventory
            self._registry.set_inventory(self, inventory)
        inventory.attributes.clear()  # the offloader must not keep them alive
        self._next_inspection_at_s = started_at_s + (monotonic() - started_at_s) / MAX_INSPECTION_TIME_SHARE
        if inventory.unsupported_parts:
            self._transfer.warn_once(f"Part of {self.name!r} is not offloaded: {inventory.unsupported_parts[0]}.")

    @contextmanager
    def _begin_move(self, start_device_work: Callable[[], None]) -> Iterator[None]:
        """Lock the sharing group and inspect it, since users can change a model at any time.

        `start_device_work` runs first, so that the inspection overlaps with it.
        """
        while True:
            with self._registry.lock_sharing_group(self) as group, disable_tensor_modes():
                start_device_work()
                for member in group:
                    member.refresh_inventory()
                if self._registry.get_sharing_group(self) <= group:  # otherwise the group has grown: lock it again
                    for member in group:
                        if member._streamer:
                            member._streamer.keep_resident(self._registry.get_blocks(self))
                    yield
                    self._transfer.synchronize_checksum_stream()
                    self._inventory.finish_move(self._transfer.device if self._streamer else None)
                    break
        self._update_footprints(group)

    def _pack_blocks(self) -> None:
        """Pack new tensors into blocks, with the remaining tensors of blocks that lost some or became shared."""
        registry = self._registry
        for block in registry.get_blocks(self):
            if block.needs_repacking() and not any(owner.is_resident for owner in block.get_owners()):
                self._transfer.synchronize_checksum_stream()  # a transfer may still be reading the host buffer
                registry.unpack_block(block)
        regions = [
            region
            for region in registry.get_unpacked_regions(self)
            if not region.is_resizable and (region.storage.device != self._transfer.device or not _is_in_use(region))
        ]
        if not regions:
            return
        units_by_region: dict[StorageRegion[WeightOffloader] | None, tuple[StreamUnit, ...]] = {}
        for unit in self._units:
            for region in set(map(registry.find_region, unit.weights)):
                units_by_region[region] = (*units_by_region.get(region, ()), unit)
        locator, model_bytes = SafetensorsLocator(), registry.get_bytes_by_owners(self).total()
        for group in group_regions(regions, model_bytes, self._transfer, units_by_region.get):
            registry.bind_block(WeightBlock(group, self._transfer, locator), is_on_device=False)

    def _revise_plan(self) -> None:
        """Repartition the grant if the model or its activation peak has changed."""
        with self._transition_lock:
            if self.is_resident and self._granted_bytes is not None and self._plan_inputs != self._get_plan_inputs():
                try:
                    self.restore(self._granted_bytes)
                except OutOfMemory:  # the scheduler considers it ready, so it streams with the least memory instead
                    self.restore(0)

    def _get_plan_inputs(self) -> object:
        return self.footprint, self._units, [each.size_bytes for each in self._registry.get_unpacked_regions(self)]

    def _start_streaming(self, granted_bytes: int) -> bool:
        """Return False, having done nothing, if the model fits whole or has nothing to stream."""
        private_bytes = self._registry.get_bytes_by_owners(self)[frozenset([self])]
        layout = StreamLayout(self, self._units, self._registry)
        if private_bytes <= granted_bytes or not layout.blocks_by_unit:
            return False
        peak_bytes = self._profiler.get_peak_bytes(self)
        cache_bytes = layout.get_cache_bytes(
            granted_bytes,
            private_bytes,
            self.footprint.peak_bytes if peak_bytes is None else peak_bytes,
            peak_bytes is None,
        )
        streamed = {block: None for blocks in layout.blocks_by_unit.values() for block in blocks}
        for block in streamed:
            self._isolate_streamed_block(block)
        started_at_s = monotonic()
        streamer = WeightStreamer(
            self.name, self._inventory, layout.blocks_by_unit, cache_bytes, self._transfer, self._registry
        )
        self._streamer = streamer
        streamer.start()
        self._restore_blocks([block for block in self._registry.get_blocks(self) if block not in streamed])
        if not self._has_reported_streaming:
            self._has_reported_streaming = True
            self._transfer.synchronize_checksum_stream()
            uploaded_bytes = sum(block.size_bytes for block in streamed if block.device_buffer is not None)
            s_per_byte = (monotonic() - started_at_s) / max(1, uploaded_bytes)
            self._report_streaming(private_bytes, granted_bytes, streamer.schedule.count_streamed_bytes(), s_per_byte)
        return True

    def _report_streaming(self, model_bytes: int, granted_bytes: int, pass_bytes: int, s_per_byte: float) -> None:
        cost = "Its components are swapped, and each is transferred when it is next called"
        if pass_bytes:
            duration = format_duration(pass_bytes * s_per_byte)
            cost = f"Each forward pass transfers {format_size(pass_bytes)}, which takes about {duration}"
        self._transfer.warn_once(
            f"Model {self.name!r} streams its weights, because it has {format_size(model_bytes)} of them and "
            f"{format_size(granted_bytes)} of device memory. {cost}."
        )

    def _stop_streaming(self) -> None:
        streamer, self._streamer = self._streamer, None
        if streamer:
            streamer.stop()

    def _isolate_streamed_block(self, block: _Block) -> None:
        """Detach the views that were taken while the model was offloaded, as a restore does."""
        if block.is_on_device:
            if self._transfer.device.type == "cpu":
                self._isolate_retained_block(block)
            return
        block.check_source_files()
        earlier_slices = block.host_copy.take_slices()
        self._registry.bind_block(block, is_on_device=False)
        if earlier_slices.is_any_alive() or block.host_copy.has_private_pages():
            block.replace_host_copy()
            self._registry.bind_block(block, is_on_device=False)

    def _restore_blocks(self, blocks: list[_Block]) -> None:
        for block in blocks:
            block.upload()
        for block in blocks:
            if not block.is_on_device:
                self._registry.bind_block(block, is_on_device=True)
                block.isolate_host_copy()
            elif self._transfer.device.type == "cpu" and _is_evictable(block):
                self._isolate_retained_block(block)
        self._move_resizable_regions(self._transfer.device)

    def _isolate_retained_block(self, block: _Block) -> None:
        """On the CPU, `.cpu()` returns a view. One of an offloaded model must not see the next lease's edits."""
        self._registry.bind_block(block, is_on_device=False)
        if block.device_slices.is_any_alive():
            assert block.device_buffer is not None
            block.device_buffer = copy_segments({0: block.device_buffer}, allocate_pageable(block.buffer_bytes))
            block.device_slices = StorageSlices()
        self._registry.bind_block(block, is_on_device=True)

    def _move_resizable_regions(self, device: torch.device) -> None:
        for region in self._registry.get_unpacked_regions(self):
            is_needed_here = device == self._transfer.device != region.storage.device
            if region.is_resizable and (is_needed_here or not _is_in_use(region)):
                self._registry.bind_region(region, region.copy_storage(device, self._transfer))

    def _select_blocks_to_evict(self, retained_bytes: int, retained_allocations: Container[str]) -> Iterator[_Block]:
        for block in filter(_is_evictable, self._registry.get_blocks(self)):
            owners = block.get_owners()
            if owners == {self} and 0 < block.size_bytes <= retained_bytes:
                retained_bytes -= block.size_bytes
            elif _get_allocation_name(owners) not in retained_allocations:
                yield block

    def _evict_block(self, block: _Block, is_dirty: bool) -> StorageWeakRef:
        """Return a weak reference to the device memory, which expires unless the user still holds a view of it."""
        assert block.device_buffer is not None
        if is_dirty and block.is_on_device:
            block.write_back()
        self._registry.bind_block(block, is_on_device=False)
        device_storage = StorageWeakRef(block.device_buffer.untyped_storage())  # type: ignore[no-untyped-call]
        block.drop_device_buffer()
        return device_storage


def _is_evictable(block: _Block) -> bool:
    return block.device_buffer is not None and not any(owner.is_resident for owner in block.get_owners())


def _is_in_use(region: StorageRegion[WeightOffloader]) -> bool:
    return any(owner.is_resident for owner in list(region.tensors_by_owner))


def _get_allocation_name(owners: frozenset[WeightOffloader]) -> str:
    """Return the name of the shared allocation for the weights that exactly these models have in common."""
    return f"weights {sorted(owner.id for owner in owners)}"
