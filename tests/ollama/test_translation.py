"""Translation of requests and responses. The backend is a peer that returns scripted responses."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.gateway import run_gateway

ollama = pytest.importorskip("ollama")

DEEP_JSON = '{"a":' * 1001 + "1" + "}" * 1001
MESSAGES = [{"role": "user", "content": "hi"}]
DEFAULT_RESPONSE = {"choices": [{"message": {"content": "hello"}, "finish_reason": "stop"}]}


class ScriptedHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.server.received.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        status, response = self.server.script.pop(0) if self.server.script else (200, DEFAULT_RESPONSE)
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if isinstance(response, list) else "application/json")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        events = isinstance(response, list) and [
            f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in response
        ]
        data = ("".join([": ping\n\n", *events]) if events else json.dumps(response)).encode()
        for chunk in [data[offset : offset + 7] for offset in range(0, len(data), 7)] + [
            b""
        ]:  # splits events and characters
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as backend:
        threading.Thread(target=backend.serve_forever, daemon=True).start()
        peer = {"proxy": f"http://127.0.0.1:{backend.server_port}", "models": ["m"], "filters": {"stripParams": "seed"}}
        with run_gateway(tmp_path_factory.mktemp("ollama"), {"peers": {"p": peer}}) as gateway:
            yield gateway, backend
        backend.shutdown()


@pytest.fixture
def backend(servers):
    servers[1].script, servers[1].received = [], []
    return servers[1]


@pytest.fixture
def client(servers):
    return ollama.Client(servers[0].url, trust_env=False)


def build_completion(content, finish_reason="stop"):
    return {"choices": [{"message": {"content": content}, "finish_reason": finish_reason}]}


def build_delta(finish_reason=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish_reason}]}


def test_options_format_and_thinking_reach_the_backend(client, backend):
    options = {"num_predict": 9, "temperature": 0, "top_k": 3, "stop": ["x"], "num_ctx": 4096, "seed": 1}
    backend.script = [(200, build_completion("[1]"))]
    response = client.chat("M:latest", MESSAGES, options=options, format={"type": "array"}, think=False)
    assert (response.model, response.message.content, response.done, response.done_reason) == (
        "M:latest",
        "[1]",
        True,
        "stop",
    )
    ((path, sent),) = backend.received
    assert path == "/v1/chat/completions"
    assert sent == {
        "model": "m",
        "messages": MESSAGES,
        "stream": False,
        "max_tokens": 9,
        "temperature": 0,
        "top_k": 3,
        "stop": ["x"],
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "array"}}},
        "chat_template_kwargs": {"enable_thinking": False},
    }


def test_generate_with_a_system_prompt_and_an_image(client, backend):
    response = client.generate(
        "m", "what?", system="be brief", images=[b"\xff\xd8\xff\xe0"], options={"num_predict": -1}
    )
    assert response.response == "hello"
    ((_, sent),) = backend.received
    image_part = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,/9j/4A=="}}
    assert sent["messages"] == [
        {"role": "system", "content": "be brief"},
        {"role": "user", "content": [image_part, {"type": "text", "text": "what?"}]},
    ]
    assert "max_tokens" not in sent


def test_context_continues_a_conversation(client, backend):
    backend.script = [(200, [build_delta(content="\u4f60"), build_delta("stop", content="\u597d")])]
    *_, first = client.generate("m", "one", stream=True)
    client.generate("m", "three", system="s", context=client.generate("m", "two", context=first.context).context)
    contents = [message["content"] for message in backend.received[2][1]["messages"]]
    assert contents == ["s", "one", "\u4f60\u597d", "two", "hello", "three"]


def test_raw_prompt_skips_the_chat_template(client, backend):
    backend.script = [(200, {"choices": [{"text": " 3", "finish_reason": "length"}]})]
    response = client.generate("m", "1 2", raw=True)
    assert (response.response, response.done_reason) == (" 3", "length")
    assert (backend.received[0][0], backend.received[0][1]["prompt"]) == ("/v1/completions", "1 2")


def test_stream_separates_thinking_content_and_token_counts(servers, backend):
    usage = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 3}}
    events = [
        build_delta(role="assistant"),
        build_delta(reasoning_content="hm"),
        build_delta(content="\u4f60"),
        build_delta("length", content="!"),
    ]
    backend.script = [(200, [*events, usage])]
    response = servers[0].post("/api/chat", {"model": "m", "messages": MESSAGES})
    assert response.headers["Content-Type"] == "application/x-ndjson"
    *chunks, last = map(json.loads, response.text.removesuffix("\n").split("\n"))
    assert [(chunk["message"].get("thinking"), chunk["message"]["content"], chunk["done"]) for chunk in chunks] == [
        ("hm", "", False),
        (None, "\u4f60", False),
        (None, "!", False),
    ]
    assert (last["done"], last["done_reason"], last["prompt_eval_count"], last["eval_count"]) == (True, "length", 5, 3)
    assert last["total_duration"] >= last["eval_duration"] > 0


def test_tool_call_is_reassembled_and_matched_with_its_result(client, backend):
    def build_tool_call_delta(index, **function):
        return build_delta(tool_calls=[{"index": index, "function": function}])

    events = [
        build_tool_call_delta(0, name="add", arguments='{"a"'),
        build_tool_call_delta(0, arguments=": 1}"),
        build_tool_call_delta(1, name="now"),
        build_delta("tool_calls"),
    ]
    backend.script = [(200, events)]
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds", "parameters": {"type": "object"}}}]
    tool_chunk, last = client.chat("m", MESSAGES, tools=tools, stream=True)
    assert [(call.function.name, call.function.arguments) for call in tool_chunk.message.tool_calls] == [
        ("add", {"a": 1}),
        ("now", {}),
    ]
    assert (last.done_reason, backend.received[0][1]["tools"]) == ("stop", tools)

    results = [{"role": "tool", "tool_name": "now", "content": "noon"}, {"role": "tool", "content": "2"}]
    client.chat("m", [*MESSAGES, tool_chunk.message, *results])
    _, assistant, noon, two = backend.received[1][1]["messages"]
    add, now = assistant["tool_calls"]
    assert json.loads(add["function"]["arguments"]) == {"a": 1}
    assert two["tool_call_id"] == add["id"] != now["id"] == noon["tool_call_id"]


def test_options_unknown_to_the_backend_are_dropped(client, backend):
    backend.script = [(422, {"detail": "Unexpected fields in the request: {'top_k'}"})]
    assert client.chat("m", MESSAGES, options={"top_k": 3, "top_p": 0.5}).message.content == "hello"
    assert backend.received[1][1] == {"model": "m", "messages": MESSAGES, "stream": False, "top_p": 0.5}


def test_json_format_has_a_schema_unless_the_backend_rejects_it(client, backend):
    error_body = {"error": {"message": "Unknown parameter: 'response_format.schema'."}}
    backend.script = [(400, error_body), (200, build_completion('{"a":', "length"))]
    assert client.chat("m", MESSAGES, format="json").done_reason == "length"
    assert [sent["response_format"] for _, sent in backend.received] == [
        {"type": "json_object", "schema": {"type": "object"}},
        {"type": "json_object"},
    ]


@pytest.mark.parametrize("output_format", ["json", {}, {"enum": [1, None]}])
@pytest.mark.parametrize(
    "response", [build_completion("Sure!"), build_completion("{no}"), [build_delta("length", content=" Sure!")]]
)
def test_output_that_ignores_the_format_is_rejected(servers, backend, output_format, response):
    backend.script = [(200, response)]
    body = {"model": "m", "messages": MESSAGES, "format": output_format, "stream": isinstance(response, list)}
    result = servers[0].post("/api/chat", body)
    assert result.status_code == 400
    assert "`format` cannot be applied" in result.json()["error"]


def test_unsupported_image_is_a_client_error(servers, backend):
    backend.script = [(500, {"error": {"message": "image input is not supported - hint: provide the mmproj"}})]
    assert servers[0].post("/api/generate", {"model": "m", "images": ["AAAA"]}).status_code == 400


def test_null_fields_of_a_tool_are_removed(servers, backend):
    properties = {"default": {"type": "string", "description": None}, "b": {"enum": [None], "default": None}}
    tools = [
        {"type": None, "function": {"name": "f", "description": None, "parameters": None}},
        {"function": {"name": "g", "parameters": {"required": None, "properties": properties}}},
    ]
    assert servers[0].post("/api/chat", {"model": "m", "messages": MESSAGES, "tools": tools}).is_success
    assert [tool["function"] for tool in backend.received[0][1]["tools"]] == [
        {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}},
        {"name": "g", "description": "", "parameters": {"properties": properties | {"default": {"type": "string"}}}},
    ]


def test_options_keep_their_ollama_semantics(client, backend):
    client.chat("m", MESSAGES, options={"num_predict": 0, "repeat_penalty": 1.2})
    assert backend.received[0][1].keys() == {"model", "messages", "stream", "repeat_penalty", "repetition_penalty"}


def test_long_embedding_input_is_truncated_and_keeps_its_separator(client, backend):
    error_body = {"error": {"message": "input (6 tokens) is too large to process. (current batch size: 5)"}}
    tokens = [(200, {"tokens": [101, *inner, 102]}) for inner in ([], [1, 2, 3, 4], [7])]
    backend.script = [(500, error_body), *tokens, (200, {"data": [{"embedding": [1]}]})]
    client.embed("m", ["long", "short"])
    assert backend.received[-1] == ("/v1/embeddings", {"model": "m", "input": [[101, 1, 2, 102], [101, 7, 102]]})


def test_embeddings_are_ordered_and_resized(client, backend):
    data = [{"index": 1, "embedding": [0, 1, 0]}, {"index": 0, "embedding": [0.3, 0.4, 0.866]}]
    backend.script = [(200, {"data": data, "usage": {"prompt_tokens": 4}})] * 3
    full_size = client.embed("m", ["a", "b"])
    assert (full_size.embeddings, full_size.prompt_eval_count) == ([[0.3, 0.4, 0.866], [0, 1, 0]], 4)
    assert client.embed("m", ["a", "b"], dimensions=2).embeddings[0] == pytest.approx([0.6, 0.8])
    assert client.embeddings("m", "a").embedding == [0.3, 0.4, 0.866]


@pytest.mark.parametrize(
    ("scripted_response", "expected_text"),
    [
        ((400, {"error": {"message": "the prompt is too long"}}), "the prompt is too long"),
        ((200, [build_delta(content="a"), {"error": {"message": "out of memory"}}]), "out of memory"),
        ((200, [build_delta(content="a")]), "incomplete response"),
        ((200, [build_delta("stop", tool_calls=[{"function": {"name": "f", "arguments": "{"}}])]), "not a JSON object"),
        (
            (200, [build_delta("stop", tool_calls=[{"function": {"name": "f", "arguments": DEEP_JSON}}])]),
            "not a JSON object",
        ),
        ((200, "<html>"), "OpenAI's format"),
    ],
)
def test_backend_failure_raises_in_the_client(client, backend, scripted_response, expected_text):
    backend.script = [scripted_response]
    with pytest.raises(ollama.ResponseError, match=expected_text):
        list(client.chat("m", MESSAGES, stream=True))


@pytest.mark.parametrize(
    ("path", "body", "status", "expected_text"),
    [
        ("chat", {"model": "mm:latest", "messages": MESSAGES}, 404, "Did you mean 'm'"),
        ("chat", {"messages": MESSAGES}, 400, "names no model"),
        ("chat", {"model": "m", "messages": "hi"}, 400, "messages"),
        ("chat", {"model": "m", "messages": MESSAGES, "keep_alive": "soon"}, 400, "keep_alive"),
        ("generate", {"model": "m", "prompt": "a", "template": "{{ .System }}"}, 400, "raw: true"),
        ("generate", {"model": "m", "prompt": "a", "context": [1]}, 400, "did not come from hotseat"),
        ("chat", {"model": "m", "messages": MESSAGES, "format": json.loads(DEEP_JSON)}, 400, "limit is 1,000 levels"),
        ("show", {"model": "gone"}, 404, "gone"),
        ("pull", {"model": "qwen3:8b"}, 501, "pulls only from Hugging Face"),
        ("create", {"model": "m"}, 501, "does not support /api/create"),
    ],
)
def test_errors_use_the_ollama_format(servers, backend, path, body, status, expected_text):
    response = servers[0].post(f"/api/{path}", body)
    assert (response.status_code, backend.received) == (status, [])
    assert expected_text in response.json()["error"]
