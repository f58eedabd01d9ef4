"""Records what the processes of a running program import, and how it changes its environment, in a trace file."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from importlib.machinery import ModuleSpec
from typing import Any

from .imports import ImportObserver, is_library, list_importing_modules
from .trace_events import LIBRARY_MODULE, USER_MODULE, VARIABLE


class Tracer:
    def __init__(self, path: str, observer: ImportObserver, is_main_process: bool) -> None:
        self._path = path
        self._main_pid = os.getpid() if is_main_process else None
        self._library_names: set[str] = set()
        self._is_enabled = True
        self._putenv, self._unsetenv = os.putenv, os.unsetenv
        observer.on_import = self._record_import
        # `os.environ` calls these. An audit hook would slow down the whole program.
        vars(os).update(putenv=self._set_variable, unsetenv=self._unset_variable)

    def record_event(self, kind: str, name: str, value: str | int | None = None) -> None:
        if not self._is_enabled:
            return
        # The file is opened for each event, since the program may close or reuse any descriptor.
        with suppress(OSError):
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, json.dumps([kind, name, value]).encode() + b"\n")
            finally:
                os.close(descriptor)

    def _record_import(self, spec: ModuleSpec) -> None:
        if is_library(spec):
            self._library_names.add(spec.name)
            self.record_event(LIBRARY_MODULE, spec.name)
        else:
            self.record_event(USER_MODULE, spec.name, spec.origin if spec.has_location else None)

    def _set_variable(self, name: Any, value: Any) -> None:
        self._putenv(name, value)
        self._record_variable(os.fsdecode(name), os.fsdecode(value))

    def _unset_variable(self, name: Any) -> None:
        self._unsetenv(name)
        self._record_variable(os.fsdecode(name), None)

    def _record_variable(self, name: str, value: str | None) -> None:
        if not self._library_names.isdisjoint(list_importing_modules()):
            return  # the fork server's own import of that library repeats the change
        if os.getpid() == self._main_pid:
            self.record_event(VARIABLE, name, value)
        elif os.environ.get(name) != value:
            self._is_enabled = False  # the later imports of this child see an environment that is not replayed
