"""A process pool on a real GPU."""

import pytest

import hotseat
from tests.support.event_log import EventLog
from tests.support.gateway import wait_until

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

MIB = 1 << 20


def build_1_gib_model():
    torch.manual_seed(0)
    return torch.nn.Linear(16384, 16384, bias=False)


def run_forward(model):
    assert model.weight.is_cuda
    with torch.no_grad():
        return model(torch.ones(16384, device="cuda"))


def trigger_device_side_assert(_):
    torch.ones(2, device="cuda")[torch.tensor([9], device="cuda")]


def test_models_load_to_ram_swap_on_the_gpu_and_survive_a_failed_cuda_context(tmp_path):
    event_log = EventLog(tmp_path)
    torch.ones(1, device="cuda")  # a forked worker could not use the GPU after this
    with hotseat.ProcessPool(workers=2, budget=1600 * MIB) as pool:
        pool.add("a", load=build_1_gib_model)
        pool.add("b", load=build_1_gib_model, memory="1GiB", loads_to_ram=True)
        first = pool.submit("a", lambda model: event_log.run_job("a", "go") and run_forward(model))
        try:
            wait_until(lambda: first.done() or event_log.get_pid("begin", "a"))
            second = pool.submit("b", run_forward)
            wait_until(lambda: second.done() or pool.status().models["b"].state == "parked")
            assert not second.done()
        finally:
            event_log.open_gate("go")
        assert not first.result().is_cuda
        assert torch.equal(first.result(), second.result())
        with pytest.raises(hotseat.WorkerLost, match="GPU context failed"):
            pool.submit("b", trigger_device_side_assert).result()
        assert torch.equal(first.result(), pool.submit("b", run_forward).result())
