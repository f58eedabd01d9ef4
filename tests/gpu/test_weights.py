"""The weight offloader's tests on CUDA, and CUDA-only behavior: pinning, activation peaks and out-of-memory errors."""

import pytest

from hotseat.errors import OutOfMemory
from tests.support.modules import build_mlp, get_model_bytes, nn, run_forward, torch
from tests.weights.test_offloader import *  # noqa: F403
from tests.weights.test_offloader import offload_and_restore, restore_with_twin

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
MIB = 1 << 20
WIDE_INPUT_SHAPE = (4, 4096)


@pytest.fixture
def device():
    return "cuda"


def build_wide_mlp():
    return build_mlp(4096, 4)


def test_offload_returns_the_memory_to_the_driver(manager, device):
    offloader, _ = restore_with_twin(manager, build_wide_mlp(), device)
    free_bytes = torch.cuda.mem_get_info()[0]
    offloader.offload()
    assert torch.cuda.mem_get_info()[0] - free_bytes >= get_model_bytes(offloader.model)
    assert all(parameter.is_pinned() for parameter in offloader.model.parameters())


def test_edit_queued_on_another_stream_survives_offloading(manager, device):
    offloader, twin = restore_with_twin(manager, build_wide_mlp(), device)
    twin[0].weight.data.add_(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        offloader.model[0].weight.data.add_(1)
    offload_and_restore(offloader)
    assert torch.equal(offloader.model[0].weight, twin[0].weight)


def test_restore_does_not_wait_for_another_models_queued_work(manager, device):
    offloader, twin = restore_with_twin(manager, build_wide_mlp(), device)
    offloader.offload()
    torch.cuda._sleep(4_000_000_000)
    offloader.restore()
    assert not torch.cuda.current_stream().query()
    assert torch.equal(
        run_forward(offloader.model, device, WIDE_INPUT_SHAPE), run_forward(twin, device, WIDE_INPUT_SHAPE)
    )


@pytest.mark.parametrize("cause", ["RAM budget", "refused"])
def test_unpinned_fallback_works_and_warns_once(device, cause, caplog, monkeypatch):
    from hotseat.weights.manager import WeightManager

    manager = WeightManager(device, max_pinned_bytes=100 * MIB if cause == "RAM budget" else None)
    if cause == "refused":
        host_register = torch.cuda.cudart().cudaHostRegister
        monkeypatch.setattr(
            torch.cuda.cudart(), "cudaHostRegister", lambda address, size, flags: host_register(0, 0, 0)
        )
    offloader, twin = restore_with_twin(manager, build_wide_mlp(), device)
    for model in (offloader.model, twin):
        model[3].weight.data.mul_(2)
    offload_and_restore(offloader)
    assert torch.equal(
        run_forward(offloader.model, device, WIDE_INPUT_SHAPE), run_forward(twin, device, WIDE_INPUT_SHAPE)
    )
    offloader.offload()
    assert not offloader.model[3].weight.is_pinned()
    assert len(caplog.records) == 1
    assert cause in caplog.text
    offloader.release()


def test_host_buffers_are_unpinned_when_freed(manager):
    for _ in range(3):
        manager.register("model", build_wide_mlp()).release()
    assert not manager.transfer.pinned_storage.pinned_bytes_by_address


def test_activation_peak_of_a_forward_pass_is_measured(manager, device, resize_events):
    offloader, _ = restore_with_twin(manager, build_mlp(), device)
    run_forward(offloader.model, device, (500_000, 128))
    offloader.record_use()
    assert 500 * MIB < offloader.footprint.peak_bytes < 1000 * MIB
    assert resize_events[-1] == {"model"}


def test_full_device_fails_a_restore_but_not_an_offload(manager, device):
    offloader, twin = restore_with_twin(manager, build_wide_mlp(), device)
    other = manager.register("other", build_wide_mlp())
    for model in (offloader.model, twin):
        model[0].weight.data.add_(1)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + 100 * MIB) / manager.transfer.total_device_bytes
    )
    try:
        allocated_bytes = torch.cuda.memory_allocated()
        with pytest.raises(OutOfMemory):
            other.restore()
        assert torch.cuda.memory_allocated() == allocated_bytes
        torch.cuda.set_per_process_memory_fraction(0.0)
        offloader.offload()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    offloader.restore()
    assert torch.equal(offloader.model[0].weight, twin[0].weight)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_and_cuda_graphs_use_the_restored_weights(manager, device, mode):
    model = torch.compile(build_mlp(depth=2), mode=mode)
    offloader, fillers = manager.register("model", model), []
    offloader.restore()
    expected = run_forward(model, device)
    for _ in range(4):
        offloader.offload()
        fillers.append(torch.zeros(get_model_bytes(model), device=device))  # forces a restore to another address
        offloader.restore()
        assert torch.equal(run_forward(model, device), expected)


@pytest.mark.filterwarnings("error")
def test_recurrent_network_output_is_bit_identical(manager, device):
    offloader, twin = restore_with_twin(manager, nn.LSTM(64, 64, 2), device)
    inputs = torch.randn(5, 3, 64, device=device)
    for _ in range(2):
        with torch.no_grad():
            assert torch.equal(offloader.model(inputs)[0], twin(inputs)[0])
        offload_and_restore(offloader)


def test_registration_offloads_a_model_that_is_on_the_gpu(manager, device):
    model = build_wide_mlp().to(device)
    allocated_bytes = torch.cuda.memory_allocated()
    manager.register("model", model)
    assert allocated_bytes - torch.cuda.memory_allocated() >= get_model_bytes(model)


def test_torchao_model_output_is_bit_identical(manager, device):
    quantization = pytest.importorskip("torchao.quantization")
    model, twin = build_mlp(), build_mlp()
    for module in (model, twin):
        quantization.quantize_(module, quantization.Int8WeightOnlyConfig())
    offloader = manager.register("model", model)
    offloader.restore()
    offload_and_restore(offloader)
    assert offloader.footprint.weight_bytes < get_model_bytes(build_mlp()) / 3
    assert torch.equal(run_forward(model, device), run_forward(twin.to(device), device))
