"""Observes imports, and distinguishes installed libraries from the user's own modules."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FrameType, ModuleType

_STANDARD_LIBRARY_PREFIX = str(Path(os.__file__).parent) + os.sep
_PACKAGE_DIRECTORY_NAMES = ("site-packages", "dist-packages")


class ImportObserver:
    """A meta path finder that calls `on_import` before each module is executed."""

    def __init__(self) -> None:
        self.on_import: Callable[[ModuleSpec], None] = lambda _: None
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # `importlib.util.find_spec` also calls the finders, but imports nothing.
        if getattr(sys._getframe(1).f_back, "f_code", None) is not _get_import_code():
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if not hasattr(finder, "find_spec"):
                break
            if spec := finder.find_spec(name, path, target):
                self.on_import(spec)
                return spec
        return None


def list_importing_modules() -> list[str]:
    """Return the modules whose top-level code this thread is running, innermost first, without `__main__`."""
    names = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__spec__"):
            names.append(frame.f_globals["__name__"])
        frame = frame.f_back
    return [name for name in names if name not in ("__main__", "__mp_main__")]


def is_library(spec: ModuleSpec) -> bool:
    """Return whether the module is in the standard library, or was installed from anywhere but a source directory."""
    location = spec.origin if spec.has_location else next(iter(spec.submodule_search_locations or ()), None)
    if not location:
        return True
    for directory_name in _PACKAGE_DIRECTORY_NAMES:
        prefix, separator, relative_path = location.partition(f"/{directory_name}/")
        if separator:
            return relative_path.partition("/")[0] not in _list_local_installs(prefix + separator)
    return is_standard_library(location)


def is_standard_library(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY_PREFIX) and not any(name in path for name in _PACKAGE_DIRECTORY_NAMES)


def is_package_directory(directory: str) -> bool:
    return Path(directory).name in _PACKAGE_DIRECTORY_NAMES


def find_shadowing_file(directories: Iterable[str]) -> Path | None:
    """Return a file in `directories` that a new interpreter would import instead of a module that is loaded."""
    for directory in map(Path, directories):
        with suppress(OSError):
            for path in directory.iterdir():
                module = sys.modules.get(path.name.partition(".")[0])
                source_path = path if path.suffix in (".py", ".so") else path / "__init__.py"
                loaded_path = module and path.stem != "__main__" and vars(module).get("__file__")
                if loaded_path and source_path.exists() and not source_path.samefile(loaded_path):
                    return source_path
    return None


def _get_import_code() -> object:
    return sys.modules["_frozen_importlib"]._find_and_load_unlocked.__code__


@cache
def _list_local_installs(package_directory: str) -> set[str]:
    """Return the top-level entries that `pip install DIRECTORY` created. conda builds every package that way."""
    entries: set[str] = set()
    for path in Path(package_directory).glob("*.dist-info/direct_url.json"):
        with suppress(OSError, ValueError):
            if "dir_info" in json.loads(path.read_bytes()) and "conda" not in path.with_name("INSTALLER").read_text():
                records = path.with_name("RECORD").read_text().splitlines()
                entries.update(record.partition(",")[0].partition("/")[0] for record in records)
    return entries
