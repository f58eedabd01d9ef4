"""Page-locking, staging and activation peaks, against a fake of torch.cuda. tests/gpu runs the same checks on a GPU."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.support.modules import QuantizedTensor, build_mlp, get_model_bytes, run_forward, torch

MIB = 1 << 20


class FakeCudaRuntime:
    def __init__(self):
        self.pinned_bytes_by_address, self.error_code = {}, 0

    def cudaHostRegister(self, address, size_bytes, flags):
        if not self.error_code:
            self.pinned_bytes_by_address[address] = size_bytes
        return self.error_code

    def cudaHostUnregister(self, address):
        del self.pinned_bytes_by_address[address]

    def cudaGetErrorString(self, code):
        return "operation not permitted"


@pytest.fixture
def runtime(monkeypatch):
    runtime = FakeCudaRuntime()
    fakes = dict.fromkeys(("Stream", "Event", "default_stream", "current_stream", "synchronize"), Mock())
    fakes["is_current_stream_capturing"] = lambda: False
    fakes |= dict.fromkeys(("stream", "device"), nullcontext)
    fakes["cudart"] = lambda: runtime
    fakes["get_device_properties"] = lambda _: SimpleNamespace(total_memory=64 * MIB, is_integrated=False)
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.Tensor, "record_stream", Mock())
    monkeypatch.setattr("hotseat.weights.transfer.STAGING_BUFFER_BYTES", 10_000)
    return runtime


def register_model(model, max_pinned_bytes):
    from hotseat.weights.manager import WeightManager
    from hotseat.weights.transfer import CudaTransfer

    manager = WeightManager("cpu")
    manager.transfer = CudaTransfer(torch.device("cpu"), max_pinned_bytes)
    return manager.register("model", model)


def test_host_buffers_are_pinned_at_their_size_and_unpinned_when_freed(runtime, caplog):
    offloader = register_model(build_mlp(), max_pinned_bytes=MIB)
    assert (
        get_model_bytes(build_mlp())
        <= sum(runtime.pinned_bytes_by_address.values())
        < get_model_bytes(build_mlp()) * 1.02
    )
    retained_view = offloader.model[0].weight.data
    offloader.release()
    assert len(runtime.pinned_bytes_by_address) == 1
    del retained_view
    assert not runtime.pinned_bytes_by_address
    assert not caplog.records


@pytest.mark.parametrize("cause", ["RAM budget", "refused"])
def test_unpinned_fallback_works_and_warns_once(runtime, cause, caplog):
    runtime.error_code = cause == "refused"
    offloader, twin = register_model(build_mlp(), max_pinned_bytes=MIB if runtime.error_code else 200_000), build_mlp()
    assert sum(runtime.pinned_bytes_by_address.values()) <= 200_000
    for _ in range(2):
        offloader.restore()
        assert torch.equal(run_forward(offloader.model, "cpu"), run_forward(twin, "cpu"))
        for model in (offloader.model, twin):
            model[-1].weight.data.mul_(2)
        offloader.offload()
    assert len(caplog.records) == 1
    assert cause in caplog.text
    offloader.release()


@pytest.mark.parametrize("max_pinned_bytes", [2 * MIB, 0], ids=["pinned", "on disk"])
def test_streaming_waits_on_events_and_never_synchronizes_the_device(runtime, monkeypatch, max_pinned_bytes):
    offloader, twin = register_model(build_mlp(depth=16), max_pinned_bytes), build_mlp(depth=16)
    offloader.restore(get_model_bytes(twin) // 2)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "synchronize", lambda *_: pytest.fail("synchronized"))
        for _ in range(2):
            for model in (offloader.model, twin):
                model[0].weight.data.mul_(2)
            assert torch.equal(run_forward(offloader.model, "cpu"), run_forward(twin, "cpu"))
    assert torch.cuda.current_stream().wait_event.call_count >= 16
    offloader.release()
    assert len(runtime.pinned_bytes_by_address) <= 4, "only the staging buffers may remain"


@pytest.mark.parametrize("is_inference_model", [False, True])
def test_wrapper_subclass_reports_the_device_of_its_inner_tensors(monkeypatch, is_inference_model):
    from hotseat.weights.manager import WeightManager

    monkeypatch.setattr(torch.cuda, "_lazy_init", Mock())
    with torch.inference_mode(is_inference_model):
        model = build_mlp(depth=1)
        quantized = QuantizedTensor.from_weight(model[0].weight)
        weight = QuantizedTensor(SimpleNamespace(shape=quantized.shape, device="cuda:0"), quantized.scales)
    weight.integers = quantized.integers
    model.register_buffer("quantized", weight)
    assert weight.is_cuda
    WeightManager("cpu").register("model", model)
    assert weight.is_cpu
    assert torch.equal(weight * 1, quantized * 1)


def test_peak_is_attributed_to_the_models_that_ran(monkeypatch):
    from hotseat.weights.activation_profiler import ActivationProfiler

    profiler = ActivationProfiler(torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", Mock())

    def sample_peaks_mib(names, peak_mib, current_mib):
        stats = {"allocated_bytes": {"all": {"peak": peak_mib * MIB, "current": current_mib * MIB}}}
        monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda _: stats)
        for name in names:
            profiler.record_use(name)
        profiler.sample_peak()
        return [profiler.get_peak_bytes(name) and profiler.get_peak_bytes(name) // MIB for name in "ab"]

    assert sample_peaks_mib("", 9000, 9000) == [None, None]
    assert sample_peaks_mib("a", 9000 + 1024, 9000) == [1152, None]
    assert sample_peaks_mib("b", 9000, 2000) == [1152, 0], "an offloaded model's weights do not count as activations"
    assert sample_peaks_mib("ab", 2000 + 1024 + 512, 2000) == [1440, 288]
    assert sample_peaks_mib("a", 2000, 2000) == [1440, 288], "one small forward pass does not lower the peak"
    assert [sample_peaks_mib("a", 2000, 2000) for _ in range(1000)][-1] == [0, 288]
