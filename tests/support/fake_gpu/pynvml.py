"""A fake NVML. The directory $FAKE_GPUS has `gpus.json`, and a file of MiB for each `<pid>.<gpu>` in use."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

NVML_ERROR_NOT_SUPPORTED = 3
_exit_times_s = {}


class NVMLError(Exception):
    def __init__(self, value):
        self.value = value


def _read_options():
    return json.loads(Path(os.environ["FAKE_GPUS"], "gpus.json").read_text())


def _list_allocations(index):
    """Yield each process's pid, whether it is running, and its bytes. Memory outlives its process by `late_s`."""
    for path in Path(os.environ["FAKE_GPUS"]).glob(f"[0-9]*.{index}"):
        pid = int(path.stem)
        try:
            is_alive = psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            is_alive = False
        if is_alive or time.time() < _exit_times_s.setdefault(pid, time.time()) + _read_options().get("late_s", 0):
            yield pid, is_alive, int(path.read_text()) << 20


def nvmlInit():
    pass


def nvmlDeviceGetCount():
    return len(_read_options()["mib"])


def nvmlDeviceGetHandleByIndex(index):
    return index


def nvmlDeviceGetName(index):
    return f"Fake {_read_options()['mib'][index]} MiB"


def nvmlDeviceGetUUID(index):
    return f"GPU-{index}abc"


def nvmlDeviceGetMemoryInfo(index):
    if not (total := _read_options()["mib"][index] << 20):
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    used = sum(size for _, _, size in _list_allocations(index))
    return SimpleNamespace(total=total, used=used, free=total - used)


def nvmlDeviceGetComputeRunningProcesses(index):
    ids = _read_options().get("ids", "true")
    pid_offset = 5_000_000 if ids == "foreign" else 0
    processes = [
        SimpleNamespace(pid=pid + pid_offset, usedGpuMemory=size)
        for pid, is_alive, size in _list_allocations(index)
        if is_alive
    ]
    return [] if ids == "hidden" else processes


def nvmlDeviceGetGraphicsRunningProcesses(index):
    return []
