"""The budget, measured as this process's resident set."""

import gc
import os
import sys
from functools import partial

import psutil
import pytest

import hotseat
from tests.support.modules import build_mlp, get_model_bytes, run_forward, torch

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's accounting")

MIB = 1 << 20
WIDTH = 1024  # a layer has 4 MiB


@pytest.fixture
def get_growth_mib():
    run_forward(build_mlp(WIDTH, 1), "cpu", (4, WIDTH))  # torch's own first allocations
    gc.collect()
    initial_bytes = psutil.Process().memory_info().rss
    return lambda: (psutil.Process().memory_info().rss - initial_bytes) / MIB


def save_checkpoint(path, model):
    safetensors.save_file(model.state_dict(), path)
    return path


def load_checkpoint(path):
    state = safetensors.load_file(path)
    with torch.device("meta"):
        model = build_mlp(len(state["0.bias"]), len(state) // 2)
    model.load_state_dict(state, assign=True)
    return model


def test_close_leaves_offloaded_models_on_disk(get_growth_mib):
    models = []
    with hotseat.Pool("40MiB", device="cpu") as pool:
        for index in range(3):
            models.append(torch.nn.Linear(3 * WIDTH, 3 * WIDTH, bias=False))  # 36 MiB, so malloc maps it
            models[-1].weight.data.fill_(index)
            pool.add(str(index), models[-1])
            pool.submit(str(index), id).result()
    assert get_growth_mib() < 30
    assert [model.weight[-1, -1].item() for model in models] == [0, 1, 2]


def test_ram_that_parked_models_keep_counts_without_being_declared(get_growth_mib):
    with hotseat.Pool("100MiB", device="cpu") as pool:
        for name in "abcdef":
            pool.add(name, load=lambda: b"x" * (40 * MIB), wake=len, park=len, memory="40MiB")
        for name in "abcdefabc":
            with pool.use(name):
                pass
        assert get_growth_mib() < 100


def test_catalogue_of_checkpoints_needs_no_copies(tmp_path, monkeypatch, request):
    path = save_checkpoint(tmp_path / "blob", build_mlp(WIDTH, 4))
    expected = run_forward(load_checkpoint(path), "cpu", (4, WIDTH))
    monkeypatch.setattr("hotseat.weights.host_storage.create_backing_file", lambda _: pytest.fail("copied"))
    get_growth_mib = request.getfixturevalue("get_growth_mib")
    with hotseat.Pool("40MiB", device="cpu") as pool:
        for index in range(12):
            pool.add(str(index), load=partial(load_checkpoint, path))
        for index in (*range(12), 0, 5):
            assert torch.equal(pool.submit(str(index), run_forward, "cpu", (4, WIDTH)).result(), expected)
            assert get_growth_mib() < 40 + 8


def test_streaming_stays_within_the_budget(tmp_path, request):
    model = load_checkpoint(save_checkpoint(tmp_path / "model.safetensors", build_mlp(WIDTH, 24)))
    get_growth_mib, samples_mib = request.getfixturevalue("get_growth_mib"), []
    for layer in model:
        layer.register_forward_hook(lambda *_: samples_mib.append(get_growth_mib()))
    with hotseat.Pool("40MiB", device="cpu") as pool:
        pool.add("model", model)
        for _ in range(2):
            pool.submit("model", run_forward, "cpu", (4, WIDTH)).result()
    assert max(samples_mib) < 40 + 8


@pytest.mark.parametrize("is_edited_before_add", [False, True])
def test_edit_of_mapped_weights_survives_and_never_reaches_the_file(tmp_path, is_edited_before_add):
    path = save_checkpoint(tmp_path / "model.safetensors", twin := build_mlp())
    model, contents = load_checkpoint(path), path.read_bytes()
    with hotseat.Pool(get_model_bytes(twin), device="cpu") as pool:
        for each in (model, twin) if is_edited_before_add else ():
            each[2].weight.data.neg_()
        pool.add("model", model)
        for each in (model, twin):
            each[3].weight.data.neg_()
        for _ in range(2):
            with pool.use("model"):
                for each in (model, twin):
                    each[4].weight.data.mul_(2)
            pool.unload("model")
    assert all(map(torch.equal, model.parameters(), twin.parameters()))
    assert path.read_bytes() == contents


def test_checkpoint_that_is_overwritten_in_place_never_gives_other_weights(tmp_path):
    path = save_checkpoint(tmp_path / "model.safetensors", build_mlp())
    other_contents = save_checkpoint(tmp_path / "other", build_mlp(seed=1)).read_bytes()
    with hotseat.Pool("8MiB", device="cpu") as pool:
        for name in ("resident", "offloaded"):
            pool.add(name, load_checkpoint(path))
        expected = pool.submit("resident", run_forward, "cpu").result()
        path.write_bytes(other_contents)
        os.utime(path, (0, 0))
        pool.unload("resident")
        assert torch.equal(pool.submit("resident", run_forward, "cpu").result(), expected)
        with pytest.raises(hotseat.Error, match=r"model\.safetensors was overwritten"):
            pool.use("offloaded").acquire()
