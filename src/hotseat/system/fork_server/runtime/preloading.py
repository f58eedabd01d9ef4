"""Imports a program's libraries in its fork server, and detects those that must not be imported before a fork."""

from __future__ import annotations

import gc
import importlib
import os
import random
import sys
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from multiprocessing.process import AuthenticationString, current_process  # type: ignore[attr-defined]
from pathlib import Path
from typing import Any

from .environment import EnvironmentHistory
from .imports import (
    ImportObserver,
    find_shadowing_file,
    is_library,
    is_package_directory,
    is_standard_library,
    list_importing_modules,
)
from .linux import redirect_to_memory_file
from .trace_events import VARIABLE

_STATELESS_FILES = ("/dev/null", "/dev/urandom")
_FORK_SAFE_THREAD_NAMES = ("jemalloc_bg_thd",)


class UnsafeImport(BaseException):
    """`modules` cannot be preloaded. It is no `Exception`, so that a library's `except` clause does not hide it."""

    def __init__(self, modules: Sequence[str], reason: str) -> None:
        self.modules, self.reason = list(modules), reason


class Preloader:
    """`launch_variables` are the environment variables that have a different value in each child."""

    def __init__(self, observer: ImportObserver, launch_variables: Collection[str]) -> None:
        self.environment = EnvironmentHistory()
        self.output = {1: b"", 2: b""}  # what the imports wrote, by descriptor
        self._launch_variables = launch_variables
        self._argv = _ObservedArguments(sys.argv, lambda: self._reject_import("reads the command line"))
        self._excluded_modules: Collection[str] = ()
        self._violation: UnsafeImport | None = None
        self._unseeded_generators: weakref.WeakSet[random.Random] = weakref.WeakSet()
        self._unseeded_bit_generators: list[Any] = []  # NumPy's
        self._drawn_entropy: set[int] = set()
        self._file_stamps = {sys.executable: _get_file_stamp(sys.executable)}
        self._package_listings = _list_installed_packages()
        self._allowed_resources: set[str] = set()
        self._resource_owners: dict[str, list[str]] = {}
        self._previous_importers: list[str] = []
        sys.argv = self._argv
        observer.on_import = self._check_import

    def run_steps(self, steps: Sequence[Sequence[Any]], excluded_modules: Collection[str]) -> None:
        """Replay trace events. After `UnsafeImport` this process must not be forked."""
        self._excluded_modules = set(excluded_modules)
        with self._capture_output(), self._observe_seeding():
            self._allowed_resources = _list_resources()
            for kind, name, value in steps:
                if kind == VARIABLE:
                    self.environment.replay_change(name, value)
                elif name not in sys.modules and not self._is_excluded(name):
                    self._import_module(name)
        self._find_unseeded_bit_generators()
        # A collection in a child would otherwise write to, and so copy, every page that holds an object.
        gc.freeze()

    def find_stale_path(self) -> str | None:
        """Return a file or directory whose change makes the preloaded modules differ from a new import."""
        listings = _list_installed_packages()
        changed_paths = [path for path, listing in self._package_listings.items() if listings.get(path) != listing]
        changed_paths += [path for path, stamp in self._file_stamps.items() if _get_file_stamp(path) != stamp]
        user_directories = [path for path in sys.path if not (path in listings or is_standard_library(path + os.sep))]
        stale_path = changed_paths[0] if changed_paths else find_shadowing_file(user_directories)
        return str(stale_path) if stale_path else None

    def prepare_child(self, argv: Sequence[str]) -> None:
        """In a forked child, replace the state that a new interpreter would not share with other processes."""
        self._argv.on_read = lambda: None
        self._argv[:] = argv  # for the modules that ran `from sys import argv`
        current_process().authkey = AuthenticationString(os.urandom(32))
        for generator in self._unseeded_generators:  # `random` reseeds its global generator itself
            generator.seed()
        for generator in self._unseeded_bit_generators:
            if generator._seed_seq is not None:  # `RandomState.seed` removes it
                generator.__init__()
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.seed()
        importlib.invalidate_caches()
        for descriptor, output in self.output.items():
            with suppress(OSError), open(descriptor, "wb", closefd=False) as file:
                file.write(output)

    def _find_unseeded_bit_generators(self) -> None:
        """Call before `gc.freeze`, which hides the objects from `gc.get_objects`."""
        if not (base_class := getattr(sys.modules.get("numpy.random"), "BitGenerator", None)):
            return
        for candidate in gc.get_objects():
            # `isinstance` would read `__class__`, which makes a lazy proxy import its target.
            if issubclass(type(candidate), base_class) and type(candidate).__module__.startswith("numpy."):
                entropy = getattr(candidate._seed_seq, "entropy", None)
                if isinstance(entropy, int) and entropy in self._drawn_entropy:
                    self._unseeded_bit_generators.append(candidate)

    def _import_module(self, name: str) -> None:
        self._previous_importers = []
        # The program's own import failed in the same way, or needs a `sys.path` entry that the program adds.
        with suppress(Exception, SystemExit, UnsafeImport), self.environment.observe_reads(self._check_variable):
            importlib.import_module(name)
        if self._violation:
            raise UnsafeImport([*self._violation.modules, name], self._violation.reason)
        if _list_resources() - self._allowed_resources:
            _stop_native_thread_pools()
            for resource in _list_resources() - self._allowed_resources:
                owners = self._resource_owners.get(resource, self._previous_importers)
                raise UnsafeImport([*owners, name], f"leaves {resource}")

    def _check_import(self, spec: ModuleSpec) -> None:
        if not is_library(spec) or self._is_excluded(spec.name):
            self._reject_import(f"imports {spec.name}, which is not preloaded")
        if spec.has_location and spec.origin:
            self._file_stamps[spec.origin] = _get_file_stamp(spec.origin)
            if isinstance(spec.loader, ExtensionFileLoader) and not is_standard_library(spec.origin):
                self.environment.record_native_load()
        for resource in _list_resources() - self._allowed_resources:
            self._resource_owners.setdefault(resource, self._previous_importers)
        self._previous_importers = list_importing_modules()

    def _check_variable(self, name: str) -> None:
        if name in self._launch_variables:
            self._reject_import(f"reads ${name}, which differs for each start")

    def _reject_import(self, reason: str) -> None:
        self._violation = self._violation or UnsafeImport(list_importing_modules(), reason)
        raise self._violation

    def _is_excluded(self, name: str) -> bool:
        while name and name not in self._excluded_modules:
            name = name.rpartition(".")[0]
        return bool(name)

    @contextmanager
    def _capture_output(self) -> Iterator[None]:
        for descriptor in self.output:
            redirect_to_memory_file(descriptor)
        yield
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor in self.output:
            self.output[descriptor] += os.pread(descriptor, os.fstat(descriptor).st_size, 0)

    @contextmanager
    def _observe_seeding(self) -> Iterator[None]:
        seed_generator = random.Random.seed

        def seed_observed_generator(generator: random.Random, a: Any = None, version: int = 2) -> None:
            (self._unseeded_generators.add if a is None else self._unseeded_generators.discard)(generator)
            seed_generator(generator, a, version)

        def draw_observed_entropy(size_bytes: int) -> bytes:
            data = os.urandom(size_bytes)
            self._drawn_entropy.add(int.from_bytes(data, "big"))
            return data

        random.Random.seed = seed_observed_generator  # type: ignore[method-assign, assignment]
        vars(random)["_urandom"] = draw_observed_entropy  # NumPy seeds itself from `secrets.randbits`, which calls it
        yield
        vars(random)["_urandom"] = os.urandom
        random.Random.seed = seed_generator  # type: ignore[method-assign]


class _ObservedArguments(list[str]):
    """`sys.argv` while modules are preloaded. Only its first element is the same in every child."""

    def __init__(self, arguments: Sequence[str], on_read: Callable[[], None]) -> None:
        super().__init__(arguments)
        self.on_read = on_read

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            self.on_read()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self.on_read()
        return super().__iter__()

    def __contains__(self, argument: object) -> bool:
        self.on_read()
        return super().__contains__(argument)


def fork_process() -> int:
    """`os.fork`, without its warning about threads: `Preloader` allows only those that are safe."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _stop_native_thread_pools() -> None:
    """Run the fork handlers with which libraries such as OpenBLAS stop their threads until they next need them."""
    if not (pid := fork_process()):
        os._exit(0)
    os.waitpid(pid, 0)


def _list_resources() -> set[str]:
    """Describe the threads, which a fork loses, and the descriptors, which it shares. CUDA creates both."""
    resources = set()
    for entry in os.listdir("/proc/self/fd"):  # noqa: PTH208 (it runs for every import)
        with suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{entry}")) not in _STATELESS_FILES:  # noqa: PTH115
                resources.add(f"{target} open")
    for thread_id in os.listdir("/proc/self/task"):  # noqa: PTH208
        with suppress(OSError):
            is_main = int(thread_id) == os.getpid()
            if not (is_main or Path(f"/proc/self/task/{thread_id}/comm").read_text()[:-1] in _FORK_SAFE_THREAD_NAMES):
                resources.add(f"thread {thread_id} running")
    return resources


def _get_file_stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)  # noqa: PTH116 (it runs for thousands of files before each fork)
    except OSError:
        return ()
    return status.st_ino, status.st_mtime_ns, status.st_size


def _list_installed_packages() -> dict[str, set[str]]:
    """Libraries test which other packages are installed, so any installation makes their imports stale."""
    directories = (Path(path) for path in sys.path if is_package_directory(path))
    return {str(path): {entry.name for entry in path.glob("*")} - {"__pycache__"} for path in directories}
