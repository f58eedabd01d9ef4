"""Registers torch models, and holds the state that the models of one device share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from hotseat.errors import Error
from hotseat.system.ram import get_host_ram
from hotseat.weights.activation_profiler import ActivationProfiler
from hotseat.weights.inspection import inspect_model, set_input_device
from hotseat.weights.offloader import WeightOffloader
from hotseat.weights.storage_registry import StorageRegistry
from hotseat.weights.transfer import CudaTransfer, DeviceTransfer


class UnsupportedModel(Error, TypeError):
    """Part of the model cannot be offloaded safely."""


class WeightManager:
    """The torch models of one device. `on_resize` receives those whose footprint has changed."""

    def __init__(
        self,
        device: str | torch.device | None = None,
        max_pinned_bytes: int | None = None,
        on_resize: Callable[[list[WeightOffloader]], object] = lambda resized: None,
    ) -> None:
        self.transfer = _create_transfer(device, max_pinned_bytes)
        self.registry: StorageRegistry[WeightOffloader] = StorageRegistry()
        self._profiler: ActivationProfiler[WeightOffloader] = ActivationProfiler(self.transfer.device)
        self._on_resize = on_resize

    def can_adopt(self, model: Any) -> bool:
        """Return whether the model can be offloaded, and has all of its weights on this device or all on the CPU."""
        inventory = inspect_model(model)
        devices = {weight.device for weight in inventory.weights}
        return not inventory.unsupported_parts and devices in ({self.transfer.device}, {torch.device("cpu")})

    def register(self, name: str, model: Any) -> WeightOffloader:
        """Take ownership of a model's weights, wherever they are. The model is then offloaded."""
        if unsupported := inspect_model(model).unsupported_parts:
            others = f" (and {len(unsupported) - 1} more)" if unsupported[1:] else ""
            raise UnsupportedModel(
                f"Model {name!r} cannot be offloaded safely: {unsupported[0]}{others}. "
                "To move it yourself, add it with load=, wake= and park=."
            )
        offloader = WeightOffloader(name, model, self.transfer, self.registry, self._profiler, self._update_footprints)
        try:
            offloader.offload()
        except BaseException:
            self.registry.remove_owner(offloader)
            raise
        offloader.is_registered = True
        set_input_device(model, self.transfer.device)
        return offloader

    def _update_footprints(self, offloaders: Iterable[WeightOffloader]) -> None:
        with self.registry.lock:
            resized = [
                offloader for offloader in offloaders if offloader.update_footprint() and offloader.is_registered
            ]
        if resized:
            self._on_resize(resized)


def _create_transfer(device: str | torch.device | None, max_pinned_bytes: int | None) -> DeviceTransfer:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    device = torch.empty(0, device=device).device  # with its index, as tensors report it
    if device.type != "cuda":
        return DeviceTransfer(device)
    return CudaTransfer(device, get_host_ram().total_bytes // 2 if max_pinned_bytes is None else max_pinned_bytes)
