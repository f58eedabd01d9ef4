"""How commands select adapters, and how offloaders become the core's tiers."""

import shlex

import pytest

from hotseat.backends.server.adapters import find_adapter
from hotseat.backends.server.messages import ServerInspection, ServerUsage
from hotseat.backends.server.offloaders import registry
from hotseat.backends.server.offloaders.cuda_checkpoint import CudaCheckpointOffloader
from hotseat.backends.server.server_model import ServerModel
from hotseat.config import ModelConfig, ServerConfig
from hotseat.core import DEVICE, OFFLOADED_TIER, RAM, DeviceSpec, MachineSpec, TierSpec
from hotseat.formats.command_line import CommandLine
from hotseat.memory.profile_store import MemoryProfile

GIB = 1 << 30


@pytest.mark.parametrize(
    ("command", "expected_name"),
    [
        ("/opt/llama-server -m a.gguf --alias vllm", "llama_cpp"),
        ("vllm serve org/name --model-impl transformers", "vllm"),
        ("docker run vllm/vllm-openai:latest", "vllm"),
        ("sh -c 'exec python -m sglang.launch_server'", "sglang"),
        ("transformers serve org/name", "transformers"),
        ("python server.py --model /models/llama", ""),
    ],
)
def test_first_named_program_selects_adapter(command, expected_name):
    assert find_adapter(CommandLine(shlex.split(command), {})).name == expected_name


def test_generic_adapter_knows_flags_and_messages_of_every_engine():
    command = CommandLine(["./wrapper", "--tp-size", "2", "--max-model-len", "4096", "--mmproj", "x"], {})
    adapter = find_adapter(command)
    assert (adapter.get_device_count(command), adapter.get_context_length(command)) == (2, 4096)
    assert adapter.supports_vision(command)
    assert adapter.is_out_of_memory("ValueError: No available memory for the cache blocks.")
    assert not adapter.is_out_of_memory("unknown flag")


@pytest.mark.parametrize("source", ["flag", "file", "own variable", "inherited variable"])
def test_api_key_of_server_is_found(tmp_path, monkeypatch, source):
    (tmp_path / "keys").write_text("one\ntwo\n")
    flags = {"flag": ("--api-key", "one,two"), "file": ("--api-key-file", str(tmp_path / "keys"))}.get(source, ())
    monkeypatch.setenv("LLAMA_API_KEY", "one" if source == "inherited variable" else "")
    command = CommandLine(("llama-server", *flags), {"LLAMA_API_KEY": "one"} if source == "own variable" else {})
    assert find_adapter(command).get_api_key(command) == "one"


def test_additional_offloader_becomes_later_tier(monkeypatch):
    class DiskOffloader(CudaCheckpointOffloader):
        tier = "disk"

        def estimate_ram_bytes(self, resident_bytes):
            return 0

    monkeypatch.setattr(registry, "OFFLOADERS", (*registry.OFFLOADERS, DiskOffloader()))
    config = ModelConfig("a", ServerConfig(("vllm",), sleep="vllm"), memory_bytes=16 * GIB, ram_bytes=GIB)
    model = ServerModel(config, "auto", ServerInspection(""), MemoryProfile(), can_checkpoint=True)
    machine = MachineSpec((DeviceSpec("cuda:0", 24 * GIB),), {RAM: 64 * GIB})
    sleep_tier = TierSpec({DEVICE: GIB, RAM: 17 * GIB}, OFFLOADED_TIER)
    assert model.build_spec(machine).offload_tiers == (sleep_tier, TierSpec({DEVICE: 0, RAM: GIB}, "disk"))
    model.record_offload("disk", ServerUsage(0, 2 * GIB))
    assert model.build_spec(machine).offload_tiers == (sleep_tier, TierSpec({DEVICE: 0, RAM: 2 * GIB}, "disk"))
