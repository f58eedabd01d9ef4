"""Tensors and torch models. The tests share their workers, because importing torch in each is slow.

The budget names a GPU, so that the scheduler sees a device other than host RAM. The weights stay on the CPU.
"""

import gc
import os
import sys
from types import SimpleNamespace

import pytest

import hotseat
from hotseat.backends.worker import launcher
from tests.support.gateway import wait_until

torch = pytest.importorskip("torch")

MIB = 1 << 20


@pytest.fixture(scope="module")
def initial_environment():
    return dict(os.environ)


@pytest.fixture(scope="module")
def shared_pool(initial_environment):
    options = {"initializer": __import__, "initargs": ("torch",)}
    with hotseat.ProcessPool(workers=2, budget={"cuda:0": 6 * MIB}, device="cpu", **options) as pool:
        yield pool


@pytest.fixture
def warm_start(initial_environment, monkeypatch):
    """A fork server has one environment, but each test has its own. So hide that from the launcher."""
    monkeypatch.setattr(launcher, "os", SimpleNamespace(environ=initial_environment, pathsep=os.pathsep))


@pytest.fixture
def pool(shared_pool):
    yield shared_pool
    for name in shared_pool.status().models:
        shared_pool.remove(name)


def build_four_mib_model():
    torch.manual_seed(0)
    return torch.nn.Linear(1024, 1024, bias=False)


def run_forward(model):
    return model(torch.ones(1024)).detach()


def test_tensors_keep_their_layout_shared_storage_and_class(pool):
    pool.add("none", load=str)
    large = torch.randn(1000, 1000)
    channels_last = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    tensors = [large, large.T[5:], large.bfloat16(), large[0] > 0, channels_last, torch.empty(0), torch.tensor(3)]
    tensors += [torch.nn.Parameter(large[1].clone()), torch.randn(3, dtype=torch.cfloat).conj()]
    special_tensors = [torch.eye(3).to_sparse(), torch.empty(3, device="meta")]
    *received_tensors, sparse, meta = pool.submit("none", lambda _, value: value, tensors + special_tensors).result()
    for sent, received in zip(tensors, received_tensors, strict=True):
        torch.testing.assert_close(received, sent, rtol=0, atol=0, check_stride=True)
        assert (type(received), received.requires_grad) == (type(sent), sent.requires_grad)
    received_tensors[0].zero_()
    assert not received_tensors[1].any()
    assert torch.equal(sparse.to_dense(), torch.eye(3))
    assert meta.is_meta


@pytest.mark.parametrize(
    "add_options",
    [
        {"load": build_four_mib_model, "loads_to_ram": True},
        {"model": build_four_mib_model()},
        {"load": build_four_mib_model, "memory": 4 * MIB, "loads_to_ram": True},
    ],
)
def test_torch_model_waits_in_ram_while_another_uses_the_device(pool, event_log, add_options):
    pool.add("a", **add_options)
    pool.add("b", **add_options)
    first_job = pool.submit("a", lambda model: event_log.run_job("a", "go") and run_forward(model))
    wait_until(lambda: event_log.get_pid("begin", "a"))
    second_job = pool.submit("b", run_forward)
    wait_until(lambda: pool.status().models["b"].state == "parked")
    assert pool.status().devices[0].used_bytes == 4 * MIB
    event_log.open_gate("go")
    for job in (first_job, second_job, pool.submit("a", run_forward)):
        assert torch.equal(job.result(), run_forward(build_four_mib_model()))


def test_loads_to_ram_is_learned_from_first_load(pool, event_log):
    pool.add("torch", load=build_four_mib_model, memory=4 * MIB, slots=1, ttl=0.1)
    pool.add("other", load=str, memory=4 * MIB)
    pool.submit("torch", run_forward).result()
    wait_until(lambda: pool.status().models["torch"].state == "unloaded")
    pool.submit("other", lambda _: event_log.run_job("other", "go"))
    wait_until(lambda: event_log.get_pid("begin", "other"))
    job = pool.submit("torch", lambda _: os.getpid())
    wait_until(lambda: pool.status().models["torch"].state == "parked")
    event_log.open_gate("go")
    assert job.result() != event_log.get_pid("begin", "other")


def test_model_that_cannot_be_offloaded_or_cannot_fit_raises(pool):
    pool.add("text", load=str, memory=MIB, loads_to_ram=True)
    pool.add("large", load=lambda: torch.nn.Linear(2048, 1024))
    with pytest.raises(hotseat.LoadFailed, match="no torch module"):
        pool.submit("text", len).result()
    with pytest.raises(hotseat.ModelTooLarge):
        pool.submit("large", run_forward).result()


@pytest.mark.skipif(sys.platform != "linux", reason="a fork server needs Linux")
@pytest.mark.usefixtures("warm_start")
def test_replacement_workers_start_warm_with_their_own_random_state(pool):
    def replace_worker():
        assert isinstance(pool.submit("a", lambda _: os._exit(1)).exception(), hotseat.WorkerLost)
        # The fork server freezes the objects that its imports have created.
        return pool.submit("a", lambda _: gc.get_freeze_count() > 100_000 and torch.initial_seed()).result()

    pool.add("a", load=str, memory=1)
    assert wait_until(replace_worker) != wait_until(replace_worker)


@pytest.mark.usefixtures("warm_start")
def test_growth_recycles_a_worker_unless_its_model_has_been_trained(pool):
    def keep_state(model, trains):
        model.state = b"x" * 80 * MIB
        if trains:
            with torch.no_grad():
                model.weight.zero_()
        return os.getpid()

    pool.add("a", load=build_four_mib_model)
    for trains in (False, True):
        pool.submit("a", run_forward).result()
        pid = pool.submit("a", keep_state, trains).result()
        assert (pool.submit("a", lambda _: os.getpid()).result() == pid) is trains
    assert not pool.submit("a", run_forward).result().any()
