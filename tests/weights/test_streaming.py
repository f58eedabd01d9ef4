"""Models that are larger than the budget, compared with a twin that is whole on the device."""

import copy
import io
import threading

import pytest

import hotseat
from tests.support.gateway import wait_until
from tests.support.modules import (
    LoraLinear,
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


class BufferMeter:
    """Counts the uploads, and the peak of the device buffers that are alive, whoever refers to them."""

    def __init__(self):
        self.uploaded_bytes = self.peak_bytes = 0
        self._sizes_by_reference = {}

    def record_upload(self, buffer):
        from torch.multiprocessing.reductions import StorageWeakRef

        self._sizes_by_reference = {each: size for each, size in self._sizes_by_reference.items() if not each.expired()}
        self._sizes_by_reference[StorageWeakRef(buffer.untyped_storage())] = len(buffer)
        self.uploaded_bytes += len(buffer)
        self.peak_bytes = max(self.peak_bytes, sum(self._sizes_by_reference.values()))
        return buffer


@pytest.fixture
def meter(device, monkeypatch):
    from hotseat.weights.transfer import CudaTransfer, DeviceTransfer

    meter, transfer_class = BufferMeter(), DeviceTransfer if device == "cpu" else CudaTransfer
    upload = transfer_class.upload
    monkeypatch.setattr(transfer_class, "upload", lambda *arguments: meter.record_upload(upload(*arguments)))
    return meter


@pytest.fixture
def create_pool(device):
    pools = []

    def create_pool(budget_bytes, model=None):
        pools.append(pool := hotseat.Pool(int(budget_bytes), device=device))
        if model is not None:
            pool.add("model", model)
        return pool

    yield create_pool
    for pool in pools:
        pool.close()


class Network(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layers, self.run = build_mlp(depth=16), forward

    def forward(self, inputs):
        return self.run(self.layers, inputs)


def run_in_changing_order(layers, inputs):
    layers.pass_count = getattr(layers, "pass_count", 0) + 1
    for index in torch.randint(16, (20,), generator=torch.Generator().manual_seed(layers.pass_count)):
        inputs = layers[index](inputs)
    return inputs


def read_weights_directly(layers, inputs):
    for layer in layers:
        inputs = torch.addmm(layer.bias, inputs.to(layer.weight.device), layer.weight.T)
    return inputs


def call_forward_directly(layers, inputs):
    for layer in layers:
        inputs = layer.forward(inputs)
    return inputs


def use_views_after_other_layers(layers, inputs):
    views = layers[1].weight.t(), layers[2].weight.data[:], layers[3].weight.detach()
    return layers(inputs) @ views[0] @ views[1] @ views[2]


def run_under_autocast(layers, inputs):
    with torch.autocast(inputs.device.type, torch.bfloat16):
        return layers(inputs)


class SelfEditingLinear(nn.Linear):
    def forward(self, inputs):
        self.weight.data.mul_(0.99)
        return super().forward(inputs)


class ViewCachingLinear(nn.Linear):
    def forward(self, inputs):
        self.cache = getattr(self, "cache", None) or [self.weight.T]
        return inputs @ self.cache[0]


def build_edited_mlp(edit, indices=range(16)):
    model = build_mlp(depth=16)
    for index in indices:
        edit(model, index)
    return model


def quantize_layer(model, index):
    model[index].weight = QuantizedTensor.from_weight(model[index].weight)


def build_quantized_network():
    network = Network(lambda layers, inputs: call_forward_directly(layers, layers(inputs)))
    network.layers = build_edited_mlp(quantize_layer)
    return network


def build_encoder():
    layer = nn.TransformerEncoderLayer(128, 4, 128, batch_first=True)
    network = Network(lambda encoder, inputs: encoder(inputs[None], src_key_padding_mask=inputs[None, :, 0] > 1e9))
    network.layers = nn.TransformerEncoder(layer, 12)
    return network.eval()


MODELS = {
    "plain": lambda: build_mlp(depth=16),
    "changing order": lambda: Network(run_in_changing_order),
    "direct reads": lambda: Network(read_weights_directly),
    "direct calls of forward": lambda: Network(call_forward_directly),
    "long-lived views": lambda: Network(use_views_after_other_layers),
    "autocast": lambda: Network(run_under_autocast),
    "tied": lambda: build_edited_mlp(lambda model, i: setattr(model[i], "weight", model[15 - i].weight), range(2)),
    "LoRA": lambda: build_edited_mlp(lambda model, i: model.__setitem__(i, LoraLinear(model[i]))),
    "quantized": build_quantized_network,
    "edits in forward": lambda: build_edited_mlp(lambda model, i: setattr(model[i], "__class__", SelfEditingLinear)),
    "cached view": lambda: build_edited_mlp(lambda model, i: setattr(model[i], "__class__", ViewCachingLinear), [4]),
    "running statistics": lambda: build_edited_mlp(lambda model, i: model.insert(2 * i, nn.BatchNorm1d(128))),
    "weight norm": lambda: build_edited_mlp(lambda model, i: nn.utils.parametrizations.weight_norm(model[i])),
    "fused attention": build_encoder,
}


def move_to_device(model, device):
    """`.to()` does not support the minimal `QuantizedTensor`."""
    for module in model.modules():
        if isinstance(weight := module._parameters.get("weight"), QuantizedTensor):
            module.weight = nn.Parameter(QuantizedTensor(weight.integers.to(device), weight.scales.to(device)), False)
            module.bias.data = module.bias.data.to(device)
    if not any(isinstance(parameter, QuantizedTensor) for parameter in model.parameters()):
        model.to(device)


def measure_activations(pool):
    """On CUDA, a model's first lease has headroom for activations of unknown size."""
    pool.submit("model", id).result()
    pool.unload("model")
    return pool


def count_weight_bytes(model):
    from hotseat.backends.inprocess.tensor_size import count_tensor_bytes

    return count_tensor_bytes(model)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("name", MODELS)
def test_streamed_outputs_are_bit_identical_within_the_budget(create_pool, meter, device, name):
    torch.manual_seed(0)
    model = MODELS[name]()
    torch.manual_seed(0)
    twin, budget_bytes = MODELS[name](), 0.45 * count_weight_bytes(model)
    move_to_device(twin, device)
    pool = create_pool(budget_bytes, model)
    for _ in range(2):
        with pool.use("model"):
            for _ in range(3):
                assert torch.equal(run_forward(model, device), run_forward(twin, device))
            assert {parameter.device.type for parameter in model.parameters()} == {device}
            assert name == "quantized" or has_equal_state(model, twin)
        assert meter.peak_bytes <= budget_bytes
        pool.unload("model")
        vars(model._modules.get("4", model)).pop("cache", None)
    assert [type(parameter) for parameter in model.parameters()] == [type(each) for each in twin.parameters()]


def test_steady_pass_transfers_only_what_is_not_resident(create_pool, meter, device, caplog):
    model = Network(lambda layers, inputs: nn.Sequential(*list(layers)[::2], *list(layers)[1::2])(inputs))
    layer_bytes = get_model_bytes(model.layers[0])
    pool = measure_activations(create_pool(11.6 * layer_bytes, model))
    with pool.use("model"):
        for _ in range(4):
            meter.uploaded_bytes = 0
            run_forward(model, device)
        status = pool.status()
    assert meter.uploaded_bytes // layer_bytes == 9, "ten buffers hold seven resident layers and a window of three"
    assert status.models["model"].streamed_bytes == 16 * layer_bytes - int(11.6 * layer_bytes)
    assert "streams" in str(status)
    [record] = caplog.records
    assert "'model' streams" in record.message and "Each forward pass transfers" in record.message


def test_resident_blocks_are_evenly_spaced():
    from hotseat.weights.stream_schedule import select_resident_blocks

    groups = [[type("Block", (), {"size_bytes": 50 if index == 0 else 10, "index": index})] for index in range(13)]
    assert [block.index for block in select_resident_blocks(groups, 50 + 30 + 30)] == [0, 4, 8, 12]


def test_components_take_turns_and_the_next_is_prefetched(create_pool, meter, device):
    components = {name: build_mlp(seed=seed) for seed, name in enumerate(("encoder", "denoiser", "decoder"))}
    twins, component_bytes = copy.deepcopy(components), get_model_bytes(components["encoder"])
    with measure_activations(create_pool(1.72 * component_bytes, components)).use("model"):
        uploaded_shares = []
        for name in ("encoder", "denoiser", "denoiser", "denoiser", "decoder"):
            meter.uploaded_bytes = 0
            assert torch.equal(run_forward(components[name], device), run_forward(twins[name].to(device), device))
            uploaded_shares.append(round(meter.uploaded_bytes / component_bytes, 2))
    assert uploaded_shares == [0, 1, 0, 0, 1], "half of each component arrives while the previous one runs"
    assert meter.peak_bytes <= 1.72 * component_bytes


def test_diffusers_pipeline_draws_under_half_of_its_size(create_pool, meter, device):
    pipeline = build_diffusion_pipeline()
    expected, budget_bytes = generate_image(copy.deepcopy(pipeline).to(device)), 0.45 * count_weight_bytes(pipeline)
    with create_pool(budget_bytes, pipeline).use("model"):
        assert torch.equal(generate_image(pipeline), expected)
    assert meter.peak_bytes <= budget_bytes


def test_transformers_model_generates_under_half_of_its_size(create_pool, meter, device):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=6, n_head=2, eos_token_id=None)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.arange(4, device=device)[None]
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected, budget_bytes = copy.deepcopy(model).to(device).generate(prompt, **options), get_model_bytes(model) // 2
    with create_pool(budget_bytes, model).use("model"):
        assert model.device.type == device
        assert all(map(torch.equal, model.generate(prompt, **options).logits, expected.logits))
    assert meter.peak_bytes <= budget_bytes


def test_view_that_becomes_a_parameter_stays_tied(create_pool, device):
    model = build_mlp(depth=16)
    pool = create_pool(0.4 * get_model_bytes(model), model)
    with pool.use("model"):
        model[9].weight = nn.Parameter(model[1].weight.data.T)
        run_forward(model, device)
    with pool.use("model"):
        model[1].weight.data.fill_(2)
        assert model[9].weight.unique().tolist() == [2]


def test_serializing_a_streamed_model_stays_within_the_budget(create_pool, meter, device):
    model, twin = build_mlp(depth=16), build_mlp(depth=16)
    with create_pool(0.4 * get_model_bytes(model), model).use("model"), torch.no_grad():
        state = model.state_dict()
        for each in (model, twin):
            each.load_state_dict(build_mlp(depth=16, seed=3).state_dict())
        for saved in (state, model):
            torch.save(saved, file := io.BytesIO())
            assert b"hotseat" not in file.getvalue()
        assert has_equal_state(torch.load(io.BytesIO(file.getvalue()), weights_only=False), twin)
        assert all(torch.equal(state[name].cpu(), value) for name, value in twin.state_dict().items())
    assert meter.peak_bytes <= 0.4 * get_model_bytes(twin)


def test_backward_is_refused_by_name(create_pool, meter, device):
    model, inputs = build_mlp(depth=16), torch.ones(128, device=device)
    with create_pool(0.4 * get_model_bytes(model), model).use("model"):
        outputs = model(inputs)
        assert torch.equal(outputs, build_mlp(depth=16).to(device)(inputs))
        with pytest.raises(hotseat.Error, match=r"'model' streams .* backward\(\).*budget"):
            outputs.sum().backward()
    assert meter.peak_bytes <= 0.4 * get_model_bytes(model)


@pytest.mark.parametrize("options", [{"streaming": False}, {"memory": "2MiB"}])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_caller_can_require_full_residency(create_pool, options, is_loaded):
    pool = create_pool(0.5 * get_model_bytes(build_mlp()))
    pool.add("model", **{"load": build_mlp} if is_loaded else {"model": build_mlp()}, **options)
    with pytest.raises(hotseat.ModelTooLarge):
        pool.use("model").acquire()


def test_block_that_cannot_fit_is_too_large(create_pool):
    pool = create_pool(100_000, build_mlp().append(nn.Linear(128, 256)))
    with pytest.raises(hotseat.ModelTooLarge, match=r"129 KiB .* with streaming"):
        pool.use("model").acquire()


def test_model_grows_to_full_residency_when_another_leaves(create_pool, device):
    model = build_mlp(depth=16)
    pool = create_pool(1.1 * get_model_bytes(model), model)
    pool.add("other", build_mlp())
    with pool.use("model", "other"):
        assert [each.streamed_bytes > 0 for each in pool.status().models.values()] == [True, False]
        model[5].weight.data.neg_()
    pool.unload("other")
    wait_until(lambda: not pool.status().models["model"].streamed_bytes)
    with pool.use("model"):
        model(torch.ones(128, device=device)).sum().backward()
        assert torch.equal(model[5].weight.cpu(), -build_mlp(depth=16)[5].weight)


def test_give_way_inside_a_block_resumes_with_the_same_output(create_pool, device):
    model, has_started = build_mlp(depth=16), threading.Event()
    pool = create_pool(0.4 * get_model_bytes(model), model)

    def pause_once(*_):
        has_started.set()
        wait_until(hotseat.give_way)

    model[7].register_forward_pre_hook(pause_once)
    job = pool.submit("model", run_forward, device)
    assert has_started.wait(30)
    with pool.reserve(memory="all", priority=1):
        assert pool.status().models["model"].state == "parked"
    assert torch.equal(job.result(), run_forward(build_mlp(depth=16).to(device), device))


def test_component_shared_with_a_streaming_model_stays_resident_for_both(create_pool, device):
    model, other = build_mlp(depth=16), build_mlp(depth=1)
    pool = create_pool(0.6 * get_model_bytes(model), model)
    pool.add("other", other)
    twin = copy.deepcopy(nn.Sequential(build_mlp(depth=1)[0], build_mlp(depth=16)[3])).to(device)
    with pool.use("model", "other"):
        other.append(model[3])
    twins = {"other": twin, "model": build_mlp(depth=16).to(device)}
    for name in ("other", "model", "other"):
        assert torch.equal(pool.submit(name, run_forward, device).result(), run_forward(twins[name], device))


@pytest.mark.parametrize("is_compiled_in_lease", [False, True])
def test_compiled_model_streams(create_pool, device, is_compiled_in_lease):
    model = build_mlp(depth=16)
    for layer in () if is_compiled_in_lease else model:
        layer.compile(backend="eager")
    with create_pool(0.4 * get_model_bytes(model), model).use("model"):
        compiled = torch.compile(model, backend="eager") if is_compiled_in_lease else model
        for _ in range(2):
            assert torch.equal(run_forward(compiled, device), run_forward(build_mlp(depth=16).to(device), device))
