"""Runs a model whose weights do not all fit on the device, by uploading each block shortly before its use."""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from hotseat.errors import Error
from hotseat.units import format_size
from hotseat.weights.block_binder import BlockBinder
from hotseat.weights.block_cache import BlockCache
from hotseat.weights.blocks import WeightBlock
from hotseat.weights.guards import OperationKind, TensorGuards, exclude_from_compilation, iterate_tensors
from hotseat.weights.inspection import ModelInventory, disable_tensor_modes
from hotseat.weights.storage_registry import StorageRegistry
from hotseat.weights.stream_schedule import StreamSchedule
from hotseat.weights.transfer import DeviceTransfer
from hotseat.weights.units import StreamUnit


class StreamingUnsupported(Error, RuntimeError):
    """The operation needs all of a model's weights on the device."""


class WeightStreamer[Owner: Hashable]:
    """A unit's weights are ordinary device tensors during its call. Any other use of them passes through a guard.

    `capacity_bytes` is for the blocks in `blocks_by_unit`. The model's other blocks must be resident.
    """

    def __init__(
        self,
        name: str,
        inventory: ModelInventory,
        blocks_by_unit: Mapping[StreamUnit, Sequence[WeightBlock[Owner]]],
        capacity_bytes: int,
        transfer: DeviceTransfer,
        registry: StorageRegistry[Owner],
    ) -> None:
        self._name = name
        self._inventory = inventory
        self._blocks_by_unit = blocks_by_unit
        self._transfer = transfer
        self._units_by_block = {
            block: unit for unit, blocks in reversed(list(blocks_by_unit.items())) for block in blocks
        }
        self._guards = TensorGuards(self)
        self._binder = BlockBinder(self._units_by_block, registry, self._guards)
        self._cache = BlockCache(self._units_by_block, capacity_bytes, transfer, self._binder.bind_block)
        self.schedule = StreamSchedule(blocks_by_unit, capacity_bytes)
        self._device_probe = torch.empty(0, device=transfer.device)
        self._returned_views: WeakValueDictionary[int, Tensor] = WeakValueDictionary()
        self._has_returned_views = False
        self._is_running = False
        self._lock = threading.RLock()  # not held during a call, which may pause its lease

    def start(self) -> None:
        """Start uploading the first blocks. After a failure, call `stop`."""
        with self._lock:
            self._is_running = True
            for block in self._units_by_block:
                block.is_streamed = True
                if not block.is_on_device:
                    block.check_source_files()
                    self._binder.bind_block(block, False)
            self._binder.track_tensors(self._inventory.wrappers)
            for unit in self._blocks_by_unit:
                unit.module._compiled_call_impl = _UnitCall(self, unit)
            self._cache.free_capacity(0, self.schedule.resident_blocks)
            self._cache.free_capacity(0, ())
            self._prefetch_blocks(())
            for block in self.schedule.resident_blocks:
                self._cache.prefetch_block(block, self.schedule.resident_blocks)

    def stop(self) -> None:
        """Leave each block bound to its device buffer if it has one, as if the model were partly offloaded."""
        with self._lock:
            self._is_running = False
            self._transfer.synchronize_device()
            for unit in self._blocks_by_unit:
                if isinstance(call := unit.module._compiled_call_impl, _UnitCall) and call.streamer is self:
                    unit.module._compiled_call_impl = call.previous_call
            self._track_assigned_views()
            for block in self._units_by_block:
                if not block.is_on_device:
                    self._binder.bind_block(block, block.device_buffer is not None)
                block.is_streamed = False
            self._binder.remove_guards()

    def keep_resident(self, blocks: Iterable[WeightBlock[Owner]]) -> None:
        """Stop streaming these blocks, because another model uses them too."""
        with self._lock:
            for block in self._binder.blocks.intersection(blocks):
                self._cache.pin_block(block, self.schedule.resident_blocks)

    @exclude_from_compilation
    def call_unit(self, unit: StreamUnit, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._use_blocks(self._blocks_by_unit[unit], unit):
            return function(*args, **kwargs)

    def run_operation(self, kind: OperationKind, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run an operation that has a guarded operand, such as a module's direct read of a child's weight."""
        if kind is OperationKind.DEVICE_QUERY:
            return function(self._device_probe)
        if kind is OperationKind.METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        operands = [*args, *kwargs.values()]
        with self._lock, disable_tensor_modes():
            blocks = self._binder.find_blocks(operands)
            for block in blocks if kind is OperationKind.STORAGE else ():
                self._cache.evict_block(block)
        is_plain_detach = kind is OperationKind.DETACH and not hasattr(args[0], "__tensor_flatten__")
        if kind is OperationKind.STORAGE or is_plain_detach:
            with self._lock, torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs)
                self._track_returned_views(result if is_plain_detach else (), operands)
                return result
        with self._use_blocks(blocks, self._units_by_block[blocks[0]] if blocks else None):
            with disable_tensor_modes():
                for tensor in iterate_tensors(operands):  # one that has left its block, or was derived from a guard
                    self._guards.remove_guard(tensor)
            # A method may save views in a dictionary, as `state_dict` has quantized tensors do.
            outputs = [
                (each, len(each)) for each in operands if kind is OperationKind.METHOD and isinstance(each, dict)
            ]
            result = function(*args, **kwargs)
            views = [result, *(list(islice(each.values(), length, None)) for each, length in outputs)]
            self._track_returned_views(() if kind is OperationKind.RAW_VIEW else views, operands)
            return result

    def _track_returned_views(self, result: object, operands: Sequence[object]) -> None:
        """A view of a weight, such as a `state_dict` entry, moves with it and so keeps no device memory."""
        with self._lock, disable_tensor_modes():
            self._binder.track_tensors(operands)
            for view in self._binder.track_tensors(result):
                if not any(view is operand for operand in operands):
                    self._returned_views[id(view)], self._has_returned_views = view, True

    def _track_assigned_views(self) -> None:
        """`weight.data = view` is the one operation that a guard on `view` does not intercept."""
        if self._has_returned_views:
            self._has_returned_views = bool(self._returned_views)
            tensors = self._binder.find_unguarded_tensors(self._inventory.weights)
            self._binder.track_tensors(tensors)
            for block in self._binder.find_blocks(tensors):  # its host copy may have been written to
                self._cache.evict_block(block)

    @contextmanager
    def _use_blocks(self, blocks: Sequence[WeightBlock[Owner]], unit: StreamUnit | None) -> Iterator[None]:
        if self._transfer.is_capturing_graph():
            self._reject_operation("be captured in a CUDA graph")
        pinned: list[WeightBlock[Owner]] = []
        with ExitStack() as stack:
            stack.callback(self._release_blocks, pinned)
            with self._lock, disable_tensor_modes():
                if self._is_running and unit:
                    self._track_assigned_views()
                    self.schedule.record_call(unit)
                    for block in blocks:
                        self._cache.pin_block(block, _BlockUnion(self.schedule.resident_blocks, blocks))
                        pinned.append(block)
            if torch.is_grad_enabled():  # autograd would otherwise keep every weight on the device
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_discard_tensor, self._reject_backward))
            if torch.is_autocast_cache_enabled() and torch.is_autocast_enabled(self._transfer.device.type):
                torch.set_autocast_cache_enabled(False)  # the cache would keep a converted copy of every weight
                stack.callback(torch.set_autocast_cache_enabled, True)
            yield

    def _release_blocks(self, blocks: Sequence[WeightBlock[Owner]]) -> None:
        """The unit's kernels are queued by now, so the device stays busy while this waits for a free buffer."""
        with self._lock, disable_tensor_modes():
            if not self._is_running:
                return
            for block in blocks:
                self._cache.unpin_block(block)
            for block in blocks:
                if block not in self.schedule.resident_blocks:
                    self._cache.retire_block(block)
            self._prefetch_blocks(blocks)
            if self._cache.free_bytes < 0:
                self._cache.free_capacity(0, blocks)

    def _prefetch_blocks(self, recent_blocks: Iterable[WeightBlock[Owner]]) -> None:
        needed = set(recent_blocks)
        protected = _BlockUnion(self.schedule.resident_blocks, needed)
        for block in self.schedule.iterate_upcoming_blocks():
            needed.add(block)
            if not self._cache.prefetch_block(block, protected):
                break

    def _reject_backward(self, _: object) -> NoReturn:
        self._reject_operation("run backward(), which training requires")

    def _reject_operation(self, operation: str) -> NoReturn:
        size = format_size(sum(block.size_bytes for block in self._units_by_block))
        raise StreamingUnsupported(
            f"Model {self._name!r} streams its weights, because they ({size}) do not fit on the device, so it cannot "
            f"{operation}. Increase `budget` until it fits. With add(..., streaming=False) it never streams."
        )


class _BlockUnion:
    """Membership in either of two collections, without copying them."""

    def __init__(self, first: Container[object], second: Container[object]) -> None:
        self._first, self._second = first, second

    def __contains__(self, block: object) -> bool:
        return block in self._first or block in self._second


class _UnitCall:
    """Stands where `Module.compile` puts its function. Unlike a hook, it encloses the module's own hooks, is not
    copied or saved with the module, and does not turn off torch's fused kernels.
    """

    def __init__(self, streamer: WeightStreamer[Any], unit: StreamUnit) -> None:
        self.streamer = streamer
        self.previous_call = unit.module._compiled_call_impl
        self._unit = unit

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.streamer.call_unit(self._unit, self.previous_call or self._unit.module._call_impl, args, kwargs)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def _discard_tensor(_: Tensor) -> None:
    pass
