"""Copies another process's GPU memory to its host RAM and back, with the CUDA driver's checkpoint API."""

import ctypes
import platform
import sys
from collections.abc import Sequence
from functools import cache

LOCK_TIMEOUT_MS = 10_000  # for work that is still running on the GPU


def is_checkpoint_supported() -> bool:
    return _load_driver() is not None


def suspend_processes(pids: Sequence[int]) -> None:
    """Checkpoint `pids`. They may cooperate, so all are locked before any loses its GPU memory."""
    _call_driver("cuCheckpointProcessLock", pids, LOCK_TIMEOUT_MS)
    _call_driver("cuCheckpointProcessCheckpoint", pids)


def resume_processes(pids: Sequence[int]) -> None:
    _call_driver("cuCheckpointProcessRestore", pids)
    _call_driver("cuCheckpointProcessUnlock", pids)


def _call_driver(function_name: str, pids: Sequence[int], timeout_ms: int = 0) -> None:
    driver = _load_driver()
    assert driver
    # cuInit creates no context, so it allocates no GPU memory.
    if error_code := driver.cuInit(0):
        raise OSError(f"cuInit failed with CUDA error {error_code}")
    for pid in pids:
        # Each function takes a 64-byte struct. The only field in use is the first one of Lock's, its timeout.
        arguments = (ctypes.c_uint32 * 16)(timeout_ms)
        if error_code := getattr(driver, function_name)(pid, arguments):
            raise OSError(f"{function_name} failed for process {pid} with CUDA error {error_code}")


@cache
def _load_driver() -> ctypes.CDLL | None:
    if sys.platform != "linux" or platform.machine() != "x86_64":  # the only platform that the checkpoint API supports
        return None
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return driver if hasattr(driver, "cuCheckpointProcessLock") else None
