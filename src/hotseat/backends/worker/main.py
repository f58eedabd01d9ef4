"""The entry point of a worker process on this machine."""

import json
import os
import sys

from hotseat.backends.worker.rpc_server import RpcServer
from hotseat.backends.worker.transport import SocketTransport
from hotseat.system import sockets

# Its arguments are the import paths. It binds no name, which leaves `__main__` empty for the globals of the script.
BOOTSTRAP_CODE = (
    f"__import__('sys').path[:] = __import__('sys').argv[1:]; __import__({__name__!r}, fromlist=['']).run_worker()"
)


def run_worker() -> None:
    """Jobs that read standard input get an empty file."""
    control_stream = os.fdopen(os.dup(0), "rb", buffering=0)
    with open(os.devnull) as null_file:  # noqa: PTH123
        os.dup2(null_file.fileno(), 0)
    socket_handle, sys.argv, python_path = json.loads(control_stream.readline())
    if python_path is None:  # the launcher may have changed it
        os.environ.pop("PYTHONPATH", None)
    else:
        os.environ["PYTHONPATH"] = python_path
    RpcServer(SocketTransport(sockets.import_socket(socket_handle))).serve(control_stream)
