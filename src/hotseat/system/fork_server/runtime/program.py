"""Runs a script, a module or a code string as `__main__`, as the interpreter does."""

from __future__ import annotations

import linecache
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import NamedTuple

from .linux import set_process_title


class Program(NamedTuple):
    interpreter_argv: Sequence[str]  # the interpreter and its options
    entry_point: Sequence[str]  # a script, or `-m` and a module, or `-c` and code
    arguments: Sequence[str]
    process_name: str

    @property
    def command_line(self) -> list[str]:
        return [*self.interpreter_argv, *self.entry_point, *self.arguments]

    @property
    def initial_argv(self) -> list[str]:
        return [self.entry_point[0], *self.arguments]

    def list_import_directories(self) -> list[str]:
        """Return what the interpreter prepends to `sys.path`."""
        if sys.flags.isolated or getattr(sys.flags, "safe_path", False):
            return []
        mode = self.entry_point[0]
        return [""] if mode == "-c" else [str(Path.cwd() if mode == "-m" else Path(mode).resolve().parent)]

    def run_as_main(self) -> None:
        sys.argv, sys.orig_argv = self.initial_argv, self.command_line
        set_process_title(self.process_name, self.command_line)
        # Since Python 3.13, tracebacks would quote the `-c` bootstrap code as the source of every "<string>".
        linecache.cache.pop("<string>", None)
        getattr(linecache, "_interactive_cache", {}).clear()
        try:
            self._execute_entry_point()
        except Exception as error:
            traceback = error.__traceback__
            while traceback and traceback.tb_frame.f_globals is globals():
                traceback = traceback.tb_next
            sys.excepthook(type(error), error.with_traceback(traceback), traceback)
            sys.exit(1)

    def _execute_entry_point(self) -> None:
        namespace, mode = vars(sys.modules["__main__"]), self.entry_point[0]
        if mode == "-m":
            runpy._run_module_as_main(self.entry_point[1])  # type: ignore[attr-defined]
        elif mode == "-c":
            exec(compile(self.entry_point[1], "<string>", "exec", dont_inherit=True), namespace)
        else:
            path = os.path.join(Path.cwd(), mode)  # noqa: PTH118 (the interpreter keeps a leading "./")
            namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), namespace)
