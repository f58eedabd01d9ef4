"""The entry point: serves as a fork server, or runs a program normally while tracing it.

`settings` has the fields `program`, `trace_path`, `generation` (0 for the main process) and `max_generation` (of the
children that start warm). A fork server has `program`, `connection`, `title` and `launch_variables`.
"""

from __future__ import annotations

import json
import os
import socket
import sys
from typing import Any

from .environment import set_variables
from .forking import fork_child
from .imports import ImportObserver, find_shadowing_file
from .linux import set_process_title
from .preloading import Preloader, UnsafeImport
from .program import Program
from .protocol import receive_message, send_message
from .spawning import SpawnInterceptor, start_spawn_server
from .tracing import Tracer


def main(encoded_settings: str) -> None:
    settings = json.loads(encoded_settings)
    program = Program(*settings["program"])
    import_directories = program.list_import_directories()
    if shadowing_path := find_shadowing_file(import_directories):
        if "connection" in settings:
            sys.exit(f"{shadowing_path} has the name of a standard library module")
        os.execvp(program.command_line[0], program.command_line)
    sys.path[:0], sys.argv = import_directories, program.initial_argv
    observer, spawn_connection = ImportObserver(), None

    if "connection" in settings:
        set_process_title("fork-server", [settings["title"]])
        preloader = Preloader(observer, settings["launch_variables"])
        settings = _serve_requests(socket.socket(fileno=settings["connection"]), preloader)
        settings, spawn_connection = start_spawn_server(preloader, settings)
        program = Program(*settings["program"])
        preloader.prepare_child(program.initial_argv)

    tracer = Tracer(settings["trace_path"], observer, is_main_process=not settings["generation"])
    if settings.get("traces_children", True):
        SpawnInterceptor(settings, tracer, spawn_connection)
    program.run_as_main()


def _serve_requests(connection: socket.socket, preloader: Preloader) -> dict[str, Any]:
    """Return only in a child, with its settings."""
    try:
        while True:
            request, descriptors = receive_message(connection)
            if "steps" in request:
                preloader.run_steps(request["steps"], request["excluded_modules"])
                send_message(connection, {})
            elif stale_path := preloader.find_stale_path():
                send_message(connection, {"stale_path": stale_path})
                os._exit(0)
            elif fork_child(connection, request, descriptors):
                break
    except UnsafeImport as error:
        send_message(connection, {"unsafe_modules": error.modules, "reason": error.reason})
        os._exit(0)
    except ConnectionError:
        os._exit(0)  # the modules' exit handlers could delete files that running children use
    preloader.environment.undo_replayed_changes()
    set_variables(request["variables"])  # again, since one of them may have been replayed
    return dict(request["settings"])
