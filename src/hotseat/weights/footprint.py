"""The device memory that a torch model requires."""

from msgspec import Struct


class Footprint(Struct, frozen=True):
    private_bytes: int = 0
    shared_bytes: dict[str, int] = {}  # weights that other models have too, by the name of that set of models
    peak_bytes: int = 0  # activations of one pass, in addition to the weights
    unmeasured_device_bytes: int = 0  # while `peak_bytes` is an estimate: the total memory of the device
    min_private_bytes: int | None = None  # what `private_bytes` can be reduced to by streaming; None: not at all
    copied_bytes: int = 0  # of the host copy, in RAM or a temporary file and not in the model's own checkpoint
    ram_bytes: int = 0  # the part of `copied_bytes` that is in RAM

    @property
    def weight_bytes(self) -> int:
        return self.private_bytes + sum(self.shared_bytes.values())
