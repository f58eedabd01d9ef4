"""The choice of context lengths, and the flags that set contexts and devices."""

import pytest

from hotseat.backends.server.adapters import find_adapter
from hotseat.backends.server.context_sizing import ContextDemand, ContextSizer, ContextUnavailable
from hotseat.backends.server.inspection import estimate_device_bytes, inspect_command
from hotseat.formats.command_line import CommandLine
from hotseat.gateway.context_requests import estimate_token_count
from tests.support.model_stores import encode_gguf

GIB = 1 << 30
# Llama 3 8B's, whose cache takes 128 KiB per token.
SHAPE = {"block_count": 32, "embedding_length": 4096, "attention__head_count": 32, "attention__head_count_kv": 8}


@pytest.fixture
def build_command(tmp_path):
    def build(flags="", weights_gib=5, **keys):
        with (tmp_path / "m.gguf").open("wb") as file:
            file.write(encode_gguf(**{**SHAPE, "context_length": 131072, **keys}))
            file.truncate(weights_gib * GIB)
        return CommandLine(["llama-server", "-m", str(tmp_path / "m.gguf"), *flags.split()], {})

    return build


def create_sizer(command, *capacities_gib):
    sizes = find_adapter(command).estimate_context_sizes(command, is_ram_device=False)
    return ContextSizer(sizes, [int(size * GIB) for size in capacities_gib], can_exceed_capacity=True)


@pytest.mark.parametrize(
    "capacities_gib, expected_length",
    [([80], 32768), ([24], 16384), ([8], 8192), ([6.3], 4096), ([6], 2048), ([6.3, 12.6], 4096), ([4], 4096)],
)
def test_initial_length_depends_on_capacity(build_command, capacities_gib, expected_length):
    assert create_sizer(build_command(), *capacities_gib).choose_initial_length(None) == expected_length


def test_initial_length_follows_the_model_and_its_default(build_command):
    assert create_sizer(build_command(context_length=3000), 80).choose_initial_length(None) == 3000
    sizer = create_sizer(build_command(), 12)
    assert [sizer.choose_initial_length(length) for length in (512, 40000, 131072)] == [512, 40192, 32768]


def test_only_a_required_length_takes_all_the_memory(build_command):
    sizer = create_sizer(build_command(), 12)
    max_length = sizer.find_max_length()
    assert 49152 < max_length < 53248
    demands = [(0, 100), (0, 9000), (9000, 0), (0, 45000), (45000, 0)]
    lengths = [sizer.choose_length(8192, ContextDemand(*demand)) for demand in demands]
    assert lengths == [8192, 16384, 16384, 32768, max_length]
    sizer.check_length("m", 8192, max_length)
    with pytest.raises(ContextUnavailable, match="but only 12 GiB is allocatable"):
        sizer.check_length("m", 8192, max_length + 1)
    with pytest.raises(ContextUnavailable, match="supports at most 131072 tokens"):
        sizer.check_length("m", 8192, 131073)


@pytest.mark.parametrize("flags, weights_gib", [("", 40), ("--cpu-moe", 5)])
def test_model_with_weights_in_ram_can_grow_its_context(build_command, flags, weights_gib):
    sizer = create_sizer(build_command(flags, weights_gib), 12)
    assert (sizer.choose_initial_length(None), sizer.choose_length(4096, ContextDemand(20000))) == (4096, 32768)


def test_arguments_give_each_request_the_chosen_length(build_command):
    def build_arguments(command):
        return " ".join(find_adapter(command).estimate_context_sizes(command, True).build_arguments(4096))

    assert build_arguments(build_command()) == build_arguments(build_command("-np 2 -kvu")) == "--ctx-size 4096"
    assert build_arguments(build_command("-np 2")) == "--ctx-size 8192"
    encoder = build_command("--embeddings -ub 2048", attention__causal=False)
    assert build_arguments(encoder) == "--ctx-size 4096 --batch-size 4096 --ubatch-size 4096"
    assert find_adapter(encoder).estimate_context_sizes(build_command("-c 0"), True) is None


@pytest.mark.parametrize(
    "flags, expected_length",
    [
        ("-c 2048", 2048),
        ("-c 2048 -np 4", 512),
        ("--ctx_size 2048 --parallel 4 --kv-unified", 2048),
        ("-c 2048 -no-kvu", 2048),
        ("-c 1000 -np 3", 512),
        ("-c 999999", 131072),
        ("-np 4", 131072),
        ("-np 4 --fit off", 32768),
        ("--embeddings -c 4096 -ub 1024", 1024),
    ],
)
def test_context_length_is_that_of_one_request(build_command, flags, expected_length):
    command = build_command(flags)
    assert find_adapter(command).get_context_length(command) == expected_length


@pytest.mark.parametrize(
    "flags, total_gib, expected_gib",
    [
        ("", 12, 11),
        ("--fit-target 3072", 12, 9),
        ("-c 0", 12, 22),
        ("--fit off", 12, 22),
        ("--fit-ctx 65536", 12, 14),
        ("-np 2", 80, 38),
    ],
)
def test_estimate_reads_the_fit_options(build_command, flags, total_gib, expected_gib):
    assert round(estimate_device_bytes(build_command(flags), False, total_gib * GIB) / GIB) == expected_gib


@pytest.mark.parametrize(
    "command, visible_ids, expected_count, expected_devices",
    [
        ("llama-server --device CUDA1", "", 1, ["cuda:1"]),
        ("llama-server -dev CUDA0,CUDA2", "", 2, ["cuda:0", "cuda:2"]),
        ("llama-server -dev CUDA1", "2,0", 1, ["cuda:0"]),
        ("llama-server -sm none -mg 2", "", 1, ["cuda:2"]),
        ("llama-server -mg 1", "", 2, []),
        ("llama-server -ts 1/1", "", 2, []),
        ("vllm serve m -tp=2", "", 2, []),
        ("vllm serve m --tensor_parallel_size 2 --data-parallel-size 3", "", 6, []),
        ("vllm serve m -dp 8 -dpl 2", "", 2, []),
        ("python -m sglang.launch_server --dp-size 2 --tp 2", "", 4, []),
        ("python -m sglang.launch_server --dp-size 2 --tp 2 --enable-dp-attention", "", 2, []),
    ],
)
def test_flags_select_devices(command, visible_ids, expected_count, expected_devices):
    env = {"CUDA_VISIBLE_DEVICES": visible_ids} if visible_ids else {}
    inspection = inspect_command(CommandLine(command.split(), env), {f"cuda:{index}": str(index) for index in range(3)})
    assert (inspection.device_count, list(inspection.pinned_devices)) == (expected_count, expected_devices)


def test_token_estimate_omits_media_and_adds_the_output():
    body = b'{"max_tokens": 500, "url": "data:image/png;base64,%s"}' % (b"A" * 90_000)
    assert 500 < estimate_token_count("/v1/chat/completions", body, 4096) < 520
    assert estimate_token_count("/v1/messages", b"word " * 600, 4096) == 1000 + 512
    assert estimate_token_count("/infill", b"7" * 600, 0) == 600
    assert estimate_token_count("/tokenize", b"word " * 600, 4096) == 0
