"""AMD and Intel GPUs, as fixtures of sysfs and /proc."""

import os

import psutil
import pytest

from hotseat.core import RAM, UNKNOWN_CAPACITY
from hotseat.memory import CapacityTracker, drm_gpus
from hotseat.memory.process_meter import MemoryAccount, ProcessMeter
from hotseat.system import gpu_detection
from tests.support.model_stores import write_files

GIB = 1 << 30

pytestmark = pytest.mark.skipif(gpu_detection.has_nvidia_device(), reason="an NVIDIA GPU takes precedence")


class FakeDrm:
    def __init__(self, directory):
        self.directory = directory
        (directory / "drm").mkdir()
        (directory / "proc").mkdir()

    def add_card(self, index, driver, sizes_gib):
        device = self.directory / f"pci/0000:0{index}:00.0"
        write_files(device, {"uevent": b"", **{name: b"%d\n" % (size * GIB) for name, size in sizes_gib.items()}})
        (device / "driver").symlink_to(self.directory / driver)
        for name in (f"card{index}", f"card{index}-DP-1"):
            (self.directory / "drm" / name).mkdir()
            (self.directory / "drm" / name / "device").symlink_to(device)

    def open_client(self, pid, descriptor, client_id, fields, card_index=0):
        text = f"pos:\t0\ndrm-client-id:\t{client_id}\ndrm-pdev:\t0000:0{card_index}:00.0\n{fields}\n"
        directory = write_files(self.directory / f"proc/{pid}", {f"fdinfo/{descriptor}": text.encode()})
        (directory / "fd").mkdir(exist_ok=True)
        (directory / f"fd/{descriptor}").symlink_to("/dev/dri/renderD128")


@pytest.fixture
def drm(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_detection, "DRM_DIRECTORY", tmp_path / "drm")
    monkeypatch.setattr(drm_gpus, "PROC_DIRECTORY", tmp_path / "proc")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return FakeDrm(tmp_path)


def test_amd_card_has_capacity_and_usage_by_process(drm):
    drm.add_card(0, "amdgpu", {"mem_info_vram_total": 32, "mem_info_vram_used": 7})
    drm.add_card(1, "amdgpu", {"mem_info_vram_total": 0.5, "mem_info_vram_used": 0})
    for descriptor in (3, 4):
        drm.open_client(7, descriptor, 1, "drm-total-vram:\t3 GiB\ndrm-resident-vram:\t2048 MiB\ndrm-total-gtt:\t9 MiB")
    drm.open_client(7, 5, 2, "drm-memory-vram:\t1048576 KiB")
    drm.open_client(7, 6, 3, "drm-memory-vram:\t4 KiB", card_index=1)
    tracker = CapacityTracker("auto")
    (device,) = tracker.devices
    assert (device.name, device.capacity_bytes, device.external_bytes) == ("gpu", 31 * GIB, 7 * GIB)
    assert tracker.gpus[0].read_process_bytes([7, 8]) == {7: 3 * GIB}
    assert [device.name for device in CapacityTracker("auto", "cuda:0").devices] == ["cuda:0"]


def test_intel_cards_are_one_device_unless_a_variable_selects_among_them(drm, monkeypatch):
    drm.add_card(0, "xe", {"tile0/physical_vram_size_bytes": 16})
    drm.add_card(1, "xe", {"tile0/memory/physical_vram_size_bytes": 16})
    drm.open_client(7, 3, 1, "drm-resident-vram0:\t2097152 KiB\ndrm-total-cycles-rcs:\t7655")
    drm.open_client(8, 3, 1, "drm-total-local0:\t1024 MiB\ndrm-total-stolen-local0:\t4 MiB", card_index=1)
    (device,) = CapacityTracker("auto").devices
    assert (device.capacity_bytes, device.external_bytes) == (31 * GIB, 3 * GIB)
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "1")
    assert CapacityTracker("auto").devices[0].capacity_bytes == UNKNOWN_CAPACITY


def test_integrated_gpu_memory_counts_as_own_ram(drm):
    drm.add_card(0, "amdgpu", {"mem_info_vram_total": 0.5})
    drm.open_client(os.getpid(), 3, 1, "drm-resident-gtt:\t5120 MiB")
    tracker = CapacityTracker("auto")
    meter, account = ProcessMeter(tracker.gpus), MemoryAccount(lambda: [psutil.Process()])
    meter.begin_transition(account)
    meter.end_transition(account)
    assert tracker.is_ram_device
    assert meter.get_own_usage()[RAM] == account.ram.private_bytes + 5 * GIB
