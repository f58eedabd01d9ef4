"""A running fork server, and the processes that it forks."""

import os
import socket
import subprocess
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any

import psutil

from hotseat.system.fork_server.plan import TraceEvent
from hotseat.system.fork_server.runtime.bootstrap import build_bootstrap_argv
from hotseat.system.fork_server.runtime.program import Program
from hotseat.system.fork_server.runtime.protocol import receive_message, request_fork, send_message
from hotseat.system.process_tree import format_exit_status
from hotseat.system.processes import ProcessReaper
from hotseat.system.ram import measure_resident_memory

PRELOAD_TIMEOUT_S = 300
FORK_TIMEOUT_S = 20

# Every program gets these streams, so that the fork server's `sys.stdout` is configured as a child's would be.
STREAM_OPTIONS: dict[str, Any] = {
    "stdin": subprocess.DEVNULL,
    "stdout": subprocess.PIPE,
    "stderr": subprocess.STDOUT,
    "bufsize": 0,
}


class ForkServerFailed(Exception):
    """The fork server has exited, or must be stopped."""


class StaleImports(ForkServerFailed):
    pass


class UnsafeModules(ForkServerFailed):
    def __init__(self, modules: Sequence[str], reason: str) -> None:
        super().__init__(f"{modules[0]} {reason}")
        self.modules = modules


class ForkedProcess(subprocess.Popen[bytes]):
    """A `Popen` for a child that this process has adopted, and did not execute."""

    def __init__(self, pid: int, stdout: IO[bytes] | None) -> None:
        self.pid, self.args, self.returncode = pid, "a forked process", None
        self.stdin, self.stdout, self.stderr = None, stdout, None
        self._reap_lock = threading.Lock()

    def poll(self) -> int | None:
        with self._reap_lock:
            if self.returncode is None and (result := os.waitpid(self.pid, os.WNOHANG))[0]:
                self.returncode = os.waitstatus_to_exitcode(result[1])
            return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        start_s = time.monotonic()
        while (returncode := self.poll()) is None:
            if timeout is None:
                with suppress(ChildProcessError):  # another thread has reaped it
                    os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            elif time.monotonic() < start_s + timeout:
                time.sleep(0.005)
            else:
                raise subprocess.TimeoutExpired(self.args, timeout)
        return returncode


class ForkServerProcess:
    """Blocking. Only `kill` may be called while another method runs."""

    def __init__(
        self, reaper: ProcessReaper, program: Program, env: Mapping[str, str], launch_variables: Collection[str]
    ) -> None:
        self.step_count = 0
        self._connection, server_connection = socket.socketpair()
        settings = {
            "program": program._replace(arguments=()),
            "connection": server_connection.fileno(),
            "title": f"fork server of {program.entry_point[-1][:100]}",
            "launch_variables": list(launch_variables),
        }
        argv = build_bootstrap_argv(program.interpreter_argv, settings)

        def create_process(_: Mapping[str, str]) -> subprocess.Popen[bytes]:
            # Without the variable that tags its process tree, to which its children would otherwise belong.
            descriptors = [server_connection.fileno()]
            return subprocess.Popen(argv, env=env, pass_fds=descriptors, start_new_session=True, **STREAM_OPTIONS)

        with server_connection:
            self._process = reaper.spawn_with(create_process)

    def preload_steps(self, steps: Sequence[TraceEvent], excluded_modules: Collection[str]) -> None:
        """Run those of `steps` that follow the ones of earlier calls."""
        request = {"steps": steps[self.step_count :], "excluded_modules": list(excluded_modules)}
        self._connection.settimeout(PRELOAD_TIMEOUT_S)
        try:
            send_message(self._connection, request)
            reply, _ = receive_message(self._connection)
        except OSError as error:
            raise self._build_failure(error) from None
        if "unsafe_modules" in reply:
            raise UnsafeModules(reply["unsafe_modules"], reply["reason"])
        self.step_count = len(steps)

    def fork_child(
        self, settings: dict[str, Any], variables: Mapping[str, str], descriptors: Mapping[int, int] | None = None
    ) -> ForkedProcess:
        """The child has its own session, and `descriptors` or else the streams of `STREAM_OPTIONS`."""
        self._connection.settimeout(FORK_TIMEOUT_S)
        read_descriptor, write_descriptor = os.pipe()
        try:
            inherited = descriptors or {1: write_descriptor, 2: write_descriptor}
            reply = request_fork(self._connection, settings, variables, inherited, starts_session=True)
        except OSError as error:
            reply = {"error": str(self._build_failure(error))}
        finally:
            os.close(write_descriptor)
        if "pid" in reply and not descriptors:
            return ForkedProcess(reply["pid"], os.fdopen(read_descriptor, "rb", buffering=0))
        os.close(read_descriptor)
        if "pid" in reply:
            return ForkedProcess(reply["pid"], None)
        if "stale_path" in reply:
            raise StaleImports(f"{reply['stale_path']} has changed")
        raise ForkServerFailed(reply["error"])

    def is_running(self) -> bool:
        return self._process.popen.poll() is None

    def measure_ram_bytes(self) -> int:
        """Return its own memory: not that of its children, nor the page cache."""
        with suppress(psutil.Error):
            return measure_resident_memory([psutil.Process(self._process.popen.pid)]).private_bytes
        return 0

    def kill(self) -> None:
        self._process.popen.kill()

    def close(self) -> None:
        self._process.stop(0)
        self._connection.close()
        assert self._process.popen.stdout
        self._process.popen.stdout.close()

    def _build_failure(self, error: OSError) -> ForkServerFailed:
        if isinstance(error, TimeoutError):
            return ForkServerFailed("the fork server timed out")
        popen = self._process.popen
        with suppress(subprocess.TimeoutExpired):
            output = popen.communicate(timeout=1)[0].decode(errors="replace").strip().rpartition("\n")[2]
            return ForkServerFailed(f"the fork server {format_exit_status(popen.returncode)} {output}".strip())
        return ForkServerFailed(f"the fork server failed: {error}")
