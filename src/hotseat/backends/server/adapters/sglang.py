"""The adapter for SGLang. It has no size estimate, since SGLang allocates a fraction of the GPU whatever the model."""

import re

from hotseat.backends.server.adapters.base import EngineAdapter, SleepApi, get_parallel_device_count
from hotseat.config import BusyProbeConfig, HttpCall
from hotseat.formats.command_line import CommandLine


class SglangAdapter(EngineAdapter):
    name = "sglang"
    programs = ("sglang",)
    out_of_memory_pattern = re.compile(r"leave no GPU memory for the KV cache", re.IGNORECASE)
    sleep_api = SleepApi(
        sleep_calls=(HttpCall("/release_memory_occupation", body={}),),
        wake_calls=(HttpCall("/resume_memory_occupation", body={}),),
        retains_weights_probe=BusyProbeConfig("/server_info", ("enable_weights_cpu_backup",)),
        program="sglang",
        required_flags=("--enable-memory-saver", "--enable-weights-cpu-backup"),
    )

    def get_device_count(self, command: CommandLine) -> int:
        tensor_flags = ("--tp", "--tp-size", "--tensor-parallel-size")
        # With data-parallel attention, the replicas share the tensor-parallel GPUs.
        data_flags = () if command.has_flag("--enable-dp-attention") else ("--dp", "--dp-size", "--data-parallel-size")
        pipeline_flags = ("--pp", "--pp-size", "--pipeline-parallel-size")
        return get_parallel_device_count(command, tensor_flags, pipeline_flags, data_flags)

    def adapts_to_free_memory(self, command: CommandLine) -> bool:
        return True

    def is_elastic(self, command: CommandLine) -> bool:
        return True

    def get_context_length(self, command: CommandLine) -> int | None:
        return command.get_integer("--context-length")
