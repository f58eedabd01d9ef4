import copy

import pytest

import hotseat
from tests.support.gateway import wait_until
from tests.support.pools import TIMEOUT_S, run_in_background

torch = pytest.importorskip("torch")
BUDGET = "5MiB"  # fits one build_network, but not two


def build_network():
    return torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(4)))


def test_swapped_modules_keep_their_edits_and_are_usable_after_removal():
    modules = {name: build_network() for name in "ab"}
    reference_modules, inputs = copy.deepcopy(modules), torch.randn(2, 512)
    with hotseat.Pool(budget=BUDGET, device="cpu") as pool, torch.no_grad():
        for name, module in modules.items():
            pool.add(name, module)
        for name in "abab":
            with pool.use(name) as module:
                assert torch.equal(module(inputs), reference_modules[name](inputs))
                for edited_module in (module, reference_modules[name]):
                    edited_module[0].weight.mul_(2)
        assert [model.loads for model in pool.status().models.values()] == [2, 2]
        assert pool.remove("a") is modules["a"]
    assert all(torch.equal(modules[name](inputs), reference_modules[name](inputs)) for name in "ab")


def test_paused_holder_is_offloaded_and_training_result_is_unchanged():
    def run_training(module, after_step):
        optimizer = torch.optim.SGD(module.parameters(), lr=0.1)
        for step in range(4):
            module(torch.ones(2, 512)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step(step)
        return module(torch.ones(2, 512))

    module = build_network()
    expected_output = run_training(copy.deepcopy(module), str)
    with hotseat.Pool(budget=BUDGET, device="cpu") as pool:
        pool.add("long", module)
        pool.add("tool", build_network())
        job = pool.submit("long", run_training, lambda step: step == 1 and wait_until(hotseat.give_way))
        wait_until(job.running)
        tool_lease = run_in_background(pool.use("tool", priority=1).acquire).result(TIMEOUT_S)
        assert pool.status().models["long"].state == "parked"
        tool_lease.release()
        assert torch.equal(job.result(TIMEOUT_S), expected_output)
