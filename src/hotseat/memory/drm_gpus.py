"""Reads AMD and Intel GPUs on Linux, from sysfs and from each process's DRM usage statistics."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from hotseat.system.gpu_detection import has_nvidia_device, list_drm_cards, read_vram_bytes

PROC_DIRECTORY = Path("/proc")

_DRIVERS = ("amdgpu", "i915", "xe")
# They select GPUs by numbers that sysfs does not have.
_SELECTION_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GGML_VK_VISIBLE_DEVICES",
    "ONEAPI_DEVICE_SELECTOR",
    "ZE_AFFINITY_MASK",
)
_DEDICATED_REGION_PATTERN = re.compile(r"(vram|local)\d*")
_SHARED_REGION_PATTERN = re.compile(r"(gtt|system)\d*")
_FIELD_PATTERN = re.compile(r"^drm-([\w-]+):\s*(.*?)\s*$", re.MULTILINE)
_SIZE_PATTERN = re.compile(r"(\d+)(?: ([KMG])iB)?")
_UNIT_SHIFTS = {None: 0, "K": 10, "M": 20, "G": 30}
_SIZE_KINDS = ("resident", "memory", "total")  # in order of preference; older amdgpu drivers have only `memory`


class DrmGpu:
    """Implements `Gpu` for `cards` together: a server splits a model over all the cards that it sees."""

    def __init__(self, name: str, cards: Sequence[Path]) -> None:
        self.name = name
        self.total_bytes = sum(map(read_vram_bytes, cards))
        self._cards = cards
        self._pci_addresses = {(card / "device").resolve().name for card in cards}
        self._region_pattern = _DEDICATED_REGION_PATTERN if self.total_bytes else _SHARED_REGION_PATTERN
        self._listed_pids: Collection[int] = ()

    def has_id(self, device_id: str) -> bool:
        return False

    def read_used_bytes(self) -> int:
        if not self.total_bytes:  # other programs' usage is part of the host's RAM usage
            return sum(self._sum_by_process(self._listed_pids).values())
        with suppress(OSError, ValueError):
            return sum(int((card / "device/mem_info_vram_used").read_text()) for card in self._cards)
        # Intel's drivers have no counter for the whole card.
        pids = (int(path.name) for path in PROC_DIRECTORY.iterdir() if path.name.isdigit())
        return sum(self._sum_by_process(pids).values())

    def read_process_bytes(self, pids: Collection[int] = ()) -> dict[int, int]:
        self._listed_pids = sorted({os.getpid(), *pids})
        return self._sum_by_process(self._listed_pids)

    def _sum_by_process(self, pids: Iterable[int]) -> dict[int, int]:
        """Count each client once: a duplicated or inherited descriptor repeats its statistics."""
        bytes_by_pid, counted_clients = Counter[int](), set()
        for pid in pids:
            for fields in _iterate_client_fields(pid):
                client = (fields.get("pdev"), fields.get("client-id"))
                if client[0] in self._pci_addresses and client not in counted_clients:
                    counted_clients.add(client)
                    bytes_by_pid[pid] += self._sum_regions(fields)
        return +bytes_by_pid

    def _sum_regions(self, fields: Mapping[str, str]) -> int:
        bytes_by_region: dict[str, int] = {}
        for kind in _SIZE_KINDS:
            for key, value in fields.items():
                region, match = key.removeprefix(f"{kind}-"), _SIZE_PATTERN.fullmatch(value)
                if match and self._region_pattern.fullmatch(region):
                    bytes_by_region.setdefault(region, int(match[1]) << _UNIT_SHIFTS[match[2]])
        return sum(bytes_by_region.values())


def find_drm_gpu() -> DrmGpu | None:
    """Return the discrete cards as the device `gpu`, or else the integrated ones.

    Return None if there is no card, or if it is not known which cards a server will use.
    """
    cards = [card for card in list_drm_cards() if (card / "device/driver").resolve().name in _DRIVERS]
    cards = [card for card in cards if read_vram_bytes(card)] or cards
    is_selection_unknown = len(cards) > 1 and not os.environ.keys().isdisjoint(_SELECTION_VARIABLES)
    return None if not cards or is_selection_unknown or has_nvidia_device() else DrmGpu("gpu", cards)


def find_rocm_gpu() -> DrmGpu | None:
    """Return the machine's only discrete card under torch's name for it, if it is AMD's."""
    cards = [card for card in list_drm_cards() if read_vram_bytes(card)]
    is_single_amd = len(cards) == 1 and (cards[0] / "device/driver").resolve().name == "amdgpu"
    return DrmGpu("cuda:0", cards) if is_single_amd and not has_nvidia_device() else None


def _iterate_client_fields(pid: int) -> Iterator[dict[str, str]]:
    """Yield the `drm-` fields, without that prefix, of each DRM descriptor that the process has open."""
    directory = PROC_DIRECTORY / str(pid)
    with suppress(OSError):  # it has exited, or belongs to another user
        for link in list((directory / "fd").iterdir()):
            with suppress(OSError):
                if link.readlink().is_relative_to("/dev/dri"):
                    yield dict(_FIELD_PATTERN.findall((directory / "fdinfo" / link.name).read_text()))
