"""Random faults against a real gateway: `python -m benchmarks.soak [--minutes N] [--seed N]`.

Clients read, disconnect or stall; backends and their fork server are killed; the configuration is reloaded, sometimes
with an invalid file; memory is reserved. Most models start warm. Every request must complete or fail with a visible
error. The budget is checked externally, against the running processes. File descriptors and memory are compared between
two idle states: after a warm-up of a fifth of the run, and at its end. The exit status is 1 if any check failed.
"""

import argparse
import asyncio
import contextlib
import random
import signal
import sys
import tempfile
import time
from collections import Counter

import aiohttp
import psutil

from benchmarks.measuring import print_header, print_row
from tests.support.gateway import build_fake_model, is_process_running, run_gateway, wait_until

BUDGET_GIB = 10
SIZES_GIB = {"a": 2, "b": 3, "c": 4, "d": 6, "e": 8}
WARM_MODELS = ("a", "b", "d", "e")
ACTION_TIMEOUT_S = 120
MAX_GROWTH_MB = 10


def generate_config(rng):
    """Return a random configuration, which changes some commands and may omit a model."""
    models = {
        name: build_fake_model(name, "--load-s", 0.1, "--stop-s", rng.choice([0, 0, 0, 0.2]))
        | {"memory": f"{size}GiB", "slots": 4, "ttl": 2, "warmStart": name in WARM_MODELS}
        for name, size in SIZES_GIB.items()
        if rng.random() < 0.95
    }
    return {"budget": f"{BUDGET_GIB}GiB", "models": models, "limits": {"stall": 1}}


class SoakTest:
    def __init__(self, gateway):
        self.gateway, self.process = gateway, psutil.Process(gateway.process.pid)
        self.counts, self.faults = Counter(), Counter()
        self.reserved_gib = 0

    async def run_actions(self, rng, duration_s):
        actions = [
            *[self.run_client] * 12,
            self.kill_server,
            self.kill_fork_server,
            self.reload_config,
            self.reserve_memory,
            self.reserve_memory,
            self.check_budget,
        ]
        end_s = time.monotonic() + duration_s

        async def repeat_action(action, rng):
            while time.monotonic() < end_s:
                try:
                    await asyncio.wait_for(action(rng), ACTION_TIMEOUT_S)
                except TimeoutError:
                    self.faults[f"{action.__name__} timed out"] += 1

        async with aiohttp.ClientSession(self.gateway.url) as self.session:
            await asyncio.gather(*(repeat_action(action, random.Random(rng.random())) for action in actions))

    async def run_client(self, rng):
        await asyncio.sleep(rng.expovariate(10))
        behaviour = rng.choices(["reads", "disconnects", "stalls"], [90, 9, 1])[0]
        body = {"model": rng.choice([*SIZES_GIB]), "stream": rng.random() < 0.7, "work_s": rng.expovariate(10)}
        if behaviour == "stalls":
            body |= {"stream": True, "chunks": 200, "chunk_bytes": 100_000}
        request_task = asyncio.ensure_future(self.send_request(body, rng.uniform(1, 6) if behaviour == "stalls" else 0))
        await asyncio.wait([request_task], timeout=rng.random() if behaviour == "disconnects" else None)
        if request_task.cancel():
            self.counts["clients disconnected"] += 1
        elif request_task.result():
            self.counts[f"requests {request_task.result()}"] += 1
        else:
            self.faults["an incomplete response had no error"] += 1

    async def send_request(self, body, stall_s):
        try:
            async with self.session.post("/v1/chat/completions", json=body) as response:
                await asyncio.sleep(stall_s)
                data = await response.read()
        except aiohttp.ClientError:
            return "aborted after stalling" if stall_s else "aborted"
        if b'"error":' in data:
            return f"rejected ({response.status})"
        is_complete = data.count(b'"delta"') == body.get("chunks", 4) and data.endswith(b"[DONE]\n\n")
        is_expected_model = f'"model": "{body["model"]}"'.encode() in data
        return "completed" if is_expected_model and (is_complete or not body["stream"]) else None

    def list_servers(self):
        """Return the model name and process of each running fake server."""
        servers = []
        for child in self.process.children():
            with contextlib.suppress(psutil.Error):
                if "--name" in (argv := child.cmdline()):
                    servers.append((argv[argv.index("--name") + 1], child))
        return [(name, child) for name, child in servers if is_process_running(child.pid)]

    async def kill_server(self, rng):
        await asyncio.sleep(rng.uniform(0, 6))
        if servers := self.list_servers():
            with contextlib.suppress(psutil.NoSuchProcess):
                rng.choice(servers)[1].kill()
                self.counts["backends killed"] += 1

    def list_fork_servers(self):
        fork_servers = []
        for child in self.process.children():
            with contextlib.suppress(psutil.Error):
                if child.name() == "fork-server" and is_process_running(child.pid):
                    fork_servers.append(child)
        return fork_servers

    async def kill_fork_server(self, rng):
        await asyncio.sleep(rng.uniform(0, 12))
        for fork_server in self.list_fork_servers():
            with contextlib.suppress(psutil.NoSuchProcess):
                fork_server.kill()
                self.counts["fork servers killed"] += 1

    async def reload_config(self, rng):
        await asyncio.sleep(rng.uniform(0, 8))
        self.gateway.write_config(generate_config(rng) if rng.random() < 0.8 else "models: [")
        self.process.send_signal(signal.SIGHUP)
        self.counts["reloads"] += 1

    async def reserve_memory(self, rng):
        await asyncio.sleep(rng.uniform(0, 8))
        size_gib = rng.randint(1, 5)
        async with self.session.ws_connect("/hotseat/reserve") as socket:
            await socket.send_json({"type": "reserve", "memory": f"{size_gib}GiB", "exclusive": rng.random() < 0.2})
            while (message_type := (await socket.receive_json())["type"]) == "waiting":
                pass
            if message_type != "granted":
                self.faults["a reservation failed"] += 1
                return
            self.counts["reservations"] += 1
            self.reserved_gib += size_gib
            await asyncio.sleep(rng.uniform(0, 1.5))
            self.reserved_gib -= size_gib

    async def check_budget(self, _):
        await asyncio.sleep(0.05)
        self.counts["budget checks"] += 1
        if self.reserved_gib + sum(SIZES_GIB[name] for name, _ in self.list_servers()) > BUDGET_GIB:
            self.faults["over budget"] += 1

    def measure_idle_usage(self):
        """Unload every model, and return the gateway's file descriptor count and resident megabytes."""
        self.gateway.get("/unload")
        time.sleep(1)  # for the gateway to close the connections of the last clients
        status = self.gateway.get("/hotseat/status").json()
        for kind, remaining in {
            "processes": self.list_servers() + self.list_fork_servers(),
            "zombies": [child for child in self.process.children() if not is_process_running(child.pid)],
            **{key: status[key] for key in ("leases", "seats", "queue")},
        }.items():
            if remaining:
                self.faults[f"{kind} left"] += len(remaining)
        return self.process.num_fds(), self.process.memory_info().rss / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    options = parser.parse_args()
    print(f"Seed {options.seed}, {options.minutes:g} minutes.\n", flush=True)
    rng = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as directory, run_gateway(directory, generate_config(rng)) as gateway:
        soak, idle_usages = SoakTest(gateway), []
        for fraction in (0.2, 0.8):
            asyncio.run(soak.run_actions(rng, options.minutes * 60 * fraction))
            idle_usages.append(soak.measure_idle_usage())
        output = gateway.read_output()
        soak.counts["warm starts"] = output.count(" starts warm, ")
        if sys.platform == "linux" and (not soak.counts["warm starts"] or "is no longer used" in output):
            soak.faults["the warm tier was not used throughout"] += 1
        children = soak.process.children(recursive=True)
    wait_until(lambda: not any(is_process_running(child.pid) for child in children))
    (fd_count_before, mb_before), (fd_count, mb) = idle_usages
    soak.faults += Counter(
        {"descriptors leaked": fd_count - fd_count_before, "MB leaked": int(mb - mb_before - MAX_GROWTH_MB)}
    )
    print_header("metric", "hotseat", "goal")
    for name, count in sorted(soak.counts.items()):
        print_row(name, f"{count:,}", "")
    print_row("open descriptors", f"{fd_count_before}, then {fd_count}", "no more")
    print_row("memory", f"{mb_before:.1f} MB, then {mb:.1f} MB", f"within {MAX_GROWTH_MB} MB")
    print_row("faults", dict(soak.faults) or "none", "none")
    sys.exit(bool(soak.faults))


if __name__ == "__main__":
    main()
