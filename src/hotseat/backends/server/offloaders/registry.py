"""The list of offloaders. To add a residency tier, add its offloader to `OFFLOADERS`."""

from hotseat.backends.server.offloaders.base import Offloader
from hotseat.backends.server.offloaders.cuda_checkpoint import CudaCheckpointOffloader
from hotseat.backends.server.offloaders.sleep_api import SleepApiOffloader
from hotseat.config import ServerConfig

# Nearest to the device first. Of several for one tier, the first that is enabled is used.
OFFLOADERS: tuple[Offloader, ...] = (SleepApiOffloader(), CudaCheckpointOffloader())


def select_offloaders(
    server: ServerConfig, can_checkpoint: bool = True, has_budget: bool = True
) -> dict[str, Offloader]:
    """Return the server's offloaders by tier, in the order of `ModelSpec.offload_tiers`.

    With the default arguments, the result has every tier that the server's spec can list.
    """
    offloaders: dict[str, Offloader] = {}
    for offloader in OFFLOADERS:
        if offloader.is_enabled(server, can_checkpoint, has_budget):
            offloaders.setdefault(offloader.tier, offloader)
    return offloaders
