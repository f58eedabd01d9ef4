"""A pool's worker as a Ray actor.

Ray starts and kills it. Calls use the same transport as on one machine, over TCP, so that large arrays are copied once
and arrive writable, and the pool knows whether a call has started.
"""

import hmac
import os
import secrets
import socket
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import ray

from hotseat.backends.worker.rpc_server import RpcServer
from hotseat.backends.worker.transport import SocketTransport
from hotseat.cluster.actors import TypedActor, summarize_error
from hotseat.cluster.agent import STARTUP_TIMEOUT_S, AgentClient, NodeLost
from hotseat.cluster.worker_agent import WorkerAgent
from hotseat.system.process_tree import generate_tree_tag

HANDSHAKE_TIMEOUT_S = 5
TOKEN_BYTES = 32


class WorkerActor:
    def listen(
        self, host: str, environment: Mapping[str, str], import_paths: list[str], working_directory: str
    ) -> tuple[int, int]:
        """Prepare the process, and return its pid and the port that it listens on."""
        os.environ.update(environment)
        sys.path += [path for path in import_paths if path not in sys.path]
        with suppress(OSError):
            os.chdir(working_directory)
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        return os.getpid(), self._listener.getsockname()[1]

    def serve(self, rpc_token: bytes, signal_token: bytes) -> None:
        """Accept one connection for calls and one for signals, serve them, and exit."""
        with self._listener:
            rpc_socket, signal_socket = self._accept_connection(rpc_token), self._accept_connection(signal_token)
        RpcServer(SocketTransport(rpc_socket)).serve(signal_socket.makefile("rb", buffering=0))
        ray.actor.exit_actor()  # type: ignore[no-untyped-call]

    def _accept_connection(self, token: bytes) -> socket.socket:
        """Return the first connection that sends `token`."""
        while True:
            connection, _ = self._listener.accept()
            connection.settimeout(HANDSHAKE_TIMEOUT_S)
            with suppress(OSError), connection.makefile("rb", buffering=0) as reader:
                if hmac.compare_digest(reader.read(TOKEN_BYTES), token):
                    return _configure_socket(connection)
            connection.close()


class RayWorker:
    """The `WorkerHandle` of a `WorkerActor`. The actor starts in `wait_for_exit`, so the constructor never blocks."""

    def __init__(self, agent: AgentClient[WorkerAgent], gpu_environment: Mapping[str, str]) -> None:
        self.pid = 0  # until it has started
        self._agent = agent
        self._gpu_environment = gpu_environment
        self._actor: TypedActor[WorkerActor] | None = None
        self._signal_socket: socket.socket | None = None
        self._transport: Future[SocketTransport] = Future()
        self._killed: Future[None] = Future()
        self._kill_lock = threading.Lock()

    @property
    def transport(self) -> SocketTransport:
        return self._transport.result()

    def write_signal(self, line: bytes) -> None:
        if self._signal_socket:
            with suppress(OSError):
                self._signal_socket.sendall(line)

    def confirm_start(self) -> bool:
        return True

    def kill(self) -> None:
        with self._kill_lock:
            if not self._killed.done():
                self._killed.set_result(None)
        if self._actor:
            self._actor.kill()

    def wait_for_exit(self) -> str:
        with ExitStack() as cleanup:
            cleanup.callback(self._shut_down_transport)
            cleanup.callback(self.kill)
            try:
                self._run_actor(cleanup)
            except NodeLost:
                return f"was lost with node {self._agent.node_name}"
            except Exception as error:
                return f"could not be reached on node {self._agent.node_name} ({summarize_error(error)})"
        return f"died on node {self._agent.node_name}"

    def _run_actor(self, cleanup: ExitStack) -> None:
        agent, tree_tag = self._agent, generate_tree_tag()
        try:
            actor = self._actor = TypedActor(WorkerActor, agent.node_id)
            environment = {**self._gpu_environment, tree_tag: "1"}
            import_paths = [str(Path(path).absolute()) for path in sys.path]
            listen_call = actor.call(WorkerActor.listen, agent.address, environment, import_paths, str(Path.cwd()))
            futures: list[Future[Any]] = [listen_call, self._killed, agent.closed]
            wait(futures, STARTUP_TIMEOUT_S, FIRST_COMPLETED)
            self.pid, port = listen_call.result(0)
            rpc_token, signal_token = secrets.token_bytes(TOKEN_BYTES), secrets.token_bytes(TOKEN_BYTES)
            actor.call(WorkerActor.serve, rpc_token, signal_token)
            rpc_socket = _open_connection(agent.address, port, rpc_token)
            self._signal_socket = _open_connection(agent.address, port, signal_token)
        except Exception:
            # If the node has failed, the scheduler must learn that before it learns of the worker's exit.
            agent.call(WorkerAgent.confirm_node_alive).result()
            raise
        cleanup.callback(self._signal_socket.close)
        # No call may run before this: the agent's watchdog could not kill its children if the program died.
        agent.call(WorkerAgent.adopt_worker, self.pid, tree_tag).result()
        self._transport.set_result(SocketTransport(rpc_socket))
        agent.call(WorkerAgent.wait_for_worker_exit, tree_tag).result()

    def _shut_down_transport(self) -> None:
        if not self._transport.done():  # it never connected, so give waiting callers a transport that is at EOF
            local_socket, peer_socket = socket.socketpair()
            peer_socket.close()
            self._transport.set_result(SocketTransport(local_socket))
        self.transport.shutdown()


def _open_connection(host: str, port: int, token: bytes) -> socket.socket:
    connection = socket.create_connection((host, port), HANDSHAKE_TIMEOUT_S)
    connection.sendall(token)
    return _configure_socket(connection)


def _configure_socket(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
