"""End to end on real llama-server processes: two concurrent conversations with models that do not fit together."""

from concurrent.futures import ThreadPoolExecutor

import openai

from tests.support.gateway import run_gateway
from tests.support.gguf import get_smollm_path, needs_llama_server


def run_conversation(gateway, model):
    client, messages = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0), []
    for turn in range(5):
        messages.append({"role": "user", "content": f"Name {turn + 1} colours."})
        chunks = client.chat.completions.create(model=model, messages=messages, max_tokens=4, stream=True)
        text = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        messages.append({"role": "assistant", "content": text})
    return [message["content"] for message in messages[1::2]]


@needs_llama_server
def test_two_conversations_take_at_most_four_loads(tmp_path):
    files = [tmp_path / "one.gguf", tmp_path / "two.gguf"]
    for file in files:
        file.symlink_to(get_smollm_path("q8_0"))
    flags = ["--models-max", 1, "-t", 1, "-c", 512, "--no-warmup"]
    with run_gateway(tmp_path, None, *files, *flags) as gateway, ThreadPoolExecutor() as executor:
        conversations = [executor.submit(run_conversation, gateway, file.stem) for file in files]
        assert all(all(conversation.result()) for conversation in conversations)
        loads = sum(model["loads"] for model in gateway.get("/hotseat/status").json()["models"].values())
        assert 2 <= loads <= 4
