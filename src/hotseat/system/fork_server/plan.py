"""What a program's fork server preloads, as learned from the traces of its runs."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from hotseat.system.fork_server.runtime.trace_events import SPAWN, USER_MODULE, VARIABLE

type VariableSignature = list[tuple[str, str]]  # the name and a digest of the value, for each change in order


class TraceEvent(NamedTuple):
    kind: str
    name: str
    value: str | int | None


class Trace:
    """The trace file of one run, and how much of it has been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.signature: VariableSignature = []  # of the variables that it set before it was ready
        self.is_ready = False
        self.has_diverged = False  # its environment is no longer one that the plan replays
        self._offset_bytes = 0

    def read_new_events(self) -> Iterator[TraceEvent]:
        with suppress(OSError), self.path.open("rb") as file:
            file.seek(self._offset_bytes)
            for line in file:
                if line.endswith(b"\n"):
                    self._offset_bytes += len(line)
                    with suppress(msgspec.DecodeError):
                        yield msgspec.json.decode(line, type=TraceEvent)


class ImportPlan(msgspec.Struct):
    """Programs set variables such as `HF_HOME` before their imports, so `steps` replays those changes in order.

    A run may use the plan only if it makes the same changes, which `signature` identifies.
    """

    steps: list[TraceEvent] = []
    signature: VariableSignature | None = None  # None: no run has become ready yet
    varying_variables: set[str] = set()  # they differ between runs, so nothing after their change is preloaded
    excluded_modules: set[str] = set()
    source_mtimes_ns: dict[str, int] = {}  # of the user's files, which decide the order of the steps
    max_generation: int = 0  # of `multiprocessing` children
    ram_bytes: int = 0  # of the fork server

    def add_source_file(self, path: str) -> None:
        self.source_mtimes_ns.setdefault(path, _get_mtime_ns(path))

    def has_changed_source(self) -> bool:
        return any(_get_mtime_ns(path) != mtime_ns for path, mtime_ns in self.source_mtimes_ns.items())

    def merge_trace(self, trace: Trace) -> None:
        if not (events := list(trace.read_new_events())):
            return
        known_steps = set(self.steps)
        change_count = sum(step.kind == VARIABLE for step in self.steps)
        for event in events:
            if event.kind == USER_MODULE:
                self.excluded_modules.add(event.name)
                if event.value:
                    self.add_source_file(str(event.value))
            elif event.kind == SPAWN:
                self.max_generation = max(self.max_generation, int(event.value or 0))
            elif event.kind == VARIABLE:
                self._record_change(trace, event)
                if not trace.has_diverged and len(trace.signature) > change_count:
                    self.steps.append(event)
                    change_count += 1
            elif event not in known_steps and not trace.has_diverged and len(trace.signature) == change_count:
                self.steps.append(event)
                known_steps.add(event)

    def _record_change(self, trace: Trace, event: TraceEvent) -> None:
        if trace.is_ready or (trace.signature and trace.signature[-1][0] in self.varying_variables):
            trace.has_diverged = True
            return
        is_varying = event.name in self.varying_variables
        trace.signature.append((event.name, "" if is_varying else hashlib.sha256(repr(event).encode()).hexdigest()))
        is_expected = self.signature is None or self.signature[: len(trace.signature)] == trace.signature
        trace.has_diverged |= is_varying or not is_expected


def _get_mtime_ns(path: str) -> int:
    try:
        return Path(path).stat().st_mtime_ns
    except OSError:
        return 0
