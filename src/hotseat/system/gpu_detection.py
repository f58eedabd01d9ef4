"""Detects GPUs without loading their vendor's library into this process."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

# An integrated GPU reports the small amount of RAM that the firmware reserves for it.
MAX_INTEGRATED_VRAM_BYTES = 2 << 30

DRM_DIRECTORY = Path("/sys/class/drm")

# Relative to a card: from amdgpu, from i915 with Intel's patches, and from xe.
_VRAM_SIZE_PATTERNS = (
    "device/mem_info_vram_total",
    "lmem_total_bytes",
    "device/tile*/physical_vram_size_bytes",
    "device/tile*/memory/physical_vram_size_bytes",
)
_CUDA_QUERY_TIMEOUT_S = 30
_LIST_UUIDS_SCRIPT = """
import ctypes, sys, uuid
cuda = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
count, device, data = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert not cuda.cuInit(0) and not cuda.cuDeviceGetCount(ctypes.byref(count))
for index in range(count.value):
    assert not cuda.cuDeviceGet(ctypes.byref(device), index) and not cuda.cuDeviceGetUuid(data, device)
    print(f"GPU-{uuid.UUID(bytes=data.raw)}")
"""
_WINDOWS_DRIVER_LIBRARIES = ("nvcuda.dll", "amdvlk64.dll", "amdhip64.dll", "ze_loader.dll")


def has_discrete_gpu() -> bool:
    if sys.platform == "win32":
        system_directory = Path(os.environ["SYSTEMROOT"], "System32")
        return any((system_directory / name).exists() for name in _WINDOWS_DRIVER_LIBRARIES)
    if Path("/etc/nv_tegra_release").exists():  # a Jetson's memory is unified
        return False
    return has_nvidia_device() or any(map(read_vram_bytes, list_drm_cards()))


def has_nvidia_device() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or Path("/dev/dxg").exists()  # the latter under WSL


def list_drm_cards() -> list[Path]:
    """Return each card's directory in sysfs. Names such as `card0-DP-1` are connectors."""
    return sorted(path for path in DRM_DIRECTORY.glob("card*") if path.name.removeprefix("card").isdigit())


def read_vram_bytes(card: Path) -> int:
    """Return the dedicated memory of an AMD or Intel card, or 0 if it is integrated or does not report any."""
    with suppress(OSError, ValueError):
        size_bytes = sum(int(path.read_text(), 0) for pattern in _VRAM_SIZE_PATTERNS for path in card.glob(pattern))
        return size_bytes if size_bytes > MAX_INTEGRATED_VRAM_BYTES else 0
    return 0


def list_uuids_in_cuda_order() -> list[str]:
    """Return nothing on failure. It asks in a child process, since a fork cannot use CUDA after `cuInit`."""
    with suppress(OSError, subprocess.SubprocessError):
        argv = (sys.executable, "-IS", "-c", _LIST_UUIDS_SCRIPT)
        return subprocess.check_output(
            argv, text=True, stderr=subprocess.DEVNULL, timeout=_CUDA_QUERY_TIMEOUT_S
        ).split()
    return []
