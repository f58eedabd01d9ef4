"""Tracks which environment variables preloaded modules have read, and with which values."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

# Native code calls getenv(3), which cannot be observed. These are read when the interpreter or a library is loaded.
_STARTUP_PREFIXES = ("PYTHON", "LD_", "MALLOC_", "GLIBC_", "LC_", "LANG", "TZ")
_NATIVE_PREFIXES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "DNNL_", "ONEDNN_", "NPY_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "TF_", "XLA_", "GLOG_", "GRPC_", "ARROW_"),
)


def set_variables(values: Mapping[str, str | None]) -> None:
    """A value of None unsets the variable."""
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


class EnvironmentHistory:
    def __init__(self) -> None:
        self._initial = dict(os.environ)
        self._read_values: dict[str, set[str | None]] = {}
        self._native_snapshots: list[dict[str, str]] = []
        self._replaced_values: dict[str, str | None] = {}

    @contextmanager
    def observe_reads(self, on_read: Callable[[str], None]) -> Iterator[None]:
        environ_class: Any = type(os.environ)
        get_value = environ_class.__getitem__

        def get_observed_value(environ: Any, key: Any) -> Any:
            name, value = os.fsdecode(key), environ._data.get(os.fsencode(key))
            self._read_values.setdefault(name, set()).add(None if value is None else os.fsdecode(value))
            on_read(name)
            return get_value(environ, key)

        environ_class.__getitem__ = get_observed_value
        try:
            yield
        finally:
            environ_class.__getitem__ = get_value

    def record_native_load(self) -> None:
        raw_items = vars(os.environ)["_data"].items()  # not an observed read
        snapshot = {os.fsdecode(name): os.fsdecode(value) for name, value in raw_items}
        if snapshot not in self._native_snapshots:
            self._native_snapshots.append(snapshot)

    def replay_change(self, name: str, value: str | None) -> None:
        """Make a change that the program made before its next imports."""
        self._replaced_values.setdefault(name, os.environ.get(name))
        set_variables({name: value})

    def undo_replayed_changes(self) -> None:
        set_variables(self._replaced_values)

    def find_conflict(self, changes: Mapping[str, str | None]) -> str | None:
        """Return a variable that the modules read with another value than it has after `changes`."""
        for name in {*changes, *self._replaced_values}:
            seen_values = set(self._read_values.get(name, ()))
            if name.startswith(_STARTUP_PREFIXES):
                seen_values.add(self._initial.get(name))
            if name.startswith(_NATIVE_PREFIXES):
                seen_values.update(snapshot.get(name) for snapshot in self._native_snapshots)
            if seen_values - {changes.get(name, os.environ.get(name))}:
                return name
        return None
