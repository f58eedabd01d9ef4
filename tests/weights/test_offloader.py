"""The weight offloader, compared with a twin of each model that stays on the device."""

import copy
import io
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hotseat.errors import Error, OutOfMemory
from hotseat.weights import is_torch_model
from tests.support.modules import (
    LoraLinear,
    OpaqueTensor,
    QuantizedTensor,
    build_diffusion_pipeline,
    build_mlp,
    generate_image,
    get_model_bytes,
    has_equal_state,
    nn,
    run_forward,
    torch,
)


@pytest.fixture
def resize_events():
    """The set of model names in each call of `on_resize`."""
    return []


@pytest.fixture
def manager(device, resize_events, caplog):
    from hotseat.weights.manager import WeightManager

    manager = WeightManager(
        device, on_resize=lambda changed: resize_events.append({offloader.name for offloader in changed})
    )
    offloaders, register = [], manager.register
    manager.register = lambda name, model: offloaders.append(offloader := register(name, model)) or offloader
    yield manager
    for offloader in offloaders:
        offloader.release()


@pytest.fixture
def upload_sizes(manager, monkeypatch):
    """The size of each transfer to the device."""
    sizes, upload = [], manager.transfer.upload
    monkeypatch.setattr(
        manager.transfer,
        "upload",
        lambda host_copy, size_bytes, buffer: sizes.append(size_bytes) or upload(host_copy, size_bytes, buffer),
    )
    return sizes


def restore_with_twin(manager, model, device):
    twin = copy.deepcopy(model).to(device)
    offloader = manager.register("model", model)
    offloader.restore()
    return offloader, twin


def offload_and_restore(offloader, retained_bytes=0):
    offloader.offload(retained_bytes)
    offloader.restore()


def get_resident_bytes(manager, *offloaders):
    blocks = {block for offloader in offloaders for block in manager.registry.get_blocks(offloader)}
    return sum(block.size_bytes for block in blocks if block.device_buffer is not None)


def test_outputs_are_bit_identical_and_unchanged_weights_are_not_copied_back(manager, device, monkeypatch, caplog):
    offloader, twin = restore_with_twin(manager, build_mlp(512, 4), device)
    monkeypatch.setattr("hotseat.weights.blocks.WeightBlock.write_back", lambda block: pytest.fail("copied"))
    for _ in range(3):
        assert torch.equal(run_forward(offloader.model, device, (4, 512)), run_forward(twin, device, (4, 512)))
        offload_and_restore(offloader)
    assert offloader.footprint.weight_bytes == get_model_bytes(twin)
    assert not caplog.records


def test_ties_views_layouts_and_dtypes_are_preserved(manager, device):
    model = nn.Module()
    model.conv = nn.Conv2d(8, 8, 3).to(memory_format=torch.channels_last)
    model.embed, model.head = nn.Embedding(50, 16), nn.Linear(16, 50)
    model.head.weight = model.embed.weight
    model.rows = nn.Parameter(model.embed.weight.data[10:20].T)
    model.plain_view = model.embed.weight.data[5]
    model.register_buffer("expanded", torch.arange(3.0).expand(5, 3), persistent=False)
    model.register_buffer("empty", torch.empty(0))
    for dtype in (torch.bool, torch.int8, torch.bfloat16, torch.float8_e4m3fn, torch.complex128):
        model.register_buffer(f"of_{dtype.itemsize}_{str(dtype)[6:]}", torch.ones(3).to(dtype))
    tensors = [*model.parameters(), *model.buffers(), model.plain_view]
    expected = [(tensor.dtype, tensor.stride(), tensor.tolist()) for tensor in tensors]
    offloader = manager.register("model", model)
    offloader.restore()
    offload_and_restore(offloader)
    assert {tensor.device.type for tensor in tensors} == {device}
    assert [(tensor.dtype, tensor.stride(), tensor.tolist()) for tensor in tensors] == expected
    assert offloader.footprint.weight_bytes == get_model_bytes(model)
    for value, action in ((7.0, lambda: offload_and_restore(offloader)), (8.0, offloader.release), (9.0, lambda: None)):
        model.head.weight.data.fill_(value)
        action()
        assert model.head.weight is model.embed.weight
        assert model.rows.unique().tolist() == model.plain_view.unique().tolist() == [value]


def swap_elements(flat, first, second):
    flat[[first, second]] = flat[[second, first]]


EDITS = {
    "in place": lambda model: model[0].weight.mul_(2),
    "through data": lambda model: model[1].weight.data.add_(1),
    "one bit": lambda model: model[2].weight.data.view(torch.int32)[77, 5].bitwise_xor_(1),
    "the last bias": lambda model: model[-1].bias.data[-1].add_(1),
    "neighbors swapped": lambda model: swap_elements(model[1].weight.data.view(-1), 0, 2),
    "swapped one checksum row apart": lambda model: swap_elements(model[1].weight.data.view(-1), 0, 2 * 4093),
    "rows swapped": lambda model: swap_elements(model[1].weight.data, 3, 100),
    "top bits only": lambda model: model[1].weight.data[:, 1::2].neg_(),
    "new data": lambda model: setattr(model[1].weight, "data", model[1].weight.data * 3),
    "transposed data": lambda model: setattr(model[1].weight, "data", model[1].weight.data.T),
    "new parameter": lambda model: setattr(model[1], "weight", nn.Parameter(model[1].weight * 3)),
    "newly tied": lambda model: setattr(model[1], "weight", model[5].weight),
    "layers reordered": lambda model: model.insert(0, model.pop(4)),
    "a layer removed": lambda model: model.pop(2),
    "LoRA added": lambda model: model.__setitem__(3, LoraLinear(model[3])),
    "a state loaded": lambda model: model.load_state_dict(build_mlp(seed=5).state_dict()),
    "cast and back": lambda model: model.half().float(),
    "parametrized": lambda model: nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh()),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("is_offloaded", [False, True], ids=["in a lease", "while offloaded"])
def test_edit_survives_offloading(manager, device, edit, is_offloaded):
    offloader, twin = restore_with_twin(manager, build_mlp(), device)
    if is_offloaded:
        offloader.offload()
    with torch.no_grad():
        edit(offloader.model)
        edit(twin)
    if is_offloaded:
        offloader.restore()
    assert not has_equal_state(twin, build_mlp())
    for retained_bytes in (get_model_bytes(twin) // 2, 0, 0):
        offload_and_restore(offloader, retained_bytes)
        assert has_equal_state(offloader.model, twin)
        assert torch.equal(run_forward(offloader.model, device), run_forward(twin, device))
    assert offloader.footprint.weight_bytes == get_resident_bytes(manager, offloader) == get_model_bytes(twin)


def test_edit_that_undoes_one_made_while_offloaded_survives(manager, device):
    offloader, twin = restore_with_twin(manager, build_mlp(), device)
    offloader.offload()
    offloader.model[0].weight.data.neg_()
    offloader.restore()
    offloader.model[0].weight.data.neg_()
    offload_and_restore(offloader)
    assert has_equal_state(offloader.model, twin)


def test_growth_is_reported(manager, device, resize_events):
    offloader, twin = restore_with_twin(manager, build_mlp(), device)
    offloader.model.append(nn.Linear(128, 128, device=device))
    offloader.offload()
    assert resize_events[-1] == {"model"}
    assert offloader.footprint.private_bytes == get_model_bytes(twin) * 9 // 8


def test_training_continues_across_evictions(manager, device):
    model = nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Linear(128, 128))
    offloader, twin = restore_with_twin(manager, model, device)
    inputs = torch.randn(8, 128, device=device)
    for trained, interrupt in ((model, lambda: offload_and_restore(offloader)), (twin, lambda: None)):
        optimizer = torch.optim.Adam(trained.parameters())
        for _ in range(3):
            for _ in range(2):
                loss = trained(inputs).square().sum()
                interrupt()
                loss.backward()
                interrupt()
            optimizer.step()
            optimizer.zero_grad()
            interrupt()
    assert has_equal_state(model, twin)
    assert model[1].num_batches_tracked == 6
    assert offloader.footprint.weight_bytes == get_model_bytes(twin)


@pytest.mark.parametrize("is_inference_model", [False, True])
def test_edits_survive_in_inference_mode(manager, device, is_inference_model):
    twin = build_mlp().to(device)
    with torch.inference_mode(is_inference_model):
        model = build_mlp()
    with torch.inference_mode():
        offloader = manager.register("model", model)
        offloader.restore()
        model[0].weight.mul_(2)
        model[1].bias = nn.Parameter(model[1].bias * 1)
    twin[0].weight.data.mul_(2)
    offload_and_restore(offloader)
    assert torch.equal(run_forward(model, device), run_forward(twin, device))
    offloader.release()
    assert model[0].weight.is_inference() == is_inference_model
    assert has_equal_state(model, twin)


def test_quantized_subclass_moves_once_and_stays_tied(manager, device):
    model, twin = build_mlp(depth=3), build_mlp(depth=3)
    model[0].weight = model[2].weight = QuantizedTensor.from_weight(model[0].weight)
    twin[0].weight = twin[2].weight = nn.Parameter(model[0].weight.integers * model[0].weight.scales)
    offloader = manager.register("model", model)
    offloader.restore()
    offload_and_restore(offloader)
    assert type(model[0].weight) is QuantizedTensor
    assert model[0].weight is model[2].weight
    assert model[0].weight.device.type == model[0].weight.integers.device.type == device
    assert offloader.footprint.weight_bytes == get_model_bytes(twin) - 128 * 128 * 3 + 128 * 4
    assert torch.equal(run_forward(model, device), run_forward(twin.to(device), device))
    offloader.release()
    assert model[0].weight.device.type == "cpu"
    assert torch.equal(run_forward(model, "cpu"), run_forward(twin.cpu(), "cpu"))


def test_subclass_with_storage_moves_with_its_inner_tensors(manager, device):
    class Scaled(nn.Parameter):
        pass

    model = build_mlp(depth=1)
    model[0].weight = Scaled(model[0].weight.data)
    model[0].weight.scale = torch.ones(7)
    offloader = manager.register("model", model)
    offloader.restore()
    assert type(model[0].weight) is Scaled
    assert model[0].weight.device.type == model[0].weight.scale.device.type == device
    assert offloader.footprint.weight_bytes == get_model_bytes(model) + 28


def test_compiled_model_is_not_recompiled(manager, device):
    graphs = []
    model = torch.compile(build_mlp(), backend=lambda graph, _: graphs.append(graph) or graph.forward)
    offloader = manager.register("model", model)
    for _ in range(3):
        offloader.restore()
        assert torch.equal(run_forward(model, device), run_forward(build_mlp().to(device), device))
        offloader.offload()
    assert len(graphs) == 1


def test_model_can_be_saved_and_copied_while_resident_or_offloaded(manager, device):
    offloader, twin = restore_with_twin(manager, nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), device)
    for _ in range(2):
        torch.save(offloader.model, file := io.BytesIO())
        assert has_equal_state(torch.load(io.BytesIO(file.getvalue()), weights_only=False), twin)
        assert has_equal_state(copy.deepcopy(offloader.model), twin)
        offloader.offload()


@pytest.mark.parametrize("length", [0, 2])
def test_buffer_can_be_resized(manager, device, length):
    model = build_mlp()
    model.register_buffer("seen", torch.zeros(length))
    offloader, _ = restore_with_twin(manager, model, device)
    model.seen.resize_(3).fill_(2)
    offload_and_restore(offloader)
    assert model.seen.tolist() == [2, 2, 2]


def test_partial_offload_transfers_only_the_evicted_blocks(manager, device, upload_sizes):
    offloader, twin = restore_with_twin(manager, build_mlp(depth=16), device)
    layer_bytes = get_model_bytes(twin[0])
    offloader.offload(layer_bytes * 12)
    assert layer_bytes * 11 <= get_resident_bytes(manager, offloader) <= layer_bytes * 12
    offloader.offload(layer_bytes * 10)
    assert layer_bytes * 9 <= get_resident_bytes(manager, offloader) <= layer_bytes * 10
    upload_sizes.clear()
    offloader.restore()
    assert layer_bytes * 6 <= sum(upload_sizes) <= layer_bytes * 7.1
    assert torch.equal(run_forward(offloader.model, device), run_forward(twin, device))


@pytest.mark.parametrize("is_first_resident", [False, True])
def test_pipelines_share_a_component(manager, device, resize_events, upload_sizes, is_first_resident):
    first = build_diffusion_pipeline()
    second = build_diffusion_pipeline(vqvae=first.vqvae)
    assert is_torch_model(first)
    expected = [generate_image(copy.deepcopy(pipeline).to(device)) for pipeline in (first, second)]
    a = manager.register("a", first)
    if is_first_resident:
        a.restore()
    b = manager.register("b", second)
    assert resize_events[-1] == {"a"}
    assert a.footprint.shared_bytes == b.footprint.shared_bytes != {}
    a.restore()
    b.restore()
    assert sum(upload_sizes) < get_model_bytes(first.unet, second.unet, first.vqvae) * 1.1
    a.offload()
    assert torch.equal(generate_image(second), expected[1])
    b.offload()
    assert get_resident_bytes(manager, a, b) == 0
    assert list(a.footprint.shared_bytes.values()) == [get_model_bytes(first.vqvae)]
    assert a.footprint.private_bytes == get_model_bytes(first.unet)
    a.restore()
    b.release()
    assert torch.equal(generate_image(first), expected[0])
    assert a.footprint.shared_bytes == {}
    a.release()
    assert torch.allclose(generate_image(second), expected[1], atol=0.05)


def test_shared_component_can_be_retained_through_a_swap(manager, device, upload_sizes):
    shared = build_mlp()
    a, b = (manager.register(str(seed), nn.Sequential(shared, build_mlp(seed=seed))) for seed in (1, 2))
    a.restore()
    shared[0].bias.data.fill_(3)
    upload_sizes.clear()
    a.offload(retained_allocations=a.footprint.shared_bytes)
    b.restore()
    assert sum(upload_sizes) < get_model_bytes(b.model[1]) * 1.1
    b.offload(retained_allocations=b.footprint.shared_bytes)
    b.offload()
    assert get_resident_bytes(manager, a, b) == 0
    assert shared[0].bias.unique().tolist() == [3]


def test_layer_added_to_a_shared_component_stays_resident_for_the_other_model(manager, device):
    shared = build_mlp()
    a, b = manager.register("a", nn.Sequential(shared, build_mlp(seed=1))), manager.register("b", nn.Sequential(shared))
    a.restore()
    b.restore()
    shared[0] = LoraLinear(shared[0])
    expected, address = run_forward(b.model, device), shared[0].up.data_ptr()
    a.offload()
    assert shared[0].up.data_ptr() == address
    offload_and_restore(b)
    assert torch.equal(run_forward(b.model, device), expected)


def test_sharing_groups_move_concurrently_while_others_compute(manager, device):
    parts = [build_mlp(seed=seed, depth=3) for seed in range(6)]
    models = [nn.Sequential(parts[i], parts[j]) for i, j in ((0, 1), (1, 2), (2, 0), (0, 3), (4, 5))]
    expected = [run_forward(copy.deepcopy(model).to(device), device) for model in models]
    barrier = threading.Barrier(len(models))

    def swap_repeatedly(index):
        rng, model = random.Random(index), models[index]
        model.register_buffer("pass_count", torch.zeros(()))
        barrier.wait()
        offloader = manager.register(str(index), model)
        for _ in range(40):
            offloader.restore()
            assert torch.equal(run_forward(model, device), expected[index])
            model.pass_count = model.pass_count + 1 if rng.random() < 0.5 else model.pass_count.add_(1)
            offloader.offload(rng.randrange(get_model_bytes(model)))
        offloader.release()
        return model.pass_count.item()

    with ThreadPoolExecutor(len(models)) as executor:
        assert list(executor.map(swap_repeatedly, range(len(models)))) == [40] * len(models)
    assert not manager.registry.region_count


def test_offloaded_model_and_references_kept_past_a_lease_stay_valid(manager, device, caplog):
    offloader, twin = restore_with_twin(manager, build_mlp(), device)
    state_dict = offloader.model.state_dict()
    offloader.offload()
    offload_and_restore(offloader)
    offloader.offload()
    assert torch.equal(state_dict["0.weight"], twin[0].weight)
    assert torch.equal(run_forward(offloader.model, "cpu"), run_forward(build_mlp(), "cpu"))
    assert caplog.text.count("still refers to its weights") == 1


def test_restore_that_runs_out_of_memory_leaves_the_model_offloaded(manager, device, monkeypatch):
    offloader, twin = restore_with_twin(manager, build_mlp(), device)
    offloader.offload()
    upload, remaining_uploads = manager.transfer.upload, [1, 2, 3]

    def upload_until_full(*arguments):
        if not remaining_uploads:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory")
        remaining_uploads.pop()
        return upload(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OutOfMemory):
        patch.setattr(manager.transfer, "upload", upload_until_full)
        offloader.restore()
    assert get_resident_bytes(manager, offloader) == 0
    offloader.restore()
    assert torch.equal(run_forward(offloader.model, device), run_forward(twin, device))


@pytest.mark.parametrize("failing_method", ["restore", "offload"])
def test_edit_survives_when_the_checksum_runs_out_of_memory(manager, device, monkeypatch, failing_method):
    def fail_once(buffer):
        monkeypatch.undo()
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    offloader = manager.register("model", build_mlp())
    for method in ("restore", "offload"):
        if method == failing_method:
            monkeypatch.setattr("hotseat.weights.blocks.compute_checksum", fail_once)
        offloader.model[0].weight.data.add_(1)
        getattr(offloader, method)()
    assert torch.equal(offloader.model[0].weight, build_mlp()[0].weight + 1 + 1)


def test_out_of_memory_in_a_lease_raises_the_peak(manager, device, resize_events):
    offloader, _ = restore_with_twin(manager, build_mlp(), device)
    peaks = []
    for error in (ValueError(), torch.cuda.OutOfMemoryError(), MemoryError()):
        offloader.record_use(error)
        peaks.append(offloader.footprint.peak_bytes)
    assert 0 == peaks[0] < peaks[1] < peaks[2]
    assert resize_events[-1] == {"model"}


def test_release_returns_an_ordinary_module(manager, device):
    offloader, twin = restore_with_twin(manager, build_mlp(), device)
    for model in (offloader.model, twin):
        model[0].weight.data.add_(1)
    offloader.release()
    offloader.release()
    assert all(p.is_cpu and not p.is_shared() and not p.is_pinned() for p in offloader.model.parameters())
    assert torch.equal(run_forward(offloader.model.to(device), device), run_forward(twin, device))


UNSUPPORTED_TENSORS = {
    "meta device": lambda: nn.Parameter(torch.empty(3, device="meta")),
    "sparse": lambda: nn.Parameter(torch.eye(3).to_sparse()),
    "not initialized": nn.UninitializedParameter,
    "no __tensor_flatten__": lambda: OpaqueTensor.from_weight(torch.ones(3, 3)),
}


@pytest.mark.parametrize("cause", UNSUPPORTED_TENSORS)
def test_unsupported_tensor_is_rejected_by_name(manager, cause):
    model = build_mlp()
    model[2].unsupported = UNSUPPORTED_TENSORS[cause]()
    address = model[0].weight.data_ptr()
    with pytest.raises(Error, match=rf"'chat'.* 2\.unsupported .*{cause}.*wake="):
        manager.register("chat", model)
    assert model[0].weight.data_ptr() == address


def test_model_that_accelerate_offloads_is_rejected(manager, device):
    model, _ = pytest.importorskip("accelerate").cpu_offload_with_hook(build_mlp(), device)
    with pytest.raises(Error, match="_hf_hook already offloads"):
        manager.register("chat", model)


def test_tensor_that_becomes_unsupported_in_a_lease_is_not_moved(manager, device, caplog):
    offloader, _ = restore_with_twin(manager, build_mlp(), device)
    offloader.model.register_buffer("mask", torch.eye(3, device=device).to_sparse())
    offload_and_restore(offloader)
    offload_and_restore(offloader)
    assert offloader.model.mask.to_dense().sum() == 3
    assert caplog.text.count("mask is sparse") == 1
