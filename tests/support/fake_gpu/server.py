"""A server that allocates memory on the fake GPUs, and sleeps and queues as vLLM, SGLang and ComfyUI do."""

import argparse
import json
import os
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("program", nargs="?")
parser.add_argument("--name")
parser.add_argument("--port", type=int)
parser.add_argument("--mib", type=int)
parser.add_argument("--asleep-mib", type=int, default=0)
parser.add_argument("--keep-free-mib", type=int, help="shrink to leave this much free, as llama-server does")
parser.add_argument("--broken", help="a path that returns status 500")
parser.add_argument("--hang-on-sigterm", action="store_true", help="log SIGTERM and keep running")
options, flags = parser.parse_known_args()
directory = Path(os.environ["FAKE_GPUS"])
gpus = [gpu.removeprefix("GPU-").rstrip("abc") for gpu in os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")]
state = {"asleep": False, "job": None}


def record_event(event):
    with Path(os.environ["FAKE_SERVER_EVENTS"]).open("a") as file:
        print(json.dumps({"event": event, "model": options.name, "pid": os.getpid(), "t": time.time()}), file=file)


def set_allocation(mib):
    for gpu in gpus:
        temp_path = directory / f"temp{os.getpid()}"
        temp_path.write_text(str(mib // len(gpus)))
        temp_path.replace(directory / f"{os.getpid()}.{gpu}")


def set_asleep(asleep):
    state["asleep"] = asleep
    set_allocation(options.asleep_mib if asleep else options.mib)
    record_event("sleep" if asleep else "wake")


def get_free_mib(gpu):
    total = json.loads((directory / "gpus.json").read_text())["mib"][int(gpu)]
    allocations = [path for path in directory.glob(f"[0-9]*.{gpu}") if Path("/proc", path.stem).exists()]
    return total - sum(int(path.read_text()) for path in allocations)


class RequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        result = None if self.path == options.broken else self.build_result(json.loads(raw) if raw else None)
        data = json.dumps(result).encode()
        self.send_response(500 if result is None else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def build_result(self, body):
        is_vllm = "--enable-sleep-mode" in flags and os.environ.get("VLLM_SERVER_DEV_MODE") == "1"
        match self.path:
            case "/health":
                pass
            case "/sleep?level=1" | "/wake_up" if is_vllm:
                set_asleep("sleep" in self.path)
            case "/is_sleeping":
                return {"is_sleeping": state["asleep"]}
            case "/release_memory_occupation" | "/resume_memory_occupation" if body is not None:
                set_asleep("release" in self.path)
            case "/server_info":
                return {"enable_weights_cpu_backup": "--enable-weights-cpu-backup" in flags}
            case "/free" if body["unload_models"]:
                threading.Timer(0.4, set_allocation, [options.asleep_mib]).start()
            case "/queue":
                is_working = state["job"] and Path(state["job"]).exists()
                if is_working:
                    record_event("busy")
                return {"queue_running": [1] if is_working else [], "queue_pending": []}
            case "/v1/chat/completions" if not state["asleep"]:
                state["job"] = body.get("busy_while", state["job"])
                if "mib" in body:
                    set_allocation(body["mib"])
                while Path(body.get("while", "/none")).exists():
                    time.sleep(0.02)
                return {"gpus": gpus, "pid": os.getpid(), "port": options.port}
            case _:
                return None
        return {}


record_event("start")
if options.hang_on_sigterm:
    signal.signal(signal.SIGTERM, lambda *_: record_event("sigterm"))
if options.keep_free_mib:
    options.mib = min(options.mib, get_free_mib(gpus[0]) - options.keep_free_mib)
if any(get_free_mib(gpu) < options.mib // len(gpus) for gpu in gpus):
    sys.exit("CUDA error: out of memory")
set_allocation(options.mib)
ThreadingHTTPServer(("127.0.0.1", options.port), RequestHandler).serve_forever()
