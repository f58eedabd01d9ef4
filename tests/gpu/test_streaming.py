"""The streaming tests on CUDA, and what only a GPU can show: the order of streams, and the allocator's peak."""

import copy

import pytest

import hotseat
from tests.support.modules import build_mlp, get_model_bytes, run_forward, torch
from tests.weights.test_streaming import *  # noqa: F403

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
WIDTH = 2048  # a layer has 16 MiB
DELAY_CYCLES = 20_000_000  # about 10 ms, much longer than a layer's upload


@pytest.fixture
def device():
    return "cuda"


@pytest.mark.parametrize("slow_stream", ["model", "model on a side stream", "upload", "checksum"])
def test_buffers_are_reused_in_order_whichever_stream_lags(create_pool, device, monkeypatch, slow_stream):
    from hotseat.weights import blocks
    from hotseat.weights.transfer import CudaTransfer

    def delay_upload(transfer, *arguments, upload=CudaTransfer.upload):
        with torch.cuda.stream(transfer._upload_stream):
            torch.cuda._sleep(DELAY_CYCLES)
        return upload(transfer, *arguments)

    def delay_checksum(buffer, compute_checksum=blocks.compute_checksum):
        torch.cuda._sleep(DELAY_CYCLES)
        return compute_checksum(buffer)

    def edit_bias(layer, _):
        torch.cuda._sleep(DELAY_CYCLES if slow_stream.startswith("model") else 0)
        layer.bias.data.add_(1)

    model, twin = build_mlp(WIDTH, 16), build_mlp(WIDTH, 16).to(device)
    for layer in (*model, *twin):
        layer.register_forward_pre_hook(edit_bias)
    expected = [run_forward(twin, device, (4, WIDTH)) for _ in range(3)]
    if slow_stream == "upload":
        monkeypatch.setattr(CudaTransfer, "upload", delay_upload)
    elif slow_stream == "checksum":
        monkeypatch.setattr(blocks, "compute_checksum", delay_checksum)
    stream = torch.cuda.Stream() if "side" in slow_stream else torch.cuda.current_stream()
    pool = create_pool(0.5 * get_model_bytes(twin), model)
    with pool.use("model"), torch.cuda.stream(stream), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "synchronize", lambda *_: pytest.fail("synchronized the device"))
        assert all(torch.equal(run_forward(model, device, (4, WIDTH)), each) for each in expected)


def test_llama_generates_within_half_of_its_size_by_the_allocators_peak(create_pool, device):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(4096, 1024, 4096, num_hidden_layers=16, num_attention_heads=8)
    with torch.device(device):
        model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.arange(32)[None]
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    expected, budget_bytes = model.generate(prompt, **options).logits, get_model_bytes(model) // 2
    pool = create_pool(budget_bytes, model)
    initial_bytes = torch.cuda.memory_allocated()
    for _ in range(2):  # before and after the activation peak is known
        with pool.use("model"):
            assert all(map(torch.equal, model.generate(prompt, **options).logits, expected))
            assert torch.cuda.max_memory_allocated() - initial_bytes <= budget_bytes


def test_torchao_model_streams(create_pool, device):
    quantization = pytest.importorskip("torchao.quantization")
    model = build_mlp(depth=16)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    expected = run_forward(copy.deepcopy(model).to(device), device)
    with create_pool(get_model_bytes(build_mlp(depth=2)), model).use("model"):
        assert torch.equal(run_forward(model, device), expected)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_graph_capture_is_refused_by_name(create_pool, device):
    model, inputs = build_mlp(depth=16), torch.ones(128, device=device)
    pool = create_pool(0.4 * get_model_bytes(model), model)
    with pool.use("model"), pytest.raises(hotseat.Error, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(inputs)
