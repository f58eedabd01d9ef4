"""What the prompt cache saves and restores, against a fake llama-server. test_llama_server.py uses the real one."""

import asyncio
import json
import os
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from hotseat.backends.server import conversation_log
from hotseat.backends.server.adapters.llama_cpp import prompt_cache
from hotseat.backends.server.adapters.llama_cpp.slot_client import SlotClient
from hotseat.backends.server.conversation_log import Conversation, ConversationLog
from hotseat.config import ServerConfig

SYSTEM_PROMPT = "You are a careful agent. " * 12


class FakeControlClient:
    """One process of a server whose only slot is occupied."""

    def __init__(self, directory, companion_suffixes=(), lora_adapters=(), **properties):
        self.directory, self.companion_suffixes, self.lora_adapters = directory, companion_suffixes, lora_adapters
        self.properties = {"total_slots": 1, "default_generation_settings": {"n_ctx": 512}, **properties}
        self.paths = []

    async def fetch_json(self, call):
        self.paths.append(call.path)
        if call.path.endswith("=save"):
            for suffix in ("", *self.companion_suffixes):
                (self.directory / f"{call.body['filename']}{suffix}").write_bytes(bytes(100))
            return {"n_saved": 10, "n_written": 100}
        return {"/props": self.properties, "/lora-adapters": self.lora_adapters}.get(call.path, {})

    async def send_call(self, call):
        return json.dumps(await self.fetch_json(call)).encode()

    @property
    def is_restored(self):
        return "/slots/0?action=restore" in self.paths


class SwappedModel:
    def __init__(self, directory, *flags):
        directory.mkdir(exist_ok=True)
        self.directory = directory
        self.server = ServerConfig(("llama-server", "--slot-save-path", str(directory), *flags), saves_slots=True)
        self.cache = prompt_cache.SlotPromptCache(SimpleNamespace(register_temp_files=lambda pattern: None))

    def start_server(self, **options):
        client = FakeControlClient(self.directory, **options)
        asyncio.run(self.cache.restore("a", "fingerprint", self.server, client))
        return client

    def stop_server(self, client, conversations=()):
        """Return the names of the saved files."""
        asyncio.run(self.cache.save("a", self.server, client, conversations))
        return [path.name for path in self.directory.iterdir()]


def test_server_with_lora_adapters_is_not_saved(tmp_path):
    model = SwappedModel(tmp_path)
    assert model.stop_server(model.start_server(lora_adapters=[{"id": 0, "scale": 0.0}])) == []


def test_sleeping_server_receives_no_call_that_reloads_its_model(tmp_path):
    model = SwappedModel(tmp_path)
    client = model.start_server()
    client.properties["is_sleeping"], client.paths = True, []
    assert model.stop_server(client, [Conversation("/completion", b'{"prompt":"a"}')]) == []
    assert client.paths == ["/props"]


@pytest.mark.parametrize("is_replaced_while_running", [False, True])
@pytest.mark.parametrize(
    "arguments", ["--control-vector other.gguf,{}", "--control-vector-scaled {}:-0.5", "--hf-repo downloaded"]
)
def test_cache_is_not_restored_after_weights_are_replaced(tmp_path, arguments, is_replaced_while_running):
    (path := tmp_path / "weights.gguf").touch()
    model = SwappedModel(tmp_path / "slots", *arguments.format(path).split())
    properties = {"model_path": str(path)} if "downloaded" in arguments else {}
    model.stop_server(model.start_server(**properties))
    client = model.start_server(**properties)
    assert client.is_restored
    if is_replaced_while_running:
        os.utime(path, (1, 1))
    model.stop_server(client)
    os.utime(path, (1, 1))
    assert not model.start_server(**properties).is_restored


def test_companion_files_are_private_counted_and_deleted(tmp_path, monkeypatch):
    model, suffixes = SwappedModel(tmp_path), (".tokens.json", ".checkpoints")
    assert len(model.stop_server(model.start_server(companion_suffixes=suffixes))) == 3
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    client = model.start_server(companion_suffixes=suffixes)
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(prompt_cache, "MAX_TOTAL_BYTES", 250)
    assert model.stop_server(client) == []


@pytest.mark.parametrize(
    ("response_tails", "skipped_swap_count"),
    [
        ([b'{"cache_n":0}', b'{"cached_tokens":0}', b""], 8),
        ([b'{"cache_n":0}', b'{"cache_n":70}'], 0),
        ([b"", b"data: [DONE]"], 0),
    ],
)
def test_saving_pauses_if_no_resumed_conversation_reused_a_token(tmp_path, response_tails, skipped_swap_count):
    model = SwappedModel(tmp_path)
    model.stop_server(model.start_server())
    conversations = [Conversation("/completion", b"{}", tail) for tail in response_tails]
    is_saved = [bool(model.stop_server(model.start_server(), conversations))]
    is_saved += [bool(model.stop_server(model.start_server())) for _ in range(skipped_swap_count)]
    assert is_saved == [False] * skipped_swap_count + [True]


def record_chat(log, *texts, model_id="a", response=b""):
    body = json.dumps({"messages": [{"content": text} for text in (SYSTEM_PROMPT, *texts)]}).encode()
    log.record_request(model_id, "/v1/chat/completions?x=1", [body], response)


def list_last_messages(log, model_id="a"):
    return [json.loads(entry.body)["messages"][-1]["content"] for entry in log.record_eviction(model_id)]


@pytest.mark.parametrize(
    ("path", "field", "limit"),
    [
        ("/completion", "prompt", "n_predict"),
        ("/v1/messages", "messages", "max_tokens"),
        ("/v1/responses", "input", "max_output_tokens"),
    ],
)
def test_replayed_request_is_padded_and_has_an_output_limit(path, field, limit):
    client, body = SimpleNamespace(send_call=AsyncMock()), json.dumps({field: "hi", limit: 1000}).encode()
    slots = SlotClient(client, {"total_slots": 1, "default_generation_settings": {"n_ctx": 512}})
    asyncio.run(slots.load_from_ram_cache(Conversation(path, body)))
    (call,) = client.send_call.await_args.args
    assert (call.body[limit], len(json.dumps(call.body[field])) > 2 * 512) == (1, True)


def test_log_keeps_latest_request_of_each_conversation():
    log = ConversationLog()
    for texts in (["x"], ["y"], ["x", "reply", "x2"], ["x", "reply", "edited"], ["x", "reply", "x2", "reply", "x3"]):
        record_chat(log, *texts)
    record_chat(log, "z", model_id="b")
    for prompt in (SYSTEM_PROMPT, f"{SYSTEM_PROMPT} and more"):
        log.record_request("c", "/completion", [json.dumps({"prompt": prompt}).encode()], b"")
    assert (list_last_messages(log), list_last_messages(log, "b")) == (["x3", "y"], ["z"])
    assert len(log.record_eviction("c")) == 1


def test_log_keeps_only_first_response_after_an_eviction():
    log = ConversationLog()
    record_chat(log, "x", response=b"before")
    log.record_eviction("a")
    record_chat(log, "x", "reply", "x2", response=b"first")
    record_chat(log, "x", "reply", "x2", "reply", "x3", response=b"second")
    record_chat(log, "y", response=b"new")
    assert [entry.resumed_response_tail for entry in log.record_eviction("a")] == [b"", b"first"]
    assert [entry.resumed_response_tail for entry in log.record_eviction("a")] == [b"", b""]


def test_log_is_bounded_and_ignores_other_bodies(monkeypatch):
    log = ConversationLog()
    for body in (bytes(300), b"[" * 100_000, json.dumps({"messages": SYSTEM_PROMPT}).encode(), b'{"prompt":"short"}'):
        log.record_request("a", "/completion", [body], b"")
    log.record_request("a", "/v1/embeddings", [json.dumps({"input": SYSTEM_PROMPT}).encode()], b"")
    assert log.record_eviction("a") == []
    for index in range(40):
        record_chat(log, index)
    assert list_last_messages(log) == list(range(39, 7, -1))
    monkeypatch.setattr(conversation_log, "MAX_TOTAL_BYTES", 3000)
    record_chat(log, 40)
    assert list_last_messages(log) == [40, 39, 38, 37]
