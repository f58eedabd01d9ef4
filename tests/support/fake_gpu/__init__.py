"""Fake GPUs behind a fake NVML, and a server that uses them."""

from tests.support.fake_gpu.gpu_harness import (
    FAKE_GPU_DIRECTORY,
    FakeGpus,
    build_gpu_model,
    get_model_states,
    get_size_mib,
    get_status,
    send_chats,
)

__all__ = [
    "FAKE_GPU_DIRECTORY",
    "FakeGpus",
    "build_gpu_model",
    "get_model_states",
    "get_size_mib",
    "get_status",
    "send_chats",
]
