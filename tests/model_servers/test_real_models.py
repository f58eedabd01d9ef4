"""One gateway with no configuration file serves small real models, and its results equal the libraries' own."""

import io
import wave
from importlib.util import find_spec
from pathlib import Path

import httpx
import ollama
import openai
import psutil
import pytest

from tests.support.gateway import run_gateway

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
SPEECH_PATH = Path(__file__).with_name("speech.webm")  # espeak-ng: "The quick brown fox jumps over the lazy dog."

# The results of sentence-transformers 6.3. Importing it here to compute them would slow the test.
TEXTS = ["Grüße, world!", "long " * 300]
TOKEN_IDS = [101, 24665, 2226, 17499, 1010, 2088, 999, 102]  # tokenizer(TEXTS[0])
VECTORS = [[0.000841, 0.092961, -0.04992, -0.04543], [-0.033742, -0.041577, 0.061677, 0.001027]]  # encode(TEXTS)[:, :4]
SHORTENED_VECTOR = [0.007321, 0.809173, -0.434522, -0.395444]  # with truncate_dim=4 and normalize_embeddings
QUERY, DOCUMENTS = "How many people live in Berlin?", ["Paris is old.", "Berlin has 3.5 million people.", "Berlin"]
RANKING = {1: 9.30186, 2: -2.83556}  # rank(QUERY, DOCUMENTS, top_k=2)


def download_model(repository):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(repository, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


# It is one test, since each pytest-xdist worker would repeat a fixture's imports and loads.
@pytest.mark.timeout(400)  # it includes 330 MB of downloads
def test_results_equal_those_of_the_libraries(tmp_path):
    if not find_spec("sentence_transformers"):
        pytest.skip("needs the transformers extra")
    names = (EMBEDDER, RERANKER, WHISPER)
    for name in names:
        download_model(name)
    # OpenMP's threads spin while they wait for each other, which is slow beside parallel tests.
    with run_gateway(tmp_path, None, *names, env={"OMP_NUM_THREADS": "1"}) as gateway:
        client = openai.OpenAI(
            base_url=f"{gateway.url}/v1", api_key="unused", http_client=httpx.Client(trust_env=False)
        )
        assert_wrong_routes_load_nothing(gateway)
        assert_embeddings_match(gateway, client)
        assert_only_gateway_is_authorized(gateway)
        assert_ranking_matches(gateway)
        assert_transcribes_speech(client)


def assert_wrong_routes_load_nothing(gateway):
    responses = [
        gateway.chat(EMBEDDER),
        gateway.post("/api/generate", {"model": WHISPER, "prompt": "a"}),
        gateway.post("/v1/embeddings", {"model": RERANKER, "input": "a"}),
    ]
    assert [response.status_code for response in responses] == [400] * 3
    assert "/v1/rerank" in responses[-1].text
    assert "completion" not in gateway.post("/api/show", {"model": WHISPER}).json()["capabilities"]
    assert not gateway.get_states()


def assert_vectors_start_with(vectors, expected_prefixes):
    assert [vector[:4] for vector in vectors] == [pytest.approx(prefix, abs=1e-4) for prefix in expected_prefixes]


def assert_embeddings_match(gateway, client):
    def assert_equal(expected_vectors, **options):
        response = client.embeddings.create(model=EMBEDDER, **options)
        assert_vectors_start_with([item.embedding for item in response.data], expected_vectors)
        return response

    assert assert_equal(VECTORS, input=TEXTS).usage.prompt_tokens == len(TOKEN_IDS) + 256  # in base64
    assert_equal(VECTORS[:1], input=TOKEN_IDS, encoding_format="float")
    assert_equal([SHORTENED_VECTOR], input=TEXTS[0], dimensions=4)
    tiktoken_ids = [[15339, 1917]]
    for fields in ({"input": tiktoken_ids}, {"input": []}, {"input": "a", "dimensions": 385}):
        assert gateway.post("/v1/embeddings", {"model": EMBEDDER, **fields}).status_code == 400

    ollama_client = ollama.Client(gateway.url, trust_env=False)
    assert_vectors_start_with(ollama_client.embed(EMBEDDER, TEXTS).embeddings, VECTORS)
    with pytest.raises(ollama.ResponseError, match="context length is 256"):
        ollama_client.embed(EMBEDDER, TEXTS, truncate=False)


def assert_only_gateway_is_authorized(gateway):
    children = psutil.Process(gateway.process.pid).children(recursive=True)
    (address,) = {socket.laddr for child in children for socket in child.net_connections() if socket.status == "LISTEN"}
    response = httpx.post(f"http://127.0.0.1:{address.port}/v1/embeddings", json={"input": "a"}, trust_env=False)
    assert (address.ip, response.status_code) == ("127.0.0.1", 401)


def assert_ranking_matches(gateway):
    fields = {"query": QUERY, "documents": DOCUMENTS, "top_n": 2, "return_documents": True}
    assert gateway.post("/v1/rerank", {"model": RERANKER, **fields}).json()["results"] == [
        {"index": index, "relevance_score": pytest.approx(score, abs=1e-3), "document": {"text": DOCUMENTS[index]}}
        for index, score in RANKING.items()
    ]


def assert_transcribes_speech(client):
    from hotseat.model_servers.audio import decode_audio

    transcribe = client.audio.transcriptions.create
    assert "the lazy dog" in transcribe(model=WHISPER, file=SPEECH_PATH, language="en-US").text

    speech = (decode_audio(io.BytesIO(SPEECH_PATH.read_bytes()), 8000) * 16000).astype("<i2").tobytes()
    with wave.open(long_file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(speech.ljust(31 * 8000 * 2, b"\0") + speech)
    transcript = transcribe(model=WHISPER, file=long_file.getvalue(), response_format="verbose_json", language="en")
    assert transcript.segments[-1].end > 31 and "dog" in transcript.segments[-1].text

    with pytest.raises(openai.BadRequestError, match="is not audio"):
        transcribe(model=WHISPER, file=b"plain text")
