"""Makes stdout and stderr non-blocking, so that a pager or a stalled log collector cannot freeze the event loop."""

import io
import os
import select
import sys
import threading
from collections.abc import Buffer, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress

from hotseat.config.redaction import SecretSet, StreamRedactor

MAX_PENDING_BYTES = 1 << 20  # per stream, in addition to the batch that is being written
CLOSE_TIMEOUT_S = 1


class BackgroundWriter(io.RawIOBase):
    """Writes to a file descriptor from a thread. Output beyond `MAX_PENDING_BYTES` is replaced by a notice."""

    def __init__(self, descriptor: int, name: str, redactor: StreamRedactor | None = None) -> None:
        self.name = name
        self._redactor = redactor
        self._descriptor = descriptor
        self._pending = bytearray()
        self._dropped_line_count: int | None = None  # None: nothing was dropped after `_pending`
        self._condition = threading.Condition()
        self._thread = threading.Thread(target=self._write_batches, name=f"hotseat-{name}", daemon=True)
        self._thread.start()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, buffer: Buffer, /) -> int:
        data = bytes(buffer)
        size_bytes = len(data)
        with self._condition:
            data = self._redactor.redact_chunk(data) if self._redactor else data
            if self._dropped_line_count is None and len(self._pending) < MAX_PENDING_BYTES:
                self._pending += data
            else:
                self._dropped_line_count = (self._dropped_line_count or 0) + data.count(b"\n")
            self._condition.notify()
        return size_bytes

    def close(self) -> None:
        """Wait up to `CLOSE_TIMEOUT_S` for the pending output to be read. The descriptor stays open."""
        if not self.closed:
            with self._condition:
                super().close()
                self._condition.notify()
            self._thread.join(CLOSE_TIMEOUT_S)

    def _write_batches(self) -> None:
        while batch := self._wait_for_batch():
            unwritten = memoryview(batch)
            with suppress(OSError):  # a closed terminal or a full disk must not stop the gateway
                while unwritten:
                    try:
                        unwritten = unwritten[os.write(self._descriptor, unwritten) :]
                    except BlockingIOError:  # a process that shares the descriptor has set O_NONBLOCK
                        select.select([], [self._descriptor], [])

    def _wait_for_batch(self) -> bytearray:
        """Return the pending output. It is empty only after `close`."""
        with self._condition:
            self._condition.wait_for(lambda: self._pending or self.closed)
            batch, self._pending = self._pending, bytearray()
            if self._dropped_line_count is not None:
                notice = f"hotseat: dropped {self._dropped_line_count or 1} lines, because {self.name} was not read.\n"
                batch += (b"" if batch.endswith(b"\n") else b"\n") + notice.encode()
                self._dropped_line_count = None
        return batch


@contextmanager
def use_nonblocking_console(secrets: SecretSet) -> Iterator[None]:
    """Replace `sys.stdout` and `sys.stderr`, which also covers the logs and warnings of libraries.

    `secrets` are redacted from stderr, where libraries print. `LogStore` redacts what it writes to stdout.
    """
    with ExitStack() as stack:
        for name, stream, redirect in (
            ("stdout", sys.stdout, redirect_stdout),
            ("stderr", sys.stderr, redirect_stderr),
        ):
            if stream is None:  # the process was started with this descriptor closed
                continue
            stream.flush()
            writer = BackgroundWriter(stream.fileno(), name, StreamRedactor(secrets) if name == "stderr" else None)
            wrapper = io.TextIOWrapper(writer, stream.encoding, "backslashreplace", write_through=True)
            stack.enter_context(redirect(stack.enter_context(wrapper)))
        yield
