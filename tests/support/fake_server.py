"""A fake model server that can be slow, ignore SIGTERM or crash, and that echoes each request.

It uses the standard library only, so that it starts in milliseconds. A request's JSON may contain:
`work_s` (the response time), `stream`, `chunks`, `chunk_bytes`, `crash_after` (a chunk count),
`status`, `unhealthy` (health checks fail from then on), `unframed` (the stream ends with the connection) and
`padding` (which is not echoed).
"""

import argparse
import hashlib
import json
import os
import select
import signal
import socket
import socketserver
import sys
import threading
import time

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--name", required=True)
parser.add_argument("--port", type=int, required=True)
parser.add_argument("--events", default=os.environ.get("FAKE_SERVER_EVENTS"), help="a file for one JSON line per event")
parser.add_argument("--load-s", type=float, default=0, help="how long it responds with 503")
parser.add_argument("--stop-s", type=float, default=0, help="the delay between SIGTERM and the exit")
parser.add_argument("--slots", type=int, default=sys.maxsize, help="the concurrency of non-streaming requests")
parser.add_argument("--ignore-sigterm", action="store_true")
parser.add_argument("--fail", metavar="TEXT", help="print this and exit at once")
parser.add_argument("--child", action="store_true", help="keep a child process, which ignores SIGTERM")
options = parser.parse_args()
ready_at_s = time.monotonic() + options.load_s
slots = threading.Semaphore(options.slots)


def record_event(event):
    if options.events:
        with open(options.events, "a") as file:  # noqa: PTH123
            print(json.dumps({"event": event, "model": options.name, "pid": os.getpid(), "t": time.time()}), file=file)


def exit_process(status):
    record_event("exit")
    os._exit(status)


class RequestHandler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        try:
            while (line := self.rfile.readline()) and self.handle_request(*line.decode().split()[:2]):
                pass
        except OSError:
            pass

    def handle_request(self, method, path):
        """Return whether the connection can be reused."""
        global ready_at_s
        pairs = (line.decode().partition(":") for line in iter(lambda: self.rfile.readline().strip(), b""))
        headers = {name.lower(): value.strip() for name, _, value in pairs}
        raw_body = self.rfile.read(int(headers.get("content-length", 0)))
        if time.monotonic() < ready_at_s:
            return self.send_json(503, {"error": {"message": "not ready"}})
        if path == "/health":
            return self.send_json(200, {"status": "ok"})
        body = json.loads(raw_body) if raw_body.startswith(b"{") else {}
        body.pop("padding", None)
        if body.get("unhealthy"):
            ready_at_s = float("inf")
        received = {"method": method, "path": path, "headers": headers, "body": body, "pid": os.getpid()}
        record_event("begin")
        try:
            if body.get("stream") and "status" not in body:
                return self.send_stream(body)
            return self.send_completion(body, received | {"sha256": hashlib.sha256(raw_body).hexdigest()})
        except OSError:
            record_event("hangup")
            return False

    def simulate_work(self, duration_s):
        """Wait for `duration_s`. Raise `ConnectionResetError` if the client disconnects first."""
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        if duration_s and poll.poll(duration_s * 1000) and not self.connection.recv(1, socket.MSG_PEEK):
            raise ConnectionResetError

    def send_json(self, status, value):
        data = json.dumps(value).encode()
        head = b"HTTP/1.1 %d Reply\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        self.wfile.write(head % (status, len(data)) + data)
        return True

    def send_completion(self, body, received):
        with slots:
            self.simulate_work(body.get("work_s", 0))
        if "crash_after" in body:
            exit_process(1)
        record_event("end")
        if "status" in body:
            return self.send_json(body["status"], {"error": {"message": f"{options.name} rejected the request"}})
        choice = {"index": 0, "message": {"role": "assistant", "content": options.name}, "finish_reason": "stop"}
        return self.send_json(200, {"model": options.name, "choices": [choice], "received": received})

    def send_stream(self, body):
        is_chunked, chunk_count = not body.get("unframed"), body.get("chunks", 4)

        def send_chunk(data):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data) if is_chunked else data)

        framing = b"Transfer-Encoding: chunked" if is_chunked else b"Connection: close"
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n%s\r\n\r\n" % framing)
        delta = {"content": options.name.ljust(body.get("chunk_bytes", 0), ".")}
        event = f"data: {json.dumps({'model': options.name, 'choices': [{'index': 0, 'delta': delta}]})}\n\n".encode()
        for index in range(chunk_count):
            if index == body.get("crash_after"):
                exit_process(1)
            send_chunk(event)
            self.simulate_work(body.get("work_s", 0) / chunk_count)
        record_event("end")
        send_chunk(b"data: [DONE]\n\n")
        send_chunk(b"")
        return is_chunked


class FakeServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 4096


def handle_sigterm(*_):
    record_event("term")
    if not options.ignore_sigterm:
        time.sleep(options.stop_s)
        exit_process(0)


record_event("start")
if options.fail:
    print(options.fail, file=sys.stderr, flush=True)
    exit_process(1)
if options.child and not os.fork():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    record_event("child")
    time.sleep(300)
    os._exit(0)
signal.signal(signal.SIGTERM, handle_sigterm)
print(f"{options.name} is listening", flush=True)
FakeServer(("127.0.0.1", options.port), RequestHandler).serve_forever()
