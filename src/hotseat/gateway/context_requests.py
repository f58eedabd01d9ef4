"""Gives requests the context that they need, on models whose context length hotseat chooses."""

import re
from collections import defaultdict
from collections.abc import Hashable
from mmap import mmap

from hotseat.backends.server.backend import ServerBackend
from hotseat.backends.server.context_sizing import ContextDemand, ContextUnavailable
from hotseat.gateway.errors import HttpError

BYTES_PER_TOKEN = 3  # typical of code; prose has about 4
DEFAULT_OUTPUT_FRACTION = 1 / 8  # of the context, for a request that does not limit its output
MAX_OUTPUT_TOKENS = 16384  # some clients always send the model's maximum
MAX_ESTIMATED_BODY_BYTES = 1 << 20  # a larger body is mostly media, and scanning it would block the event loop

_GENERATION_ROUTES = ("/completions", "/completion", "/infill", "/messages", "/responses", "/api/chat", "/api/generate")
_DIGITS = b"0123456789"
_OUTPUT_LIMIT_PATTERN = re.compile(rb'"(?:max_(?:completion_|output_)?tokens|n_predict)"\s*:\s*(\d{1,9})')
_MEDIA_PATTERN = re.compile(rb'(?:;base64,|"data"\s*:\s*")[A-Za-z0-9+/=\\]*')


def estimate_token_count(path: str, body: bytearray | mmap, context_length: int) -> int:
    """Return roughly how many tokens a request's prompt and output have. The server reports a prompt's exact length."""
    if not path.endswith(_GENERATION_ROUTES) or len(body) > MAX_ESTIMATED_BODY_BYTES:
        return 0
    text = _MEDIA_PATTERN.sub(b"", body)
    other_bytes = len(text.translate(None, _DIGITS))
    digit_count = len(text) - other_bytes  # many tokenizers make each digit a token
    return digit_count + other_bytes // BYTES_PER_TOKEN + estimate_output_token_count(body, context_length)


def estimate_output_token_count(body: bytearray | mmap, context_length: int) -> int:
    match = _OUTPUT_LIMIT_PATTERN.search(body)
    return min(int(match[1]), MAX_OUTPUT_TOKENS) if match else int(context_length * DEFAULT_OUTPUT_FRACTION)


class ContextDemandTracker:
    """The demands of the waiting and running requests. A model's context is chosen for all of them together."""

    def __init__(self, backend: ServerBackend) -> None:
        self._backend = backend
        self._demands: dict[str, dict[Hashable, ContextDemand]] = defaultdict(dict)  # by model id and request

    def set_demand(self, model_id: str, request_key: Hashable, demand: ContextDemand) -> None:
        """Restart the model if it needs a longer context. Raise `HttpError` if it cannot have the required length."""
        if not (sizes := self._backend.get_context_sizes(model_id)):
            return
        try:
            self._backend.check_context_length(model_id, demand.required_length)
        except ContextUnavailable as error:
            raise HttpError(400, str(error), "context_length_exceeded") from None
        demands = self._demands[model_id]
        demands[request_key] = demand
        # The server aborts all its running requests if they fill their shared context.
        preferred_lengths = sorted(other.preferred_length for other in demands.values())[-sizes.sharing_slot_count :]
        required_length = max(other.required_length for other in demands.values())
        self._backend.resize_context(model_id, ContextDemand(required_length, sum(preferred_lengths)))

    def remove_demand(self, model_id: str, request_key: Hashable) -> None:
        if demands := self._demands.get(model_id):
            demands.pop(request_key, None)
