"""Connects to a running Ray cluster, or fails within seconds with the reason. Ray itself would retry for minutes."""

import logging
import socket
import threading
from concurrent.futures import Future, wait
from importlib.util import find_spec

from hotseat.errors import Error

PROBE_TIMEOUT_S = 3
CONNECT_TIMEOUT_S = 20
_ADDRESS_HINT = "Pass the HOST:PORT that `ray start --head` printed, or auto on a machine where `ray start` has run."
_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

_connect_lock = threading.Lock()


def connect_to_ray(address: str, should_forward_output: bool = False) -> None:
    """Connect, unless the program already has. With `should_forward_output`, Ray prints its actors' output here."""
    if not find_spec("ray"):
        raise Error('A cluster needs Ray, which is not installed. Run pip install ".[ray]" in a clone of hotseat.')
    port = None if address == "auto" else _probe_head(address)
    import ray

    with _connect_lock:
        if not ray.is_initialized():
            _initialize_ray(address, should_forward_output)
        elif port and not (current_address := ray.get_runtime_context().gcs_address).endswith(f":{port}"):
            raise Error(
                f"This program is connected to Ray at {current_address}, so it cannot use {address}. Pass auto."
            )


def _probe_head(address: str) -> int:
    """Return the port of `address`. Raise `Error` unless the server there speaks HTTP/2, as Ray's head does."""
    host, _, port = str(address).rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and int(port) < 1 << 16):
        raise Error(f"{address!r} is not the address of a Ray cluster's head. {_ADDRESS_HINT}")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), PROBE_TIMEOUT_S) as connection:
            connection.sendall(_HTTP2_PREFACE)
            is_text_protocol = connection.recv(1) >= b" "
    except (OSError, UnicodeError) as error:
        raise Error(f"No Ray cluster answers at {address} ({error}). {_ADDRESS_HINT}") from None
    if is_text_protocol:
        raise Error(f"The server at {address} is not a Ray cluster's head. It may be the dashboard. {_ADDRESS_HINT}")
    return int(port)


def _initialize_ray(address: str, should_forward_output: bool) -> None:
    import ray

    result: Future[object] = Future()

    def run_init() -> None:
        try:
            result.set_result(ray.init(address, logging_level=logging.ERROR, log_to_driver=should_forward_output))
        except Exception as error:
            result.set_exception(error)

    # On another thread it can time out, and Ray does not replace the program's signal handlers.
    threading.Thread(target=run_init, name="hotseat-ray", daemon=True).start()
    is_done = wait([result], CONNECT_TIMEOUT_S).done
    if cause := (result.exception() if is_done else f"no response in {CONNECT_TIMEOUT_S} s"):
        raise Error(
            f"Could not join the Ray cluster at {address}: {str(cause).strip().rstrip('.')}. {_ADDRESS_HINT} This "
            "machine must be one of its nodes, with the same versions of Ray and Python."
        )
