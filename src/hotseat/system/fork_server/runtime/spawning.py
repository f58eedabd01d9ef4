"""Starts a program's `multiprocessing` children warm, or else traced.

The program's own process may have threads and a CUDA context by the time it spawns. So before it runs, it forks a
spawn server, which forks its children.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
from collections.abc import Sequence
from multiprocessing import util
from pathlib import Path
from typing import Any

from .bootstrap import build_bootstrap_argv
from .forking import fork_child
from .linux import set_process_title
from .preloading import Preloader, fork_process
from .program import Program
from .protocol import MAX_DESCRIPTOR_COUNT, receive_message, request_fork, send_message
from .trace_events import SPAWN
from .tracing import Tracer

_STANDARD_DESCRIPTORS = (0, 1, 2)


class SpawnInterceptor:
    """Replaces the function with which `multiprocessing` executes an interpreter."""

    def __init__(self, settings: dict[str, Any], tracer: Tracer, connection: socket.socket | None) -> None:
        self._settings = settings
        self._tracer = tracer
        self._connection = connection  # to the spawn server
        self._identity = _get_process_identity()
        self._environment = dict(os.environ)
        self._spawn_interpreter = util.spawnv_passfds
        util.spawnv_passfds = self._spawn_child

    def _spawn_child(self, path: Any, args: Sequence[Any], passfds: Sequence[int]) -> int:
        argv = [os.fsdecode(argument) for argument in args]
        if argv[0] != sys.executable or "-c" not in argv or any("resource_tracker" in argument for argument in argv):
            return self._spawn_interpreter(path, args, passfds)
        index, generation = argv.index("-c"), self._settings["generation"] + 1
        program = Program(argv[:index], argv[index : index + 2], argv[index + 2 :], Path(argv[0]).name)
        settings = {**self._settings, "program": program, "generation": generation}
        self._tracer.record_event(SPAWN, "", generation)
        pid = self._fork_child(settings, [*_STANDARD_DESCRIPTORS, *map(int, passfds)])
        return pid or self._spawn_interpreter(path, build_bootstrap_argv(argv[:index], settings), passfds)

    def _fork_child(self, settings: dict[str, Any], descriptors: Sequence[int]) -> int | None:
        """Return None if the spawn server cannot give the child the state that it would inherit from this process."""
        if not self._connection or len(descriptors) > MAX_DESCRIPTOR_COUNT or _get_process_identity() != self._identity:
            return None
        names = {*self._environment, *os.environ}
        variables = {name: os.getenv(name) for name in names if os.getenv(name) != self._environment.get(name)}
        signal_state = {
            "ignored_signals": [
                number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN
            ],
            "blocked_signals": list(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
        }
        try:
            inherited = {descriptor: descriptor for descriptor in descriptors}
            reply = request_fork(self._connection, settings | signal_state, variables, inherited, starts_session=False)
        except OSError as error:
            reply = {"error": str(error)}
        if "error" in reply:
            print(f"hotseat: a child process starts without the fork server: {reply['error']}", file=sys.stderr)
        return reply.get("pid")


def start_spawn_server(preloader: Preloader, settings: dict[str, Any]) -> tuple[dict[str, Any], socket.socket | None]:
    """Return `settings`, and the connection to a new spawn server if this generation is known to spawn.

    The call also returns in every child of that spawn server, with the child's settings.
    """
    while settings["generation"] < settings["max_generation"]:
        connection, server_connection = socket.socketpair()
        if fork_process():
            server_connection.close()
            return settings, connection
        connection.close()
        for descriptor in set(settings["descriptors"]).difference(_STANDARD_DESCRIPTORS):
            os.close(descriptor)
        set_process_title("spawn-server", [f"spawn server of process {os.getppid()}"])
        settings = _serve_spawn_requests(server_connection, preloader)
    return settings, None


def _serve_spawn_requests(connection: socket.socket, preloader: Preloader) -> dict[str, Any]:
    """Return only in a child."""
    try:
        while True:
            request, descriptors = receive_message(connection)
            if name := preloader.environment.find_conflict(request["variables"]):
                for descriptor in descriptors:
                    os.close(descriptor)
                send_message(connection, {"error": f"the preloaded modules have read another value of ${name}"})
            elif fork_child(connection, request, descriptors):
                break
    except BaseException:  # the program has exited or was interrupted, and its exit handlers are not this process's
        os._exit(0)
    settings: dict[str, Any] = request["settings"]
    for signal_number in settings["ignored_signals"]:
        signal.signal(signal_number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, settings["blocked_signals"])
    return settings


def _get_process_identity() -> tuple[object, ...]:
    umask = Path("/proc/self/status").read_bytes().partition(b"\nUmask:")[2].split()[:1]
    credentials = os.getresuid(), os.getresgid(), os.getgroups()
    return os.getpid(), os.getpgrp(), credentials, umask, os.sched_getaffinity(0), os.getpriority(os.PRIO_PROCESS, 0)
