"""What a server prints before it is ready. No request has reached it yet, so clients may see this output."""

import re
from collections import deque
from collections.abc import Callable

_TAIL_LINE_COUNT = 20
_MAX_LINE_BYTES = 1024
_MAX_PENDING_BYTES = 1 << 16
_LINE_BREAK_PATTERN = re.compile(rb"[\r\n]+")
_ANSI_ESCAPE_PATTERN = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PORT_IN_USE_PATTERN = re.compile(r"address already in use|couldn't bind|only one usage of each socket", re.IGNORECASE)
_EXCEPTION_PATTERN = re.compile(r"\b[A-Z]\w*(?:Error|Exception): ")


class StartupLog:
    """Matches each line as it arrives, since a long traceback can follow the cause of a failure."""

    def __init__(self, is_out_of_memory: Callable[[str], bool], on_line: Callable[[str], None]) -> None:
        self.out_of_memory_line = ""
        self.port_in_use_line = ""
        self._first_exception_line = ""
        self._is_out_of_memory = is_out_of_memory
        self._on_line = on_line
        self._tail: deque[str] = deque(maxlen=_TAIL_LINE_COUNT)
        self._pending = b""

    def add_chunk(self, chunk: bytes) -> None:
        *lines, pending = _LINE_BREAK_PATTERN.split(self._pending + chunk)
        self._pending = pending[:_MAX_PENDING_BYTES]
        for line in lines:
            self._add_line(line)

    def flush(self) -> None:
        """Treat an unterminated last line as complete."""
        self.add_chunk(b"\n")

    def format_excerpt(self) -> str:
        """Return the cause and the last lines, to follow a sentence."""
        if not self._tail:
            return " It printed nothing."
        cause = self.port_in_use_line or self.out_of_memory_line or self._first_exception_line
        cause_lines = ["It reported:", cause] if cause and cause not in self._tail else []
        return "\n".join(["", *cause_lines, "Its last output:", *self._tail])

    def _add_line(self, data: bytes) -> None:
        if len(data) > _MAX_LINE_BYTES:
            # Cut between words: a part of a secret would not be redacted.
            data = data[:_MAX_LINE_BYTES].rpartition(b" ")[0] + b" ..."
        if not (line := _ANSI_ESCAPE_PATTERN.sub("", data.decode(errors="replace")).rstrip()):
            return
        self._tail.append(line)
        self._on_line(line)
        if self._is_out_of_memory(line):
            self.out_of_memory_line = line
        elif _PORT_IN_USE_PATTERN.search(line):
            self.port_in_use_line = line
        elif not self._first_exception_line and _EXCEPTION_PATTERN.search(line):
            self._first_exception_line = line
