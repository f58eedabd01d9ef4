"""The adapter for vLLM. It has no size estimate, since vLLM allocates a fraction of the GPU whatever the model."""

import re

from msgspec.structs import replace

from hotseat.backends.server.adapters.base import EngineAdapter, SleepApi, get_parallel_device_count
from hotseat.config import BusyProbeConfig, HttpCall, ServerConfig
from hotseat.formats.command_line import CommandLine

_SERVE_PATTERN = re.compile(r"(?:^|[\s/])vllm serve\b|-m vllm\.entrypoints\.")
# These run vLLM in this network namespace. In a container or on another host, it must listen on every interface.
_LOCAL_PROGRAM_PATTERN = re.compile(
    r"vllm|python\d*|uvx?|pipx|pixi|poetry|conda|(micro)?mamba|env|nice|numactl|taskset|stdbuf|(ba|da|z)?sh"
)
_ISOLATING_PROGRAMS = ("docker", "podman", "nerdctl", "kubectl", "ssh", "srun", "wsl")
_LOCAL_DATA_FLAGS = ("-dpl", "--data-parallel-size-local")
_PORT_FLAG_PATTERN = re.compile(r"(?<=\s)(?=--port[\s=])")


class VllmAdapter(EngineAdapter):
    name = "vllm"
    programs = ("vllm", "vllm-openai")
    needs_stable_memory = True  # it profiles the free memory, and asserts if that grows
    out_of_memory_pattern = re.compile(
        r"no available memory for the cache|free memory on device .* is less than"
        r"|larger than the available KV cache memory",
        re.IGNORECASE,
    )
    sleep_api = SleepApi(
        sleep_calls=(HttpCall("/sleep?level=1"),),
        wake_calls=(HttpCall("/wake_up"),),
        is_sleeping_probe=BusyProbeConfig("/is_sleeping", ("is_sleeping",)),
        program="vllm",
        required_flags=("--enable-sleep-mode",),
        required_env={"VLLM_SERVER_DEV_MODE": "1"},
    )

    def get_device_count(self, command: CommandLine) -> int:
        data_flags = _LOCAL_DATA_FLAGS if command.has_flag(*_LOCAL_DATA_FLAGS) else ("-dp", "--data-parallel-size")
        return get_parallel_device_count(
            command,
            ("-tp", "--tensor-parallel-size"),
            ("-pp", "--pipeline-parallel-size"),
            ("-pcp", "--prefill-context-parallel-size"),
            data_flags,
        )

    def bind_to_loopback(self, server: ServerConfig, host: str) -> ServerConfig:
        # `--api-key` does not guard the development routes, such as /sleep.
        command = CommandLine(server.argv, server.env)
        is_local = _LOCAL_PROGRAM_PATTERN.fullmatch(command.list_program_names()[0])
        if (
            not is_local
            or command.runs_program(*_ISOLATING_PROGRAMS)
            or command.has_flag("--host", "--uds", "--config")
        ):
            return server
        for index, argument in enumerate(server.argv):
            if _SERVE_PATTERN.search(argument):  # a shell script
                script, flag_count = _PORT_FLAG_PATTERN.subn(f"--host {host} ", argument)
                argv = (*server.argv[:index], script, *server.argv[index + 1 :])
                return replace(server, argv=argv) if flag_count == 1 else server
        is_server = _SERVE_PATTERN.search(" ".join(server.argv))
        return replace(server, argv=(*server.argv, "--host", host)) if is_server else server

    def supports_tools(self, command: CommandLine) -> bool:
        return command.has_flag("--enable-auto-tool-choice")

    def get_context_length(self, command: CommandLine) -> int | None:
        return command.get_integer("--max-model-len")
