"""The latest request of each recent conversation. A server's RAM cache returns a conversation only for its prompt."""

from collections.abc import Sequence

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from hotseat.backends.http import BodyPart, iterate_chunks

MAX_CONVERSATIONS = 32  # for each model
MAX_TOTAL_BYTES = 64 << 20  # for all models together
MIN_BODY_BYTES = 256  # recomputing a shorter prompt is faster than saving it
_RESPONSE_TAIL_BYTES = 2048
_MIN_MESSAGES_FOR_EDIT = 4  # in a shorter history, the last message may be all that identifies the conversation
_GENERATION_ROUTES = ("/completions", "/completion", "/messages", "/responses")


class Conversation(Struct, frozen=True):
    path: str
    body: bytes  # JSON, as the server received it
    # The end of its first response from this process, if it began in an earlier one. It reports the cache usage.
    resumed_response_tail: bytes = b""


class _PromptFields(Struct):
    messages: list[Raw] = []
    input: Raw = Raw()
    prompt: Raw = Raw()


class _LogEntry(Struct):
    model_id: str
    prefix: bytes  # the next request of the conversation begins with it
    conversation: Conversation
    has_been_evicted: bool = False


class ConversationLog:
    def __init__(self) -> None:
        self._entries: list[_LogEntry] = []  # oldest first

    def record_request(self, model_id: str, path: str, parts: Sequence[BodyPart], response_end: bytes) -> None:
        """Record a successful request in place of the one that it continues. Ignore it unless it has a prompt."""
        path, size_bytes = path.partition("?")[0], sum(map(len, parts))
        if not (path.endswith(_GENERATION_ROUTES) and MIN_BODY_BYTES <= size_bytes <= MAX_TOTAL_BYTES // 8):
            return
        body = b"".join(iterate_chunks(parts))
        try:
            prompt, prefix = _extract_prompt(body)
        except (msgspec.DecodeError, RecursionError):
            return
        if not prefix:
            return
        response_tail = b""
        if previous := self._pop_previous_entry(model_id, prompt):
            response_tail = previous.conversation.resumed_response_tail
            if previous.has_been_evicted:
                response_tail = response_end[-_RESPONSE_TAIL_BYTES:]
        self._entries.append(_LogEntry(model_id, prefix, Conversation(path, body, response_tail)))
        self._enforce_limits(model_id)

    def record_eviction(self, model_id: str) -> list[Conversation]:
        """Return the conversations of a model whose server is about to stop, newest first."""
        entries = self._list_entries(model_id)
        conversations = [entry.conversation for entry in entries]
        for entry in entries:
            entry.has_been_evicted, entry.conversation = True, replace(entry.conversation, resumed_response_tail=b"")
        return conversations

    def _list_entries(self, model_id: str) -> list[_LogEntry]:
        return [entry for entry in reversed(self._entries) if entry.model_id == model_id]

    def _pop_previous_entry(self, model_id: str, prompt: bytes) -> _LogEntry | None:
        previous = next((entry for entry in self._list_entries(model_id) if prompt.startswith(entry.prefix)), None)
        if previous:
            self._entries.remove(previous)
        return previous

    def _enforce_limits(self, model_id: str) -> None:
        for entry in self._list_entries(model_id)[MAX_CONVERSATIONS:]:
            self._entries.remove(entry)
        while sum(len(entry.prefix) + len(entry.conversation.body) for entry in self._entries) > MAX_TOTAL_BYTES:
            del self._entries[0]


def _extract_prompt(body: bytes) -> tuple[bytes, bytes]:
    """Return the prompt as JSON text, and the prefix that it shares with the conversation's next prompt."""
    fields = msgspec.json.decode(body, type=_PromptFields)
    if messages := fields.messages:
        # Clients regenerate the last message, or remove a `cache_control` marker from it.
        stable_messages = messages[:-1] if len(messages) >= _MIN_MESSAGES_FOR_EDIT else messages
        return b"".join(messages), b"".join(stable_messages)
    prompt = bytes(fields.prompt) or bytes(fields.input)
    return prompt, prompt[:-1]  # without the closing quote or bracket
