"""A model server that performs the `steps` in each request's JSON, for responses that no correct server would send.

A step is text to send (encoded as Latin-1), a delay in seconds, or one of `close`, `reset` and `exit`. Without steps,
it responds with its process id. It appends `TAG read` and `TAG sent` to the file that its second argument names.
"""

import json
import os
import socket
import socketserver
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path


def record_event(body, event):
    with Path(sys.argv[2]).open("a") as file:
        print(body.get("tag"), event, file=file)


class ScriptedHandler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(OSError):
            while self.rfile.readline() and self.handle_request():
                pass

    def handle_request(self):
        """Return whether the connection can be reused."""
        headers = dict(line.lower().split(b": ", 1) for line in iter(lambda: self.rfile.readline().strip(), b""))
        body = json.loads(self.rfile.read(int(headers.get(b"content-length", 0))) or "{}")
        record_event(body, "read")
        pid = str(os.getpid())
        for step in body.get("steps", [f"HTTP/1.1 200 OK\r\nContent-Length: {len(pid)}\r\n\r\n{pid}"]):
            if step == "exit":
                os._exit(1)
            if step == "reset":
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                os.close(self.connection.detach())
            if step in ("close", "reset"):
                return False
            if isinstance(step, str):
                self.wfile.write(step.encode("latin-1"))
            else:
                time.sleep(step)
        record_event(body, "sent")
        return True


class ScriptedServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True


ScriptedServer(("127.0.0.1", int(sys.argv[1])), ScriptedHandler).serve_forever()
