"""Finds and signals every descendant of a command, including those that have daemonized."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

import psutil

from hotseat.system.tree_marker import compute_marker, read_marker

PID_PLACEHOLDER = "${PID}"
TAG_PREFIX = "HOTSEAT_TREE_"
# A killed process can remain in the kernel for a long time while a GPU driver releases its memory.
KILL_TIMEOUT_S = 60
ORPHAN_GRACE_PERIOD_S = 0.25
ORPHAN_STOP_COMMAND_TIMEOUT_S = 120


def generate_tree_tag() -> str:
    return TAG_PREFIX + os.urandom(8).hex().upper()


class ProcessTree:
    """The processes that descend from one root process.

    A process belongs to the tree by its parent, by its session, by having the variable `tag` in its environment, or
    by the marker of `tag`, which no daemon changes. `unrelated_pids` are known not to belong, and are not inspected.
    """

    def __init__(self, tag: str, unrelated_pids: Iterable[int] = ()) -> None:
        self.tag = tag
        self.marker = compute_marker(tag)
        self._root_pid: int | None = None
        self._processes: dict[int, psutil.Process] = {}
        self._unrelated_pids = set(unrelated_pids)

    def set_root(self, pid: int) -> None:
        self._root_pid = pid
        with suppress(psutil.Error):
            self._processes = {pid: psutil.Process(pid)}

    def list_processes(self) -> list[psutil.Process]:
        all_pids = set(psutil.pids())
        processes = {pid: process for pid, process in self._processes.items() if _is_alive(process)}
        for pid in sorted(all_pids - self._unrelated_pids - processes.keys()):
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                is_descendant = (
                    process.ppid() in processes
                    or self._is_in_session(pid)
                    or read_marker(pid) == self.marker
                    or self.tag in process.environ()
                )
                if is_descendant and _is_alive(process):
                    processes[pid] = process
        self._processes, self._unrelated_pids = processes, all_pids - processes.keys()
        return list(processes.values())

    def terminate(self) -> None:
        for process in self.list_processes():
            with suppress(psutil.Error):
                process.terminate()

    def kill(self) -> None:
        """Kill repeatedly until the tree is empty, because a process may fork while it is being killed."""
        deadline_s = time.monotonic() + KILL_TIMEOUT_S
        while (processes := self.list_processes()) and time.monotonic() < deadline_s:
            for process in processes:
                with suppress(psutil.Error):
                    process.kill()
            self.wait(0.1)

    def wait(self, timeout_s: float) -> bool:
        """Return whether every process exited within `timeout_s`."""
        start_s = time.monotonic()
        while processes := self.list_processes():
            while any(map(_is_alive, processes)):
                elapsed_s = time.monotonic() - start_s
                if elapsed_s >= timeout_s:
                    return False
                time.sleep(min(0.001 + elapsed_s / 20, 0.02))
        return True

    def stop_orphans(self, stop_argv: Sequence[str], env: dict[str, str] | None) -> None:
        """Stop a tree whose owner has died."""
        # A container's client forwards SIGTERM, but cannot forward SIGKILL.
        self.terminate()
        self.wait(ORPHAN_GRACE_PERIOD_S)
        self.kill()
        if stop_argv:
            self.run_stop_command(stop_argv, env, ORPHAN_STOP_COMMAND_TIMEOUT_S)
            self.kill()

    def run_stop_command(self, argv: Sequence[str], env: dict[str, str] | None, timeout_s: float) -> str | None:
        """Return how `argv` failed, or None. It joins the tree, so that its descendants are killed with the tree."""
        try:
            command = subprocess.Popen(
                [argument.replace(PID_PLACEHOLDER, str(self._root_pid)) for argument in argv],
                env={**(env or os.environ), self.tag: "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError as error:
            return f"could not be run ({error.strerror})"
        try:
            return format_exit_status(command.returncode) if command.wait(timeout_s) else None
        except subprocess.TimeoutExpired:
            command.kill()
            command.wait()
            return f"was killed after {timeout_s:g} s"

    def _is_in_session(self, pid: int) -> bool:
        return sys.platform != "win32" and os.getsid(pid) == self._root_pid


def format_exit_status(returncode: int) -> str:
    if returncode >= 0:
        return f"exited with status {returncode}"
    return f"was ended by signal {-returncode} ({signal.strsignal(-returncode)})"


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A zombie's other threads may still be running, or freeing its memory.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
