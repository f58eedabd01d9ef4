"""Pools on a real GPU."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import hotseat
from tests.support.gateway import wait_until
from tests.support.modules import answer, mlp, same_state, size_of, torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICE = "cuda"
MIB = 1 << 20
WIDE = (4, 4096)


def wide(seed=0):
    """256 MiB."""
    return mlp(4096, 4, seed)


def test_threads_get_the_resident_answers_within_the_budget():
    models = {str(seed): wide(seed) for seed in range(4)}
    expected = {name: answer(copy.deepcopy(model).to(DEVICE), DEVICE, WIDE) for name, model in models.items()}
    with hotseat.Pool(budget=600 * MIB) as pool, ThreadPoolExecutor(8) as threads:
        for name, model in models.items():
            pool.add(name, model)
        weights = [parameter for model in models.values() for parameter in model.parameters()]

        def serve(name):
            with pool.use(name) as model:
                assert sum(weight.nbytes for weight in weights if weight.is_cuda) <= 600 * MIB
                return torch.equal(answer(model, DEVICE, WIDE), expected[name])

        assert all(threads.map(serve, list(models) * 40))
        assert sum(model.loads for model in pool.status().models.values()) > 4


def test_auto_leaves_room_for_a_first_pass_beside_what_others_use():
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - 3072 * MIB, dtype=torch.uint8, device=DEVICE)
    try:
        with hotseat.Pool() as pool:
            for name in "abc":
                pool.add(name, torch.nn.Sequential(wide(), wide(), wide(), wide()))
            (device,) = pool.status().devices
            assert 1024 * MIB < device.capacity_bytes - device.taken_bytes < 3072 * MIB
            for name in "abcabc":
                assert pool.submit(name, answer, DEVICE, (8192, 4096)).result().isfinite().all()
            assert pool.status().models["c"].size_bytes > (1024 + 256) * MIB
    finally:
        del ballast
        torch.cuda.empty_cache()


def test_models_whose_weights_fit_can_be_used_together_whatever_their_peaks():
    with hotseat.Pool(budget=600 * MIB) as pool:
        for name in "ab":
            pool.add(name, wide())
            pool.submit(name, answer, DEVICE, (8192, 4096)).result()
        with pool.use("a", "b") as (a, b):
            assert torch.equal(answer(a, DEVICE, WIDE), answer(b, DEVICE, WIDE))


def test_swap_between_equal_architectures_allocates_no_weight_memory():
    with hotseat.Pool(budget=size_of(wide())) as pool:
        for seed, name in enumerate("ab"):
            pool.add(name, wide(seed))
        for name in "ab":
            pool.submit(name, len).result()
        allocated_bytes = torch.cuda.memory_stats()["reserved_bytes.all.allocated"]
        pool.submit("a", len).result()
        assert torch.cuda.memory_stats()["reserved_bytes.all.allocated"] - allocated_bytes < size_of(wide()) / 4


def test_evicted_memory_that_is_not_reused_returns_to_the_driver():
    torch.cuda.empty_cache()
    baseline_bytes = torch.cuda.memory_reserved()

    def get_reserved_mib(_=None):
        return (torch.cuda.memory_reserved() - baseline_bytes) // MIB

    with hotseat.Pool(budget=size_of(wide())) as pool:
        pool.add("wide", wide())
        pool.add("narrow", mlp(3072, 7))  # 252 MiB, in blocks of 36 MiB
        for name in ("wide", "narrow") * 2:
            assert 250 < pool.submit(name, get_reserved_mib).result() < 300
        with pool.reserve(memory=size_of(wide())):
            assert get_reserved_mib() < 32


def train(model, between_steps):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(4):
        model(torch.ones(WIDE, device=DEVICE)).square().mean().backward()
        between_steps(step)
        optimizer.step()
        optimizer.zero_grad()


def test_a_holder_that_gives_way_is_moved_out_and_back_and_ends_the_same():
    model, twin, paused_on = wide(), wide().to(DEVICE), []
    train(twin, lambda step: None)
    with hotseat.Pool(budget=600 * MIB) as pool:
        pool.add("long", model)
        pool.add("short", torch.nn.Sequential(wide(), wide()))

        def between_steps(step):
            if step == 2:
                pool.submit("short", lambda _: paused_on.extend(p.device.type for p in model.parameters()), priority=1)
                wait_until(hotseat.give_way)

        with pool.use("long"):
            train(model, between_steps)
    assert "cpu" in paused_on
    assert same_state(model, twin)


def test_the_next_model_arrives_while_the_current_one_computes():
    finish = threading.Event()
    with hotseat.Pool(budget=1024 * MIB, max_running=1) as pool:
        for name in "ab":
            pool.add(name, wide())
        running = pool.submit("a", lambda _: finish.wait(60))
        wait_until(lambda: pool.status().leases)
        queued = pool.submit("b", answer, DEVICE, WIDE)
        wait_until(lambda: pool.status().models["b"].state == "ready")
        assert not queued.done()
        finish.set()
        assert running.result()


def test_worker_processes_swap_torch_models():
    def make():
        torch.manual_seed(0)
        return torch.nn.Linear(8192, 8192)

    def run(model):
        with torch.no_grad():
            model.bias.add_(1)
            return model.weight.device.type, model.bias.cpu()

    with hotseat.ProcessPool(workers=2, max_running=1, budget=size_of(make()) * 5, device=DEVICE) as pool:
        for name in "ab":
            pool.add(name, load=make, memory=size_of(make()) * 3)
        results = [pool.submit(name, run).result() for name in "abab"]
        assert pool.status().models["a"].loads == 2
    assert {kind for kind, _ in results} == {DEVICE}
    assert torch.equal(results[2][1], make().bias.detach() + 1 + 1)
