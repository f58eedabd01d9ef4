"""Each request reaches its model server once, and each response reaches its client whole or fails visibly."""

import gzip
import http.client
import json
import os
import shlex
import signal
import socket
import sys
import time
from pathlib import Path

import anthropic
import ollama
import openai
import pytest

from tests.support.gateway import build_fake_model, is_process_running, run_gateway, wait_until

SCRIPTED_SERVER = Path(__file__).parents[1] / "support" / "scripted_server.py"
CHUNKED_HEAD = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n"
STREAM_HEAD = CHUNKED_HEAD + "Content-Type: text/event-stream\r\n\r\n"
CHAT_EVENT = 'data: {"choices": [{"index": 0, "delta": {"content": "hi"}}]}\n\n'
RESPONSE_EVENT = (
    "event: response.created\n"
    'data: {"type": "response.created", "sequence_number": 4, "response": {"id": "resp_1", "output": []}}\n\n'
)
MESSAGES = [{"role": "user", "content": "hi"}]


def encode_chunk(text):
    return f"{len(text):x}\r\n{text}\r\n"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    directory = tmp_path_factory.mktemp("delivery")
    command = shlex.join([sys.executable, "-IS", str(SCRIPTED_SERVER)]) + f" ${{PORT}} {directory / 'steps.log'}"
    models = {
        "scripted": {"cmd": command},
        "drained": {"cmd": command, "drainTimeout": 1},
        "crashing": build_fake_model("crashing", filters={"setParams": {"crash_after": 2, "work_s": 0.2}}),
        "serial": build_fake_model("serial", slots=1, unloadTimeout=0.1),
        "other": build_fake_model("other"),
    }
    with run_gateway(directory, {"models": models, "patience": 0.1, "limits": {"stall": 0.7}}) as running_gateway:
        yield running_gateway


def count_events(gateway, event):
    return (gateway.directory / "steps.log").read_text().splitlines().count(event)


def run_steps(gateway, *steps, path="/v1/chat/completions", **fields):
    return gateway.send_request("scripted", path, steps=steps, **fields).getresponse()


@pytest.mark.parametrize("last_step", ["close", "reset", "exit"])
def test_request_that_the_server_read_is_not_resent(gateway, last_step):
    assert gateway.chat("scripted").is_success  # leaves a keep-alive connection
    assert run_steps(gateway, last_step, tag=last_step).status == 502
    assert count_events(gateway, f"{last_step} read") == 1


@pytest.mark.parametrize("padding_bytes", [0, 1 << 20])
def test_request_succeeds_if_an_idle_server_dies_before_reading_it(gateway, padding_bytes):
    pid = int(gateway.chat("scripted").text)
    os.kill(pid, signal.SIGSTOP)
    connection = gateway.send_request("scripted", padding="x" * padding_bytes)
    wait_until(lambda: gateway.get("/hotseat/status").json()["leases"])
    os.kill(pid, signal.SIGKILL)
    response = connection.getresponse()
    assert (response.status, response.read() != str(pid).encode()) == (200, True)


@pytest.mark.parametrize("delay_s", [0, 0.05])
def test_header_bytes_are_unchanged(gateway, delay_s):
    head = "HTTP/1.1 200 OK\r\nX-Name: caf\xe9\r\nX-Name: caf\xc3\xa9\r\nContent-Length: 2\r\n\r\n"
    response = run_steps(gateway, *([head, delay_s, "ok"] if delay_s else [head + "ok"]))
    assert (response.headers.get_all("X-Name"), response.read()) == (["caf\xe9", "caf\xc3\xa9"], b"ok")


def test_unsupported_transfer_encoding_is_an_error(gateway):
    head = "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n"
    assert run_steps(gateway, head + encode_chunk("data") + encode_chunk("")).status == 502


@pytest.mark.parametrize(("encoding", "expected_encoding"), [("gzip", None), ("compress", "compress")])
def test_request_keeps_its_content_encoding_unless_it_was_decoded(gateway, encoding, expected_encoding):
    response = gateway.post("/upstream/other/", content=gzip.compress(b"data"), headers={"Content-Encoding": encoding})
    assert response.json()["received"]["headers"].get("content-encoding") == expected_encoding


def test_events_that_are_split_across_reads_arrive_whole(gateway):
    parts = ["da", "ta: 1\n", "\ndata: 2\r\n\r", "\ndata: no final newline"]
    steps = [step for part in parts for step in (encode_chunk(part), 0.01)]
    assert run_steps(gateway, STREAM_HEAD, *steps, encode_chunk("")).read().decode() == "".join(parts)


def test_truncated_body_resets_an_http_1_0_connection(gateway):
    body = json.dumps({"model": "scripted", "steps": [CHUNKED_HEAD + "\r\n" + encode_chunk("half"), 0.05, "exit"]})
    with socket.create_connection(("127.0.0.1", gateway.port), timeout=60) as connection:
        connection.sendall(f"POST /v1/audio/speech HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        with pytest.raises(ConnectionResetError), connection.makefile("rb") as file:
            file.read()


def test_no_error_event_is_appended_to_a_compressed_stream(gateway):
    data = gzip.compress(CHAT_EVENT.encode())[:-8]
    head = STREAM_HEAD.replace("Content-Type", "Content-Encoding: gzip\r\nContent-Type")
    with pytest.raises(http.client.IncompleteRead) as raised:
        run_steps(gateway, head, encode_chunk(data.decode("latin-1")), 0.05, "exit").read()
    assert raised.value.partial == data


def build_crash_options(*events):
    return {"model": "scripted", "extra_body": {"steps": [STREAM_HEAD, *map(encode_chunk, events), 0.05, "exit"]}}


def test_openai_client_raises_the_cause_of_a_crash_within_an_event(gateway):
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)
    options = build_crash_options(CHAT_EVENT, CHAT_EVENT[:20])
    stream = client.chat.completions.create(messages=MESSAGES, stream=True, **options)
    assert next(stream).choices[0].delta.content == "hi"
    with pytest.raises(openai.APIError, match="exit") as raised:
        next(stream)
    assert raised.value.code == "backend_lost"
    options = build_crash_options(RESPONSE_EVENT, RESPONSE_EVENT[:40])
    with pytest.raises(openai.APIError, match="exit"), client.responses.stream(input="hi", **options) as events:
        events.until_done()


def test_responses_stream_ends_with_a_failed_response(gateway):
    steps = build_crash_options(RESPONSE_EVENT)["extra_body"]["steps"]
    *_, name, data = run_steps(gateway, *steps, path="/v1/responses", stream=True).read().strip().splitlines()
    assert name == b"event: response.failed"
    event = openai.types.responses.ResponseFailedEvent.model_validate_json(data.removeprefix(b"data: "))
    assert (event.sequence_number, event.response.id, event.response.status) == (5, "resp_1", "failed")
    assert "exit" in event.response.error.message


def test_anthropic_client_raises_the_cause_of_a_crash(gateway):
    client = anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0)
    options = build_crash_options('event: content_block_delta\ndata: {"type": "cont')
    with pytest.raises(anthropic.APIStatusError, match="exit") as raised:
        list(client.messages.create(messages=MESSAGES, max_tokens=1, stream=True, **options))
    assert anthropic.types.ErrorResponse.model_validate(raised.value.body).error.type == "api_error"


def test_ollama_client_raises_the_cause_of_a_crash(gateway):
    stream = ollama.Client(gateway.url).chat("crashing", MESSAGES, stream=True)
    assert next(stream).message.content == "crashing"
    with pytest.raises(ollama.ResponseError, match="exit"):
        list(stream)


@pytest.mark.parametrize("is_streaming", [False, True])
def test_abandoned_response_is_drained_before_an_eviction(gateway, is_streaming):
    tag = f"drain-{is_streaming}"
    steps = [0 if is_streaming else 0.2, STREAM_HEAD, *[encode_chunk(CHAT_EVENT), 0.05] * 5, encode_chunk("")]
    assert gateway.chat("drained").is_success
    connection = gateway.send_request("drained", tag=tag, steps=steps)
    wait_until(lambda: count_events(gateway, f"{tag} read"))
    connection.close()
    assert gateway.chat("other").is_success
    assert count_events(gateway, f"{tag} sent") == 1


def test_drain_ends_at_its_timeout(gateway):
    gateway.send_request("drained", steps=[STREAM_HEAD, 1000]).getresponse().close()
    assert gateway.chat("other").is_success


@pytest.mark.skipif(sys.platform != "linux", reason="needs TCP_INFO")
def test_slow_but_steady_reader_is_not_aborted(gateway):
    connection = gateway.send_request("serial", stream=True, chunks=200, chunk_bytes=100_000)
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    response, waiter = connection.getresponse(), gateway.send_request("other")
    for _ in range(40):
        response.read(25_000)
        time.sleep(0.05)  # the reader's pace
    assert response.read().endswith(b"[DONE]\n\n")
    assert waiter.getresponse().status == 200


def test_hung_server_is_replaced(gateway):
    pid = gateway.chat("serial").json()["received"]["pid"]
    hung_request = gateway.send_request("serial", work_s=1000, unhealthy=True)
    wait_until(lambda: gateway.get("/hotseat/status").json()["leases"])
    assert gateway.chat("serial").json()["received"]["pid"] != pid
    assert json.load(hung_request.getresponse())["error"]["code"] == "backend_hung"
    assert not is_process_running(pid)
