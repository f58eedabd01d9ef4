"""The three official Python clients, through the gateway, on a real llama-server configured by a presets file."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx
import pytest

from tests.support.gateway import run_gateway, wait_until
from tests.support.gguf import get_smollm_path, needs_llama_server

openai, anthropic, ollama = map(pytest.importorskip, ("openai", "anthropic", "ollama"))
pytestmark = needs_llama_server

API_KEY = "a-key-for-the-tests"
MESSAGES = [{"role": "user", "content": "What is the capital of France? Be brief."}]
OVERSIZED_MESSAGES = [{"role": "user", "content": "word " * 2000}]
TEXTS = ["The cat sat on the mat.", "Interest rates rose again."]
GREEDY_OPTIONS = {"temperature": 0, "num_predict": 16}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clients")
    presets = directory / "presets.ini"
    presets.write_text(
        f"[*]\nmodel = {get_smollm_path('q8_0')}\nc = 512\nnp = 1\nthreads = 1\nwarmup = false\n"
        "[chat]\n[embed]\nembeddings = true\npooling = mean\n[broken]\nmodel = missing.gguf\n"
    )
    with run_gateway(directory, None, "--models-preset", presets, "--api-key", API_KEY) as gateway:
        yield gateway.url


def assert_embeddings(first, second):
    assert len(first) == len(second) == 576
    assert first != second
    assert math.hypot(*first) == pytest.approx(1, abs=1e-3)


def test_openai_client(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY, max_retries=0)
    assert [model.id for model in client.models.list()] == ["broken", "chat", "embed"]
    arguments = {"model": "chat", "messages": MESSAGES, "temperature": 0, "max_tokens": 16}
    assert "Paris" in client.chat.completions.create(**arguments).choices[0].message.content
    chunks = [
        chunk.choices[0].delta.content or "" for chunk in client.chat.completions.create(**arguments, stream=True)
    ]
    assert "Paris" in "".join(chunks) and len(chunks) > 2
    assert_embeddings(*(item.embedding for item in client.embeddings.create(model="embed", input=TEXTS).data))

    with pytest.raises(openai.NotFoundError, match="Did you mean"):
        client.chat.completions.create(model="chatt", messages=MESSAGES)
    with pytest.raises(openai.BadRequestError, match="context"):
        client.chat.completions.create(model="chat", messages=OVERSIZED_MESSAGES, stream=True)
    with pytest.raises(openai.InternalServerError, match=r"missing\.gguf"):
        client.chat.completions.create(model="broken", messages=MESSAGES)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


def test_anthropic_client(url):
    client = anthropic.Anthropic(base_url=url, api_key=API_KEY, max_retries=0)
    arguments = {"model": "chat", "messages": MESSAGES, "max_tokens": 16, "extra_body": {"temperature": 0}}
    message = client.messages.create(**arguments)
    assert "Paris" in message.content[0].text
    with client.messages.stream(**arguments) as stream:
        assert "Paris" in "".join(stream.text_stream)
        assert stream.get_final_message().usage.output_tokens > 1
    assert client.messages.count_tokens(model="chat", messages=MESSAGES).input_tokens > 10

    with pytest.raises(anthropic.NotFoundError, match="Did you mean"):
        client.messages.create(**arguments | {"model": "chatt"})
    with pytest.raises(anthropic.BadRequestError, match="context"):
        client.messages.create(**arguments | {"messages": OVERSIZED_MESSAGES})
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.create(**arguments)


def test_ollama_client(url):
    client = ollama.Client(url, headers={"Authorization": f"Bearer {API_KEY}"})
    response = client.chat("chat", MESSAGES, options=GREEDY_OPTIONS)
    assert "Paris" in response.message.content
    *chunks, last = client.chat("chat:latest", MESSAGES, options=GREEDY_OPTIONS, stream=True)
    assert "Paris" in "".join(chunk.message.content for chunk in chunks)
    assert (last.done, last.prompt_eval_count) == (True, response.prompt_eval_count)
    assert last.eval_count >= len(chunks) > 1

    assert "Paris" in client.generate("chat", MESSAGES[0]["content"], options=GREEDY_OPTIONS).response
    *chunks, last = client.generate(
        "chat", "1, 2, 3,", raw=True, options=GREEDY_OPTIONS | {"num_predict": 4}, stream=True
    )
    assert "".join(chunk.response for chunk in chunks).startswith(" 4")
    assert (last.done_reason, last.eval_count) == ("length", 4)
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    response = client.chat("chat", MESSAGES, format=schema, options=GREEDY_OPTIONS | {"num_predict": 40})
    assert json.loads(response.message.content) == {"city": "Paris"}
    assert_embeddings(*client.embed("embed", TEXTS).embeddings)
    short, truncated = client.embed("embed", [TEXTS[0], "word " * 2000]).embeddings
    assert_embeddings(short, truncated)
    assert short == pytest.approx(client.embed("embed", TEXTS[0]).embeddings[0], abs=1e-2)
    with pytest.raises(ollama.ResponseError, match="tokens"):
        client.embed("embed", "word " * 2000, truncate=False)

    listed = {model.model: model for model in client.list().models}
    assert (listed["chat:latest"].size, listed["chat:latest"].details.family) == (
        get_smollm_path("q8_0").stat().st_size,
        "llama",
    )
    assert {model.name: model.context_length for model in client.ps().models} == {
        "chat:latest": 512,
        "embed:latest": 512,
    }
    assert client.show("embed").capabilities == ["embedding"]

    for model, messages, expected_text in [
        ("chatt", MESSAGES, "Did you mean"),
        ("chat", OVERSIZED_MESSAGES, "context"),
        ("broken", MESSAGES, "missing"),
    ]:
        with pytest.raises(ollama.ResponseError, match=expected_text):
            list(client.chat(model, messages, stream=True))
    with pytest.raises(ollama.ResponseError, match=r"^A valid API key") as raised:
        ollama.Client(url).list()
    assert raised.value.status_code == 401


def send_authorized(url, path, method="GET"):
    return httpx.request(method, url + path, headers={"Authorization": f"Bearer {API_KEY}"}, trust_env=False)


def get_latest_counts(url, is_streaming=False):
    """Return the prompt, cached and generated tokens of the latest request, once it has finished."""

    def find_finished_row():
        row = send_authorized(url, "/hotseat/requests?limit=1").json()["requests"][0]
        return row["outcome"] and row

    row = wait_until(find_finished_row)
    assert row["outcome"] == "completed"
    if is_streaming:
        assert row["tokens_per_second"] > 0 and row["queue_s"] <= row["time_to_first_token_s"] <= row["duration_s"]
    return row["prompt_tokens"], row["cached_tokens"], row["generated_tokens"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # /v1/completions
def test_token_counts_equal_those_that_openai_client_receives(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY, max_retries=0)
    arguments = {"model": "chat", "temperature": 0, "max_tokens": 3}
    for create in (
        partial(client.completions.create, prompt="1, 2, 3,", **arguments),
        partial(client.chat.completions.create, messages=MESSAGES, **arguments),
    ):
        for get_usage in (
            lambda create=create: create().usage,
            lambda create=create: list(create(stream=True, stream_options={"include_usage": True}))[-1].usage,
        ):
            usage = get_usage()
            expected = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens
            assert get_latest_counts(url) == expected
        list(create(stream=True))  # without `usage`, the counts are those of `timings`
        assert get_latest_counts(url, is_streaming=True) == expected and expected[1] > 0

    create = partial(client.responses.create, model="chat", input="Say hello.", temperature=0)
    for get_usage in (lambda: create().usage, lambda: list(create(stream=True))[-1].response.usage):
        usage = get_usage()
        assert get_latest_counts(url) == (
            usage.input_tokens,
            usage.input_tokens_details.cached_tokens,
            usage.output_tokens,
        )
    usage = client.embeddings.create(model="embed", input=TEXTS * 4, encoding_format="float").usage
    assert get_latest_counts(url) == (usage.prompt_tokens, None, None)


def test_token_counts_equal_those_that_anthropic_client_receives(url):
    client = anthropic.Anthropic(base_url=url, api_key=API_KEY, max_retries=0)
    arguments = {"model": "chat", "messages": MESSAGES, "max_tokens": 3}

    def stream_message():
        with client.messages.stream(**arguments) as stream:
            return stream.get_final_message()

    for create_message in (partial(client.messages.create, **arguments), stream_message):
        usage = create_message().usage
        cached_count = usage.cache_read_input_tokens
        assert get_latest_counts(url) == (usage.input_tokens + cached_count, cached_count, usage.output_tokens)


def test_token_counts_equal_those_that_ollama_client_receives(url):
    client = ollama.Client(url, headers={"Authorization": f"Bearer {API_KEY}"})
    options = {"num_predict": 3}
    for create in (partial(client.chat, "chat", MESSAGES), partial(client.generate, "chat", "Say hello.")):
        for is_streaming in (False, True):
            response = create(options=options, stream=is_streaming)
            last_chunk = list(response)[-1] if is_streaming else response
            assert get_latest_counts(url, is_streaming)[::2] == (last_chunk.prompt_eval_count, last_chunk.eval_count)
    assert client.embed("embed", TEXTS).prompt_eval_count == get_latest_counts(url)[0]


def test_each_client_raises_the_cancellation_without_a_retry(url):
    arguments = {"model": "chat", "messages": MESSAGES, "max_tokens": 400, "extra_body": {"ignore_eos": True}}
    chat = partial(openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY).chat.completions.create, **arguments)
    message = partial(anthropic.Anthropic(base_url=url, api_key=API_KEY).messages.create, **arguments)
    ollama_client = ollama.Client(url, headers={"Authorization": f"Bearer {API_KEY}"})
    generate = partial(ollama_client.generate, "chat", "1, 2, 3, 4, 5,", raw=True, options={"temperature": 0})

    def cancel_running_request():
        row = send_authorized(url, "/hotseat/requests?limit=1").json()["requests"][0]
        return not row["outcome"] and send_authorized(url, f"/hotseat/requests/{row['id']}", "DELETE").is_success

    for create, error_type in (
        (chat, openai.APIError),
        (message, anthropic.APIError),
        (generate, ollama.ResponseError),
    ):
        stream = iter(create(stream=True))
        next(stream)
        assert cancel_running_request()
        with pytest.raises(error_type, match="cancelled by key-1"):
            list(stream)
    with ThreadPoolExecutor() as executor:
        response = executor.submit(chat)
        wait_until(cancel_running_request)
        assert "cancelled by key-1" in str(response.exception())
