"""When the device is the CPU, offloading must free RAM."""

import errno
import os
import subprocess
import sys

import psutil
import pytest

from hotseat.backends.inprocess.footprint import apply_footprint
from hotseat.core import DEVICE, RAM, ModelSpec
from hotseat.weights import Footprint
from tests.support.modules import build_mlp, get_model_bytes, run_forward, torch

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's accounting")


@pytest.fixture
def manager():
    from hotseat.weights.manager import WeightManager

    return WeightManager("cpu")


@linux_only
def test_offloading_frees_ram_and_leaves_no_file_or_descriptor(manager, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    process = psutil.Process()
    descriptor_count = process.num_fds()
    offloader = manager.register("model", build_mlp(1024, 16))
    offloader.restore()
    resident_bytes = process.memory_info().rss
    offloader.offload()
    assert resident_bytes - process.memory_info().rss > 0.9 * get_model_bytes(offloader.model)
    assert process.num_fds() <= descriptor_count
    assert not list(tmp_path.iterdir())
    assert any(str(tmp_path) in mapping.path for mapping in process.memory_maps())
    offloader.release()
    assert resident_bytes - process.memory_info().rss > 0.9 * get_model_bytes(offloader.model)
    del offloader
    assert not any(str(tmp_path) in mapping.path for mapping in process.memory_maps())


@linux_only
def test_full_disk_falls_back_to_ram_and_warns_once(manager, monkeypatch, caplog):
    def fail_allocation(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("os.posix_fallocate", fail_allocation)
    offloader = manager.register("model", build_mlp())
    for _ in range(2):
        offloader.restore()
        assert torch.equal(run_forward(offloader.model, "cpu"), run_forward(build_mlp(), "cpu"))
        offloader.offload()
    assert caplog.text.count("No space left") == 1


def test_misaligned_weights_give_bit_identical_outputs(manager):
    """Weights that are memory-mapped from a safetensors file are misaligned in the same way."""
    model = build_mlp(384)
    for layer in model:
        storage = torch.cat([torch.zeros(2), layer.weight.detach().flatten()]).untyped_storage()[8:]
        layer.weight.data = torch.empty(0).set_(storage, 0, (384, 384))
    expected = run_forward(model, "cpu", (1, 384))
    offloader = manager.register("model", model)
    for transition in (offloader.restore, offloader.release):
        transition()
        assert model[0].weight.data_ptr() % 64 == 8
        assert torch.equal(run_forward(model, "cpu", (1, 384)), expected)


@pytest.mark.parametrize(
    ("footprint", "declared_bytes", "expected"),
    [
        (Footprint(40, {"vae": 10}, 20), 0, 60),
        (Footprint(40, {"vae": 10}, 20), 90, 80),
        (Footprint(80, {"vae": 10}, 50), 0, 90),
        (Footprint(120, {}, 50), 0, 120),
        (Footprint(40, {}, 20, unmeasured_device_bytes=105), 0, 55),
        (Footprint(40, {}, 20, unmeasured_device_bytes=200), 0, 40),
    ],
)
def test_footprint_is_applied_to_the_model_spec(footprint, declared_bytes, expected):
    spec = apply_footprint(ModelSpec("m", {DEVICE: declared_bytes, RAM: 7}), footprint, capacity_bytes=100)
    assert spec.resources == {DEVICE: expected, RAM: 7}
    assert spec.min_device_bytes + sum(spec.shared_bytes.values()) == max(declared_bytes, footprint.weight_bytes)
    assert spec.shared_bytes == footprint.shared_bytes


def test_torch_helpers_do_not_import_torch():
    script = """
import sys
from hotseat.system.torch_runtime import free_cached_memory, is_out_of_memory, synchronize_devices
from hotseat.weights import is_torch_model
synchronize_devices(), free_cached_memory()
print(is_torch_model(object()), is_out_of_memory(MemoryError()), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True", "False"]
