"""A server that holds random weights on a real GPU, and responds with its pid and their sum."""

import argparse
import json
import os
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--mib", type=int)
parser.add_argument("--port", type=int)
parser.add_argument("--load-s", type=float, default=0)
options = parser.parse_args()
weights = [torch.randn(16 << 20, device="cuda") for _ in range(options.mib // 64)]
time.sleep(options.load_s)


class WeightSumHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps({"pid": os.getpid(), "sum": sum(block.sum() for block in weights).item()}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET


HTTPServer(("127.0.0.1", options.port), WeightSumHandler).serve_forever()
