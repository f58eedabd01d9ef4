"""Queue order, and the limits on queue length and request bodies."""

import hashlib
import json
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from tests.support.gateway import build_fake_model, run_gateway, wait_until


def wait_for_queue_length(gateway, expected_length):
    wait_until(lambda: gateway.get("/hotseat/status").json()["waiting"] == expected_length)


def start_blocking_request(gateway):
    """Start a request to model `a` that runs until the returned connection is closed."""
    holder = gateway.send_request("a", work_s=1000)
    wait_until(lambda: gateway.list_event_models("begin"))
    return holder


def test_queue_and_body_limits_reject_requests_until_capacity_is_free(tmp_path):
    limits = {"queue": 3, "body": "2MiB", "waitingBodies": "3MiB"}
    with run_gateway(tmp_path, {"models": {"a": build_fake_model("a", slots=1)}, "limits": limits}) as gateway:
        large_text, holder = "x" * 1_200_000, start_blocking_request(gateway)
        waiters = [gateway.send_request("a", prompt=large_text) for _ in range(2)]
        wait_for_queue_length(gateway, 2)
        assert "limits.waitingBodies" in gateway.chat("a", prompt=large_text).text
        waiters.append(gateway.send_request("a"))
        wait_for_queue_length(gateway, 3)
        rejected = gateway.chat("a")
        assert (rejected.status_code, rejected.json()["error"]["code"]) == (503, "queue_full")
        holder.close()
        assert all(json.load(waiter.getresponse())["model"] == "a" for waiter in waiters)
        assert all(gateway.chat("a", prompt=large_text).is_success for _ in range(3))


def test_large_bodies_spill_to_disk_and_are_forwarded_intact(tmp_path):
    def build_form_body(model):
        files = {"file": padding.encode(), "model": (None, model)}
        headers = {"Content-Type": "multipart/form-data; boundary=edge"}
        return httpx.Request("POST", "http://gateway", files=files, headers=headers).read(), headers

    def build_json_body(model):
        return b'{"model":"%s","padding":"%s"}' % (model.encode(), padding.encode()), {}

    def is_forwarded_intact(build_body, name, upstream_name):
        content, headers = build_body(name)
        received_hash = gateway.post("/v1/any", content=content, headers=headers).json()["received"]["sha256"]
        return received_hash == hashlib.sha256(build_body(upstream_name)[0]).hexdigest()

    padding, models = "0123456789" * 1_000_000, {"a": build_fake_model("a", slots=1, useModelName="c", aliases=["c"])}
    with run_gateway(tmp_path, {"models": models}) as gateway, ThreadPoolExecutor(20) as executor:
        holder, process = start_blocking_request(gateway), psutil.Process(gateway.process.pid)
        before_bytes = process.memory_info().rss
        futures = [
            executor.submit(is_forwarded_intact, build_body, name, "c")
            for build_body in (build_form_body, build_json_body)
            for name in "acacacac"
        ]
        chat = {"model": "a", "messages": [{"role": "user", "content": padding}], "stream": False}
        futures += [executor.submit(lambda: gateway.post("/api/chat", chat).is_success) for _ in range(4)]
        wait_for_queue_length(gateway, 20)
        assert process.memory_info().rss - before_bytes < 10 * len(padding)
        holder.close()
        assert all(future.result() for future in futures)
        wait_until(
            lambda: not any("(deleted)" in str(fd.resolve()) for fd in Path(f"/proc/{process.pid}/fd").glob("*"))
        )


def test_full_disk_rejects_only_bodies_that_must_spill(tmp_path):
    with run_gateway(tmp_path, {"models": {"a": build_fake_model("a", slots=1)}}) as gateway:
        holder, large_text = start_blocking_request(gateway), "x" * 20_000_000
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        first = gateway.send_request("a", padding=large_text)
        wait_for_queue_length(gateway, 1)
        rejected = gateway.chat("a", padding=large_text)
        assert (rejected.status_code, "TMPDIR" in rejected.text) == (503, True)
        holder.close()
        assert first.getresponse().status == 200


def test_higher_priority_request_is_served_first(tmp_path):
    with run_gateway(tmp_path, {"models": {name: build_fake_model(name) for name in "abc"}}) as gateway:
        holder = start_blocking_request(gateway)
        low = gateway.send_request("b")
        wait_for_queue_length(gateway, 1)
        high = gateway.send_request("c", headers={"X-Hotseat-Priority": "5"})
        wait_for_queue_length(gateway, 2)
        holder.close()
        assert low.getresponse().status == high.getresponse().status == 200
        assert gateway.list_event_models("start") == ["a", "c", "b"]


def test_recording_contains_no_prompt(tmp_path):
    with run_gateway(
        tmp_path, {"models": {"coder": build_fake_model("coder")}}, "--record", tmp_path / "record"
    ) as gateway:
        gateway.chat("coder", prompt="my private words")
    assert "coder" in (tmp_path / "record").read_text()
    assert "private" not in (tmp_path / "record").read_text()


def test_stalled_upload_releases_its_buffer_capacity(tmp_path):
    limits = {"stall": 0.5, "body": "1MiB", "waitingBodies": "1MiB"}
    with run_gateway(tmp_path, {"models": {"a": build_fake_model("a")}, "limits": limits}) as gateway:
        stalled = gateway.send_request("a", headers={"Content-Length": str(1 << 20)})
        assert stalled.getresponse().status == 408
        assert gateway.chat("a").is_success
