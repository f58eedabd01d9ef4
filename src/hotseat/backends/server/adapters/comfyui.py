"""The adapter for ComfyUI, which runs queued jobs after their requests have returned."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from hotseat.backends.server.adapters.base import EngineAdapter, SleepApi
from hotseat.config import BusyProbeConfig, HttpCall, ModelConfig

COMFYUI_MODEL_ID = "comfyui_auto"  # the model behind llama-swap's /comfyui route

_MIN_CONCURRENCY_LIMIT = 50  # its web page sends many requests at once
# Its directory, image or launcher; but other servers often read weights from its `models` directory.
_ARGUMENT_PATTERN = re.compile(r"comfyui(?!.*[/\\]models[/\\])|(?:^|[/\\])comfy$", re.IGNORECASE)


class ComfyUiAdapter(EngineAdapter):
    name = "comfyui"
    sleep_api = SleepApi(
        sleep_calls=(HttpCall("/free", body={"unload_models": True, "free_memory": True}),),
        wake_calls=(),  # it loads what the next job needs by itself
        frees_asynchronously=True,
    )
    busy_probe = BusyProbeConfig("/queue", ("queue_running", "queue_pending"))
    allocates_per_job = True
    health_endpoints = ("/system_stats",)

    def needs_busy_probe(self, model_id: str, argv: Sequence[str]) -> bool:
        return model_id == COMFYUI_MODEL_ID or any(map(_ARGUMENT_PATTERN.search, argv))

    def apply_model_defaults(self, model: ModelConfig) -> ModelConfig:
        if model.id != COMFYUI_MODEL_ID:
            return model
        limit = model.concurrency_limit and max(model.concurrency_limit, _MIN_CONCURRENCY_LIMIT)
        return replace(model, concurrency_limit=limit, ignores_websockets=True)
