"""The part of Hugging Face's HTTP API that a download uses, on loopback."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), FakeHubHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # the contents of each one's files, by name
        self.declared_sizes = {}  # by file name, instead of the real size
        self.declared_hashes = {}
        self.interruptions = {}  # by file name: an offset, and an event; the connection is cut there once it is set
        self.downloads = []  # the file name and the start offset of each GET


class FakeHubHandler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        _, owner, name, *rest = path.removeprefix("/api/models").split("/", 5)
        files = hub.repositories.get(f"{owner}/{name}")
        if files is None or (rest and rest[0] != "resolve"):
            self.send_headers(404, 0, {"X-Error-Code": "RepoNotFound"})
        elif rest:
            self.send_file(rest[2], files[rest[2]])
        else:
            siblings = [{"rfilename": key, "size": hub.declared_sizes.get(key, len(files[key]))} for key in files]
            body = json.dumps({"id": f"{owner}/{name}", "sha": COMMIT, "siblings": siblings}).encode()
            self.send_headers(200, len(body), {})
            self.wfile.write(body)

    do_HEAD = do_GET

    def send_file(self, file_name, content):
        hub = self.server
        etag = hub.declared_hashes.get(file_name) or hashlib.sha256(content).hexdigest()
        headers = {"ETag": f'"{etag}"', "X-Repo-Commit": COMMIT}
        if self.command == "HEAD":
            self.send_headers(200, hub.declared_sizes.get(file_name, len(content)), headers)
            return
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").rstrip("-"))
        hub.downloads.append((file_name, start))
        self.send_headers(206 if start else 200, len(content) - start, headers)
        offset, cut_event = hub.interruptions.get(file_name, (0, None))
        with contextlib.suppress(ConnectionError):
            self.wfile.write(content[start:offset] if start < offset else content[start:])
            if start < offset:
                cut_event.wait(60)

    def send_headers(self, status, length, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, value)
        self.end_headers()


@contextlib.contextmanager
def run_fake_hub():
    with FakeHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
