"""Moves conversations between llama-server's slots, its RAM cache and files.

Only a slot can be saved, and the RAM cache has no API. But when a request arrives, the server moves the selected slot's
conversation to the RAM cache and loads the best match from there, before it checks the prompt's length. A prompt that
is padded beyond the context length therefore moves conversations, and computes nothing.
"""

import glob
import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from hotseat.backends.server.control_client import ControlClient
from hotseat.backends.server.conversation_log import Conversation
from hotseat.config import HttpCall

# What a failed call, or a response of another shape than llama-server's, raises.
RESPONSE_ERRORS = (OSError, LookupError, TypeError, AttributeError, ValueError, RecursionError)

_PROMPT_SPEED_PATTERN = re.compile(rb"^llamacpp:prompt_tokens_seconds (\d[\d.e+]*)", re.MULTILINE)
_FILE_HEADER_BYTES = 12  # the token ids follow, 4 bytes each
# For the routes that have no `/apply-template`, by last path segment: the history's field, and an assistant message.
_HISTORY_FORMATS: dict[str, tuple[str, object]] = {
    "messages": ("messages", {"role": "assistant", "content": "a"}),
    "responses": ("input", {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]}),
}
# In case a tokenizer merges the padding, or a template drops it, so that the prompt fits the context after all.
_OUTPUT_LIMITS = {"max_tokens": 1, "max_output_tokens": 1, "n_predict": 1}


class SlotFile(NamedTuple):
    path: Path
    token_count: int
    size_bytes: int

    def read_token_ids(self) -> bytes:
        with self.path.open("rb") as file:
            return file.read(_FILE_HEADER_BYTES + 4 * self.token_count)


class SlotClient:
    """Every method may raise one of `RESPONSE_ERRORS`."""

    def __init__(self, client: ControlClient, properties: Any) -> None:
        """`properties` is the response to `GET /props`."""
        self._client = client
        self._context_length: int = properties["default_generation_settings"]["n_ctx"]
        self.slot_count: int = properties["total_slots"]
        # Builds that predate this property, and forks of them, may truncate a padded prompt and compute it.
        self.can_access_ram_cache = "is_sleeping" in properties

    async def fetch_prompt_speed(self) -> float:
        """Return the prompt tokens per second, or 0 if unknown."""
        with suppress(OSError):
            if match := _PROMPT_SPEED_PATTERN.search(await self._client.send_call(HttpCall("/metrics", "GET"))):
                return float(match[1])
        return 0

    async def save_slot(self, slot: int, path: Path) -> SlotFile | None:
        """Return None if the slot is empty. No file remains then, or after a failure."""
        slot_file = None
        try:
            path.touch(0o600)
            result = await self._client.fetch_json(HttpCall(f"/slots/{slot}?action=save", body={"filename": path.name}))
            if result["n_saved"]:
                if not result["n_written"]:  # the status is 200 even so
                    raise OSError("the disk is full")
                size_bytes = result["n_written"]
                for companion in _list_companion_files(path):
                    size_bytes += companion.stat().st_size
                    with suppress(PermissionError):  # a container may own it
                        companion.chmod(0o600)
                slot_file = SlotFile(path, result["n_saved"], size_bytes)
        finally:
            if not slot_file:
                delete_slot_file(path)
        return slot_file

    async def restore_slot(self, slot: int, path: Path) -> None:
        await self._client.send_call(HttpCall(f"/slots/{slot}?action=restore", body={"filename": path.name}))

    async def erase_slot(self, slot: int) -> None:
        await self._client.send_call(HttpCall(f"/slots/{slot}?action=erase", body={}))

    async def restore_to_ram_cache(self, paths: Iterable[Path]) -> None:
        """The server must not have served a request yet: new prompts then take its slots from the highest down."""
        for path, slot in zip(paths, itertools.cycle(reversed(range(self.slot_count))), strict=False):
            await self.restore_slot(slot, path)
            await self._send_padded_prompt([])
            await self.erase_slot(slot)

    async def load_from_ram_cache(self, conversation: Conversation) -> None:
        """Move the conversation to a slot, if the RAM cache has it. All slots must be empty."""
        fields = msgspec.json.decode(conversation.body)
        if history_format := _HISTORY_FORMATS.get(conversation.path.rpartition("/")[2]):
            name, assistant_message = history_format
            history = [{"role": "user", "content": fields[name]}] if isinstance(fields[name], str) else fields[name]
            history += [assistant_message, {"role": "user", "content": " a" * self._context_length}]
            await self._send_padded_request(conversation.path, fields | {name: history, "stream": False})
            return
        if "messages" in fields:
            fields = await self._client.fetch_json(HttpCall("/apply-template", body=fields))
        await self._send_padded_prompt(fields["prompt"] if isinstance(fields["prompt"], list) else [fields["prompt"]])

    async def _send_padded_prompt(self, prompt: list[object]) -> None:
        await self._send_padded_request("/completion", {"prompt": prompt + [0] * (self._context_length + 1)})

    async def _send_padded_request(self, path: str, fields: dict[str, Any]) -> None:
        with suppress(OSError):  # status 400
            await self._client.send_call(HttpCall(path, body=fields | _OUTPUT_LIMITS))


def delete_slot_file(path: Path) -> None:
    for file in (path, *_list_companion_files(path)):
        with suppress(OSError):
            file.unlink()


def _list_companion_files(path: Path) -> list[Path]:
    """ik_llama.cpp also writes `NAME.tokens.json` and `NAME.checkpoints`."""
    return list(path.parent.glob(f"{glob.escape(path.name)}.*"))
