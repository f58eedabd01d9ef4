import importlib.util
import logging

import psutil
import pytest

from hotseat.core import RAM, UNKNOWN_CAPACITY, WORKERS, DeviceSpec, MachineSpec
from hotseat.errors import Error
from hotseat.memory import CapacityTracker, MachineBudget, capacity, gpus
from hotseat.memory.process_meter import MemoryAccount, ProcessMeter
from hotseat.status import ReplicaStatus, Status
from hotseat.system.ram import HostRam
from tests.support.fake_gpu import FAKE_GPU_DIRECTORY, FakeGpus

MIB = 1 << 20


@pytest.fixture
def create_fake_gpus(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("fake_nvml", FAKE_GPU_DIRECTORY / "pynvml.py")
    nvml = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(nvml)
    monkeypatch.setattr(gpus, "_import_nvml", lambda: nvml)
    monkeypatch.setattr(gpus, "has_discrete_gpu", lambda: False)
    monkeypatch.setenv("FAKE_GPUS", str(tmp_path / "gpus"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda *sizes_mib: FakeGpus(tmp_path, sizes_mib)


def get_device_names(tracker):
    return [device.name for device in tracker.devices]


def test_external_usage_rises_immediately_falls_after_delay_and_ignores_noise(create_fake_gpus, monkeypatch):
    now_s = 0.0
    monkeypatch.setattr(capacity.time, "monotonic", lambda: now_s)
    fake_gpus = create_fake_gpus(10_000)
    tracker = CapacityTracker("auto", ram_budget_bytes=1)

    def sample_external_mib(used_mib, own_mib=0, reserved_mib=0):
        nonlocal now_s
        now_s += 2
        fake_gpus.allocate_external(used_mib)
        tracker.refresh_usage({"cuda:0": own_mib * MIB}, {"cuda:0": reserved_mib * MIB})
        return tracker.devices[0].external_bytes // MIB

    assert [sample_external_mib(used_mib) for used_mib in (100, 0, 100)] == [0, 0, 0]
    assert sample_external_mib(6000, own_mib=6000) == sample_external_mib(6000, reserved_mib=7000) == 0
    assert [sample_external_mib(used_mib) for used_mib in (4000, 0, 4000, 0, 0, 0)] == [4000] * 6
    assert [sample_external_mib(0) for _ in range(8)][-1] == 0


@pytest.mark.parametrize(
    "visible_devices, expected_ids",
    [
        (None, ["0", "1"]),
        ("1,7,0", [None]),
        ("1,0", ["1", "0"]),
        ("GPU-1a, 0", ["GPU-1a", "0"]),
        ("1,-1,0", [None]),
        ("", [None]),
    ],
)
def test_cuda_visible_devices_is_respected(create_fake_gpus, monkeypatch, visible_devices, expected_ids):
    create_fake_gpus(8000, 16_000)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    tracker = CapacityTracker("auto")
    environments = [tracker.build_environment((name,)) for name in get_device_names(tracker)]
    assert [environment.get("CUDA_VISIBLE_DEVICES") for environment in environments] == expected_ids
    assert [gpu.total_bytes // MIB for gpu in tracker.gpus][:1] == {None: [8000], "": []}.get(visible_devices, [16_000])


def test_server_enumerates_gpus_in_nvml_order(create_fake_gpus, monkeypatch):
    create_fake_gpus(8000, 16_000)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert CapacityTracker("auto").build_environment(("cuda:0",)) == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert CapacityTracker(None).build_environment(("cuda:0",)) == {}


def test_unified_memory_is_one_device(create_fake_gpus):
    create_fake_gpus(0)
    tracker = CapacityTracker("auto")
    assert (get_device_names(tracker), tracker.allocatable_ram_bytes) == (["cpu"], None)


def test_unified_memory_counts_once_and_is_seen_to_be_released(create_fake_gpus):
    fake_gpus = create_fake_gpus(0)
    meter, account = ProcessMeter(CapacityTracker("auto").gpus), MemoryAccount(lambda: [psutil.Process()])
    meter.begin_transition(account)
    fake_gpus.allocate_external(4000)
    meter.end_transition(account)
    assert meter.get_own_usage()[RAM] == account.ram.private_bytes + 4000 * MIB
    assert meter.close_account(account, lambda: fake_gpus.allocate_external(0))


def test_pool_measures_the_gpu_that_torch_lists_first(create_fake_gpus, monkeypatch):
    create_fake_gpus(8000, 16_000)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    monkeypatch.setattr(gpus, "list_uuids_in_cuda_order", lambda: ["GPU-1abc", "GPU-0abc"])
    assert MachineBudget("auto", None, MachineSpec()).capacity.gpus[0].total_bytes == 16_000 * MIB
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert MachineBudget("auto", None, MachineSpec()).capacity.gpus[0].total_bytes == 8000 * MIB


def test_unreadable_gpu_has_unknown_capacity_and_logs_warning(create_fake_gpus, monkeypatch, caplog):
    create_fake_gpus()
    monkeypatch.setattr(gpus, "has_discrete_gpu", lambda: True)
    with caplog.at_level(logging.WARNING, "hotseat"):
        assert CapacityTracker("auto").devices == (DeviceSpec("gpu", UNKNOWN_CAPACITY),)
    assert "one model runs at a time" in caplog.text


def test_budget_map_names_devices_and_ram(create_fake_gpus):
    create_fake_gpus(8000, 8000)
    tracker = CapacityTracker({"cuda:1": 5, "ram": 7})
    assert (tracker.devices, tracker.allocatable_ram_bytes) == ((DeviceSpec("cuda:1", 5),), 7)
    tracker = CapacityTracker({"cpu": 9, "ram": 7})
    assert (tracker.devices, tracker.allocatable_ram_bytes, tracker.gpus) == ((DeviceSpec("cpu", 7),), None, [])
    with pytest.raises(Error, match="cuda:2, but the visible GPUs are cuda:0, cuda:1"):
        CapacityTracker({"cuda:2": 5})


def test_poll_returns_machine_only_after_a_reliable_change(create_fake_gpus, monkeypatch):
    def build_status(replica_state):
        replica = ReplicaStatus(1, "a", replica_state, age_s=0, node="", device_bytes={}, leases=0, held=False)
        return Status(devices=(), limits={}, models={}, seats=(replica,), leases=(), queue=(), waiting=0)

    monkeypatch.setattr(capacity, "get_host_ram", lambda: HostRam(total_bytes=64_000 * MIB, used_bytes=0))
    fake_gpus = create_fake_gpus(10_000)
    budget = MachineBudget("auto", None, MachineSpec(limits={WORKERS: 2}))
    fake_gpus.allocate_external(4000)
    assert budget.poll_machine(build_status("loading"), lambda _: {}) is None
    assert budget.poll_machine(build_status("ready"), lambda _: None) is None
    machine = budget.poll_machine(build_status("ready"), lambda _: {"cuda:0": 1000 * MIB})
    assert (machine.devices[0].external_bytes, machine.limits.keys()) == (3000 * MIB, {WORKERS, RAM})
    assert budget.poll_machine(build_status("ready"), lambda _: {"cuda:0": 1000 * MIB}) is None
