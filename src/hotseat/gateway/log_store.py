"""Bounded buffers of recent output from hotseat and its model servers. A slow reader never blocks a writer."""

import asyncio
import logging
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from enum import Enum

from hotseat.config import Config
from hotseat.config.redaction import SecretSet, StreamRedactor, redact_text

MAX_BUFFER_BYTES = 100 << 10  # per source
MAX_REDACTORS = 4096  # those of the replicas that wrote last are kept


class LogGroup(Enum):
    """The values are those of `logToStdout`."""

    PROXY = "proxy"  # hotseat's own log
    UPSTREAM = "upstream"  # the output of every model server
    ALL = "both"


type LogSource = str | LogGroup  # a string is a model id


class _LogBuffer:
    def __init__(self) -> None:
        self.data = bytearray()
        self.end_offset = 0  # the total number of bytes written
        self.changed = asyncio.Event()

    def write(self, data: bytes) -> None:
        self.data += data
        del self.data[:-MAX_BUFFER_BYTES]
        self.end_offset += len(data)
        self.changed.set()


class LogStore(logging.Handler):
    """Receives hotseat's own records as a logging handler, and prints the group that `logToStdout` selects."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        self._secrets = SecretSet()
        self._redactors: dict[int, StreamRedactor] = {}  # by replica id, because the output of replicas interleaves
        self._buffers: defaultdict[LogSource, _LogBuffer] = defaultdict(_LogBuffer)
        self._loop = asyncio.get_running_loop()
        self._are_streams_closed = False
        self.apply_config(config)

    def apply_config(self, config: Config) -> None:
        self._config = config
        self._secrets.add_forms(config.secrets)

    def emit(self, record: logging.LogRecord) -> None:
        line = redact_text(f"{self.format(record)}\n", self._secrets.forms).encode(errors="replace")
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._write_output, line, LogGroup.PROXY)

    def add_model_output(self, model_id: str, replica_id: int, data: bytes) -> None:
        redactor = self._redactors.pop(replica_id, None) or StreamRedactor(self._secrets)
        self._redactors[replica_id] = redactor
        if len(self._redactors) > MAX_REDACTORS:
            del self._redactors[next(iter(self._redactors))]
        self._write_output(redactor.redact_chunk(data), LogGroup.UPSTREAM, model_id)

    def get_history(self, source: LogSource) -> bytes:
        return bytes(self._buffers[source].data)

    async def stream_output(self, source: LogSource, include_history: bool = True) -> AsyncIterator[bytes]:
        """Yield output as it is written. A reader that lags by more than `MAX_BUFFER_BYTES` skips the excess."""
        buffer = self._buffers[source]
        read_offset = 0 if include_history else buffer.end_offset
        while not self._are_streams_closed:
            unread_bytes, read_offset = buffer.end_offset - read_offset, buffer.end_offset
            if unread_bytes:
                yield bytes(buffer.data[-unread_bytes:])
            else:
                buffer.changed.clear()
                await buffer.changed.wait()

    def close_streams(self) -> None:
        self._are_streams_closed = True
        for buffer in self._buffers.values():
            buffer.changed.set()

    def _write_output(self, data: bytes, group: LogGroup, *model_ids: str) -> None:
        sources: list[LogSource] = [group, *model_ids, LogGroup.ALL]
        for source in sources:
            self._buffers[source].write(data)
        if sys.stdout and self._config.log_to_stdout in (group.value, LogGroup.ALL.value):
            sys.stdout.buffer.write(data)  # `use_nonblocking_console` keeps this from blocking or raising
