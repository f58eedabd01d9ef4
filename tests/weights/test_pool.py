"""A pool's scheduling of torch models by their footprints."""

from collections import Counter
from functools import partial

import pytest

import hotseat
from tests.support.gateway import wait_until
from tests.support.modules import build_mlp, get_model_bytes, nn, run_forward, torch


def load_and_count(load_counts, name, seed):
    load_counts[name] += 1
    return build_mlp(seed=seed)


def record_uploads(monkeypatch):
    """Return a list that receives the size of each transfer to the device."""
    from hotseat.weights.transfer import DeviceTransfer

    sizes, upload = [], DeviceTransfer.upload
    monkeypatch.setattr(
        DeviceTransfer,
        "upload",
        lambda transfer, host_copy, size_bytes, buffer: (
            sizes.append(size_bytes) or upload(transfer, host_copy, size_bytes, buffer)
        ),
    )
    return sizes


def test_swap_transfers_only_the_bytes_that_exceed_the_budget(monkeypatch):
    upload_sizes, size_bytes = record_uploads(monkeypatch), get_model_bytes(build_mlp(depth=32))
    with hotseat.Pool(int(1.7 * size_bytes), device="cpu") as pool:
        for seed, name in enumerate("ab"):
            pool.add(name, build_mlp(depth=32, seed=seed))
        for name in "abab":
            upload_sizes.clear()
            result = pool.submit(name, run_forward, "cpu").result()
        assert 0.3 * size_bytes <= sum(upload_sizes) <= 0.35 * size_bytes
        assert torch.equal(result, run_forward(build_mlp(depth=32, seed=1), "cpu"))


def test_shared_component_is_counted_and_uploaded_once(monkeypatch):
    upload_sizes, shared = record_uploads(monkeypatch), build_mlp()
    with hotseat.Pool(2 * get_model_bytes(shared), device="cpu") as pool:
        for seed, name in enumerate("ab", 1):
            pool.add(name, nn.Sequential(shared, build_mlp(seed=seed)))
        for name in "abab":
            result = pool.submit(name, run_forward, "cpu").result()
        assert 5 <= sum(upload_sizes) / get_model_bytes(shared) < 5.1
        assert torch.equal(result, run_forward(nn.Sequential(build_mlp(), build_mlp(seed=2)), "cpu"))
        assert pool.status().devices[0].used_bytes == 2 * get_model_bytes(shared)


def test_growth_is_detected_while_resident_and_evicts_idle_models():
    with hotseat.Pool(int(2.2 * get_model_bytes(build_mlp())), device="cpu") as pool:
        for name in ("idle", "grows"):
            pool.add(name, build_mlp())
            pool.submit(name, len).result()
        pool.submit("grows", nn.Sequential.extend, build_mlp(depth=4)).result()
        wait_until(lambda: pool.submit("grows", len).result() and pool.status().models["idle"].state == "parked")
        assert pool.status().models["grows"].loads == 1


@pytest.mark.parametrize("job", [lambda model: model(torch.ones(128)).sum().backward(), nn.Module.half])
def test_gradients_and_replaced_weights_never_make_a_model_too_large(job):
    with hotseat.Pool(int(1.1 * get_model_bytes(build_mlp())), device="cpu") as pool:
        for name in "ab":
            pool.add(name, build_mlp())
        pool.submit("a", job).result()
        wait_until(
            lambda: (
                pool.submit("a", len).result() and pool.status().models["a"].size_bytes > get_model_bytes(build_mlp())
            )
        )
        assert [pool.submit(name, len).result() for name in "aba"] == [8, 8, 8]


def test_grown_model_is_allocated_its_new_size():
    with hotseat.Pool(int(2.2 * get_model_bytes(build_mlp())), device="cpu") as pool:
        pool.add("grows", build_mlp())
        pool.add("large", build_mlp(depth=16))
        pool.submit("grows", nn.Sequential.extend, build_mlp(depth=4)).result()
        pool.submit("large", len).result()
        with pool.use("grows"):
            assert pool.status().models["grows"].resident_bytes == get_model_bytes(build_mlp(depth=12))


def test_component_shared_during_a_lease_is_not_evicted_during_it():
    first, second = nn.ModuleDict({"vae": build_mlp()}), nn.ModuleDict({"unet": build_mlp(8)})
    with hotseat.Pool(int(1.5 * get_model_bytes(first)), device="cpu") as pool:
        pool.add("first", first)
        pool.add("second", second)
        pool.submit("first", len).result()
        with pool.use("second"):
            second["vae"] = first["vae"]
            addresses = [parameter.data_ptr() for parameter in second.parameters()]
            pool.unload("first")
            assert [parameter.data_ptr() for parameter in second.parameters()] == addresses
            assert pool.status().devices[0].used_bytes == get_model_bytes(second)


def test_model_that_has_shrunk_fits_again():
    model = build_mlp(depth=1)
    with hotseat.Pool(int(1.5 * get_model_bytes(model)), device="cpu") as pool:
        pool.add("model", model)
        pool.submit("model", nn.Sequential.append, nn.Linear(128, 512)).result()
        pool.unload("model")
        with pytest.raises(hotseat.ModelTooLarge):
            pool.submit("model", len).result()
        del model[1]
        assert pool.submit("model", len).result() == 1


def test_loaded_modules_are_offloaded_instead_of_loaded_again():
    load_counts = Counter()
    with hotseat.Pool(int(1.5 * get_model_bytes(build_mlp())), device="cpu") as pool:
        for seed, name in enumerate("ab"):
            pool.add(name, load=partial(load_and_count, load_counts, name, seed))
        for name in "ababab":
            result = pool.submit(name, run_forward, "cpu").result()
    assert torch.equal(result, run_forward(build_mlp(seed=1), "cpu"))
    assert load_counts == {"a": 1, "b": 1}


def test_loaded_modules_are_dropped_when_ram_is_short():
    load_counts, size_bytes = Counter(), get_model_bytes(build_mlp())
    with hotseat.Pool({"cuda:0": size_bytes, "ram": 2 * size_bytes}, device="cpu") as pool:
        for name in "abc":
            pool.add(name, load=partial(load_and_count, load_counts, name, 0))
            pool.submit(name, len).result()
        wait_until(lambda: pool.status().limits["ram"] == (2 * size_bytes, 2 * size_bytes))
        assert sorted(model.state for model in pool.status().models.values()) == ["parked", "ready", "unloaded"]


def test_loaded_module_that_is_larger_than_the_budget_streams():
    budget_bytes = get_model_bytes(build_mlp())
    with hotseat.Pool(budget_bytes, device="cpu") as pool:
        pool.add("large", load=partial(build_mlp, depth=16))
        for _ in range(2):
            with pool.use("large") as model:
                assert torch.equal(run_forward(model, "cpu"), run_forward(build_mlp(depth=16), "cpu"))
                assert (
                    pool.status().devices[0].used_bytes == budget_bytes == pool.status().models["large"].streamed_bytes
                )
            pool.unload("large")


def test_loaded_module_that_cannot_be_offloaded_is_unloaded_instead():
    with hotseat.Pool("64MiB", device="cpu") as pool:
        pool.add("lazy", load=lambda: nn.LazyLinear(4), memory="64MiB")
        pool.submit("lazy", id).result()
        with pool.reserve(memory="all"):
            assert pool.status().models["lazy"].state == "unloaded"


def test_worker_streams_a_model_that_is_larger_than_the_budget():
    def run_and_count_guards(model):
        return run_forward(model, "cpu", (1, 1024)), sum(type(each) is not nn.Parameter for each in model.parameters())

    with hotseat.ProcessPool(budget="40MiB", workers=1, device="cpu") as pool:
        pool.add("large", load=partial(build_mlp, 1024, 16))
        for _ in range(2):
            result, guard_count = pool.submit("large", run_and_count_guards).result()
            assert torch.equal(result, run_forward(build_mlp(1024, 16), "cpu", (1, 1024)))
            assert guard_count and pool.status().models["large"].streamed_bytes
