"""Saves llama-server's conversations across a swap, so that their prompts are not processed again."""

import asyncio
import itertools
import logging
import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

from hotseat.backends.server.adapters.base import extend_server
from hotseat.backends.server.adapters.llama_cpp.command import LLAMA_PROGRAMS
from hotseat.backends.server.adapters.llama_cpp.slot_client import (
    RESPONSE_ERRORS,
    SlotClient,
    SlotFile,
    delete_slot_file,
)
from hotseat.backends.server.control_client import ControlClient
from hotseat.backends.server.conversation_log import Conversation
from hotseat.config import HttpCall, ServerConfig
from hotseat.formats.command_line import CommandLine
from hotseat.system.processes import ProcessReaper
from hotseat.system.temp_files import create_temp_directory

log = logging.getLogger("hotseat")

MAX_TOTAL_BYTES = 8 << 30  # for all models together, and at most half of the free disk space
ROUND_TRIP_FACTOR = 2  # restoring takes about as long as saving
_MIN_SAMPLE_TOKENS = 100  # a shorter prompt is fast either way, and does not predict the cost of longer ones
_BACKOFF_SWAP_COUNT = 8  # swaps without saving, after a save that failed, was slower than recomputation or was not used
_REQUIRED_ENV = {"LLAMA_ARG_ENDPOINT_METRICS": "1"}
_CACHED_TOKENS_PATTERN = re.compile(rb'"(?:cache_n|cached_tokens|cache_read_input_tokens)":(\d+)')

type _ServerIdentity = tuple[object, ...]


@dataclass
class _SavedSlots:
    """One model's slot files. llama-server restores any file that fits, so only `identity` prevents a mismatch."""

    identity: _ServerIdentity
    slot_files: list[SlotFile] = field(default_factory=list)
    ram_cache_files: list[SlotFile] = field(default_factory=list)  # newest first
    is_restored: bool = False  # into the running server
    prompt_tokens_per_s: float = 0  # 0: unknown
    remaining_skip_count: int = 0

    @property
    def files(self) -> list[SlotFile]:
        return self.slot_files + self.ram_cache_files

    @property
    def total_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)

    def detach_files(self) -> Self:
        """Return a copy that owns the files."""
        detached, self.slot_files, self.ram_cache_files = replace(self), [], []
        return detached

    def delete_files(self) -> None:
        for file in self.detach_files().files:
            delete_slot_file(file.path)


class SlotPromptCache:
    def __init__(self, reaper: ProcessReaper) -> None:
        self._reaper = reaper
        self._temp_directory: Path | None = None
        self._slots_by_model: dict[str, _SavedSlots] = {}  # least recently saved first
        # Of each running server whose cache may be saved, as of its start: its files can be replaced while it runs.
        self._identities = WeakKeyDictionary[ControlClient, _ServerIdentity]()
        self._file_prefix = f"hotseat-{os.urandom(8).hex()}-"
        self._file_numbers = itertools.count()

    def prepare_server(self, server: ServerConfig) -> ServerConfig:
        flags = []
        if not _get_save_directory(server):
            try:
                if not (self._temp_directory and self._temp_directory.exists()):
                    self._temp_directory = create_temp_directory()
                    self._reaper.register_temp_files(self._temp_directory)
            except OSError:
                return server
            flags = ["--slot-save-path", str(self._temp_directory)]
        return extend_server(server, LLAMA_PROGRAMS, flags, _REQUIRED_ENV)

    async def restore(self, model_id: str, fingerprint: str, server: ServerConfig, client: ControlClient) -> None:
        saved = self._slots_by_model.get(model_id)
        # Detached before the first await, since another replica of the model may save or restore concurrently.
        detached = saved.detach_files() if saved else _SavedSlots(())
        try:
            properties = await client.fetch_json(HttpCall("/props", "GET"))
            # A file holds no record of the adapter scales, which any request can change.
            if await client.fetch_json(HttpCall("/lora-adapters", "GET")):
                return
            self._identities[client] = identity = _build_identity(fingerprint, server, properties)
            if saved and detached.files and detached.identity == identity:
                await _restore_files(detached, SlotClient(client, properties))
                saved.is_restored = True
        except RESPONSE_ERRORS as error:
            log.debug("%s: its prompt cache was not restored: %s", model_id, error)
        finally:
            detached.delete_files()

    async def save(
        self, model_id: str, server: ServerConfig, client: ControlClient, conversations: Sequence[Conversation]
    ) -> None:
        """Take at most `server.unload_timeout_s`, since the server may be hung."""
        if not (directory := _get_save_directory(server)):
            log.warning("%s: saveSlots has no directory to write to. Add --slot-save-path to its cmd", model_id)
            return
        if not (identity := self._identities.get(client)):
            return
        saved = self._slots_by_model.pop(model_id, None) or _SavedSlots(identity)
        saved.delete_files()
        self._slots_by_model[model_id] = saved = saved if saved.identity == identity else _SavedSlots(identity)
        if saved.is_restored and _has_ignored_restored_cache(conversations):
            log.info(
                "%s did not use its restored prompt cache. The next %d swaps skip it", model_id, _BACKOFF_SWAP_COUNT
            )
            saved.remaining_skip_count = _BACKOFF_SWAP_COUNT
        saved.is_restored = False
        if saved.remaining_skip_count:
            saved.remaining_skip_count -= 1
            return
        try:
            async with asyncio.timeout(server.unload_timeout_s):
                await self._save_conversations(saved, directory, client, conversations)
        except RESPONSE_ERRORS as error:
            saved.remaining_skip_count = _BACKOFF_SWAP_COUNT
            log.debug("%s: its prompt cache was not saved: %r", model_id, error)

    async def _save_conversations(
        self, saved: _SavedSlots, directory: Path, client: ControlClient, conversations: Sequence[Conversation]
    ) -> None:
        properties = await client.fetch_json(HttpCall("/props", "GET"))
        if properties.get("is_sleeping"):  # its cache is already lost, and any other call would reload the model
            return
        slots = SlotClient(client, properties)
        # The few tokens that follow a restore are processed slowly, and understate the speed.
        saved.prompt_tokens_per_s = max(saved.prompt_tokens_per_s, await slots.fetch_prompt_speed())
        self._reaper.register_temp_files(directory.absolute() / f"{self._file_prefix}*")
        start_s = time.monotonic()
        occupied_slots = []
        for slot in range(slots.slot_count):
            if slot_file := await slots.save_slot(slot, self._create_path(directory)):
                occupied_slots.append(slot)
                saved.slot_files.append(slot_file)
                if not self._enforce_size_limit(directory, saved):
                    delete_slot_file(saved.slot_files.pop().path)
                    raise OSError("its slots exceed the size limit")
        if conversations and slots.can_access_ram_cache:
            for slot in occupied_slots:
                await slots.erase_slot(slot)
            await self._save_ram_cache(saved, directory, slots, conversations)
        token_count = sum(file.token_count for file in saved.files)
        round_trip_s = ROUND_TRIP_FACTOR * (time.monotonic() - start_s)
        if _MIN_SAMPLE_TOKENS <= token_count < round_trip_s * saved.prompt_tokens_per_s:
            saved.remaining_skip_count = _BACKOFF_SWAP_COUNT

    async def _save_ram_cache(
        self, saved: _SavedSlots, directory: Path, slots: SlotClient, conversations: Sequence[Conversation]
    ) -> None:
        """Save each of `conversations` that is in the RAM cache, until the size limit is reached."""
        saved_prompts = {file.read_token_ids() for file in saved.files}
        for conversation in conversations:
            with suppress(*RESPONSE_ERRORS):  # a prompt with an image, for example, cannot be sent as text
                await slots.load_from_ram_cache(conversation)
            if not (slot_file := await self._move_slot_to_file(slots, directory)):
                continue
            saved.ram_cache_files.append(slot_file)
            if (token_ids := slot_file.read_token_ids()) in saved_prompts:  # the RAM cache also has copies of slots
                delete_slot_file(saved.ram_cache_files.pop().path)
            elif not self._enforce_size_limit(directory, saved):
                delete_slot_file(saved.ram_cache_files.pop().path)
                return
            saved_prompts.add(token_ids)

    async def _move_slot_to_file(self, slots: SlotClient, directory: Path) -> SlotFile | None:
        """Save and erase the only occupied slot, if there is one."""
        for slot in range(slots.slot_count):
            if slot_file := await slots.save_slot(slot, self._create_path(directory)):
                try:
                    await slots.erase_slot(slot)
                except BaseException:
                    delete_slot_file(slot_file.path)
                    raise
                return slot_file
        return None

    def _create_path(self, directory: Path) -> Path:
        return directory / f"{self._file_prefix}{next(self._file_numbers)}"

    def _enforce_size_limit(self, directory: Path, newest: _SavedSlots) -> bool:
        """Delete other models' oldest files. Return False, and delete nothing, if `newest` alone exceeds the limit."""
        total_bytes = sum(saved.total_bytes for saved in self._slots_by_model.values())
        limit_bytes = min(MAX_TOTAL_BYTES, (shutil.disk_usage(directory).free + total_bytes) // 2)
        if newest.total_bytes > limit_bytes:
            return False
        for saved in self._slots_by_model.values():
            if total_bytes > limit_bytes and saved is not newest:
                total_bytes -= saved.total_bytes
                saved.delete_files()
        return True


async def _restore_files(saved: _SavedSlots, slots: SlotClient) -> None:
    await slots.restore_to_ram_cache(file.path for file in reversed(saved.ram_cache_files))
    # From the lowest slot up, since a new conversation takes the highest unused slot.
    for slot, file in enumerate(saved.slot_files):
        await slots.restore_slot(slot, file.path)


def _has_ignored_restored_cache(conversations: Sequence[Conversation]) -> bool:
    """Return whether conversations resumed, and none reused a token. Files lack a hybrid model's checkpoints."""
    matches = (_CACHED_TOKENS_PATTERN.search(conversation.resumed_response_tail) for conversation in conversations)
    return max((int(match[1]) for match in matches if match), default=None) == 0


def _get_save_directory(server: ServerConfig) -> Path | None:
    directory = CommandLine(server.argv, server.env).get_value("--slot-save-path")
    return Path(directory) if directory else None


def _build_identity(fingerprint: str, server: ServerConfig, properties: Any) -> _ServerIdentity:
    """Extend `fingerprint` with the build, the context size, a downloaded model and the control vectors."""
    paths = [properties.get("model_path", "")]
    for flag, value in itertools.pairwise(CommandLine(server.argv, server.env).words):
        if flag in ("--control-vector", "--control-vector-scaled"):
            paths += (re.sub(r":[-+.\deE]+$", "", item) for item in value.split(","))  # without `:SCALE`
    context_length = properties["default_generation_settings"]["n_ctx"]
    return fingerprint, properties.get("build_info"), context_length, *paths, *map(_get_file_version, paths)


def _get_file_version(path: str) -> tuple[int, int, int] | None:
    with suppress(OSError):  # it may be in a container
        stat = Path(path).stat()
        return stat.st_size, stat.st_mtime_ns, stat.st_ino
    return None
