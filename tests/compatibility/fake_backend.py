"""A minimal model server. Usage: `fake_backend.py PORT GATE_PREFIX`.

It blocks in a phase (`load`, `request`, `park`, `wake` or `stop`) while the file `GATE_PREFIX.PHASE` exists. The
`fault` field of a request selects a failure: `crash`, `disconnect` or `hang`.
"""

import json
import os
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PORT, GATE_PREFIX = sys.argv[1:3]
CONTROL_PHASES = {"/sleep": "park", "/wake": "wake"}
is_hung = threading.Event()


def wait_for_gate(phase):
    while Path(f"{GATE_PREFIX}.{phase}").exists():
        time.sleep(0.005)


def handle_sigterm(*_):
    wait_for_gate("stop")
    os._exit(0)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = json.loads(body or "{}")
        if self.path == "/health":
            return self.send_json({}, 503 if is_hung.is_set() else 200)
        match request.get("fault"):
            case "crash":
                os._exit(1)
            case "disconnect":
                return None
            case "hang":
                is_hung.set()
                threading.Event().wait()
        wait_for_gate(CONTROL_PHASES.get(self.path, "request"))
        if request.get("stream"):
            chunk = {"choices": [{"index": 0, "delta": {"content": "Hello"}, "finish_reason": "stop"}]}
            return self.send_body(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", "text/event-stream", 200)
        message = {"role": "assistant", "content": "Hello"}
        return self.send_json(
            {
                "method": self.command,
                "path": self.path,
                "choices": [{"index": 0, "message": message, "text": "Hello", "finish_reason": "stop"}],
                "data": [{"index": 0, "embedding": [1.0, 0.0]}],
            }
        )

    do_GET = do_PUT = do_DELETE = do_POST

    def send_json(self, value, status_code=200):
        self.send_body(json.dumps(value), "application/json", status_code)

    def send_body(self, text, content_type, status_code):
        self.send_response(status_code)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


signal.signal(signal.SIGTERM, handle_sigterm)
print("fake backend started", flush=True)
wait_for_gate("load")
ThreadingHTTPServer(("127.0.0.1", int(PORT)), Handler).serve_forever()
