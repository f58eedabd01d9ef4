"""Asks the core what a configuration allows, from its declared sizes alone. It needs no GPU and no model file."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from hotseat.backends.server.inspection import inspect_command
from hotseat.backends.server.machine import build_machine_spec, find_port_resources
from hotseat.backends.server.messages import ServerCapacity
from hotseat.backends.server.server_model import ServerModel
from hotseat.config import Config, ModelConfig
from hotseat.core import DeviceSpec, ModelSpec, find_colocatable_sets, find_unschedulable_models
from hotseat.errors import ModelTooLarge
from hotseat.formats.command_line import CommandLine
from hotseat.memory.capacity import split_budget_map
from hotseat.memory.profile_store import MemoryProfile


class CapacityPlan:
    """Models whose size is yet to be measured are left out of every result."""

    def __init__(self, config: Config) -> None:
        self._config = config
        port_resources = find_port_resources(config.models.values())
        self._machine = build_machine_spec(config, _get_declared_capacity(config), port_resources.values())
        known_models = filter(self.is_size_known, config.models.values())
        self._specs = [self._build_spec(model, port_resources.get(model.id)) for model in known_models]

    def is_size_known(self, model: ModelConfig) -> bool:
        """Return whether the configuration alone determines what the model can be colocated with."""
        budget = self._config.budget
        return budget is None or (budget != "auto" and model.memory_bytes is not None)

    def find_colocatable_sets(self) -> Iterator[list[str]]:
        return find_colocatable_sets(self._machine, self._specs)

    def find_unschedulable_models(self) -> dict[str, ModelTooLarge]:
        return find_unschedulable_models(self._machine, self._specs)

    def list_warnings(self) -> list[str]:
        errors = self.find_unschedulable_models()
        return [f"models.{model_id} can never load. {error}" for model_id, error in errors.items()]

    def _build_spec(self, model: ModelConfig, port_resource: str | None) -> ModelSpec:
        gpu_ids = {}
        if isinstance(self._config.budget, Mapping):
            gpu_ids = {device.name: device.name.removeprefix("cuda:") for device in self._machine.devices}
        else:  # there is one device, whose name depends on the machine
            model = replace(model, devices=())
        inspection = inspect_command(CommandLine(model.server.argv, model.server.env), gpu_ids)
        return ServerModel(model, self._config.budget, inspection, MemoryProfile(), port_resource).build_spec(
            self._machine
        )


def _get_declared_capacity(config: Config) -> ServerCapacity:
    budget, ram_bytes = config.budget, config.ram_budget_bytes
    if isinstance(budget, Mapping):
        sizes, ram_bytes = split_budget_map(budget, ram_bytes)
        devices = tuple(DeviceSpec(name, size_bytes) for name, size_bytes in sizes.items())
    else:
        devices = (DeviceSpec("the device", budget) if isinstance(budget, int) else DeviceSpec("the device"),)
    return ServerCapacity(devices, {"": ram_bytes})
