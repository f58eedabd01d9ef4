"""Builds the core's `MachineSpec` from a configuration and the supervisor's capacity."""

from collections import Counter
from collections.abc import Iterable

from hotseat.backends.node import get_qualified_name
from hotseat.backends.server.address import ServerAddress
from hotseat.backends.server.messages import ServerCapacity
from hotseat.config import Config, ConfigError, ModelConfig
from hotseat.core import RAM, REPLICAS, MachineSpec, Replica


def build_machine_spec(config: Config, capacity: ServerCapacity, port_resources: Iterable[str]) -> MachineSpec:
    """Every limit applies to each node separately."""
    ports = dict.fromkeys(port_resources, 1)
    limits = {
        get_qualified_name(node, resource): amount
        for node, ram_bytes in capacity.ram_bytes_by_node.items()
        for resource, amount in {**ports, RAM: ram_bytes, REPLICAS: config.max_models}.items()
        if amount is not None
    }
    return MachineSpec(
        capacity.devices, limits, config.colocation_rules, starvation_timeout_s=config.starvation_timeout_s
    )


def find_port_resources(models: Iterable[ModelConfig]) -> dict[str, str]:
    """Return, by model id, a resource for each fixed local port that several models use: they exclude each other."""
    addresses = {
        model.id: ServerAddress(model.server.proxy_url) for model in models if not model.server.has_port_placeholder
    }
    ports = {model_id: f"port {address.port}" for model_id, address in addresses.items() if address.loopback_hosts}
    model_counts = Counter(ports.values())
    return {model_id: port for model_id, port in ports.items() if model_counts[port] > 1}


def validate_devices(models: Iterable[ModelConfig], capacity: ServerCapacity, replicas: Iterable[Replica]) -> None:
    """Raise `ConfigError` if a model or a loaded replica needs a device that `capacity` lacks."""
    if not (names := [device.name for device in capacity.devices if not device.node]):
        return  # a cluster's nodes can join later
    displaced = [
        replica.model.name for replica in replicas if any(device.name not in names for device in replica.placement)
    ]
    if displaced:
        raise ConfigError(f"The new budget lacks the device of {', '.join(displaced)}. Unload them, then reload again.")
    for model in models:
        if unknown := set(model.devices).difference(names):
            raise ConfigError(
                f"models.{model.id}.devices names {', '.join(sorted(unknown))}, but there is only {', '.join(names)}. "
                "To distinguish GPUs, set budget to auto, or give it a size for each."
            )
