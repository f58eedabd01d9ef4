"""Prompt caches and size estimates, with the real llama-server."""

import os
import re
import stat

import psutil

from hotseat.system.temp_files import DIRECTORY_PREFIX
from tests.support.fake_gpu import get_model_states, get_size_mib, send_chats
from tests.support.gateway import build_fake_model, run_gateway, wait_until
from tests.support.gguf import get_smollm_path, needs_llama_server

pytestmark = needs_llama_server


def send_prompt(gateway, model, topic):
    """Return the generated text, and the number of prompt tokens that came from the cache."""
    messages = [{"role": "system", "content": f"{topic} is the subject. " * 20}, {"role": "user", "content": "Go on."}]
    response = send_chats(gateway, model, messages=messages, temperature=0, max_tokens=4)
    return response["choices"][0]["message"]["content"], response["timings"]["cache_n"]


def build_llama_entry(path):
    return {"cmd": f"llama-server -m {path} -c 1024 -t 1 --port ${{PORT}} --api-key own", "saveSlots": True}


def find_llama_process(gateway):
    return next(child for child in psutil.Process(gateway.process.pid).children() if child.name() == "llama-server")


def test_prompt_cache_survives_a_swap_but_not_a_change_of_model(tmp_path):
    link, temp_directory = tmp_path / "a.gguf", tmp_path / "tmp"
    link.symlink_to(get_smollm_path("q8_0"))
    (stale := temp_directory / f"{DIRECTORY_PREFIX}from-a-crashed-run").mkdir(parents=True)
    (stale / "slot").touch()
    os.utime(stale, (1, 1))
    models = {"a": build_llama_entry(link), "b": build_llama_entry(get_smollm_path("q8_0"))}
    with run_gateway(tmp_path, {"models": models}, env={"TMPDIR": str(temp_directory)}) as gateway:
        gateway.client.headers["Authorization"] = "Bearer own"
        texts = [send_prompt(gateway, "a", topic)[0] for topic in ("Rain", "Old music") * 2][2:]
        assert send_prompt(gateway, "b", "Rain")[1] == 0
        slot_files = list(temp_directory.glob("*/*"))
        assert [stat.S_IMODE(path.stat().st_mode) for path in (slot_files[0].parent, *slot_files)] == [
            0o700,
            0o600,
            0o600,
        ]

        results_after_swap = [send_prompt(gateway, "a", topic) for topic in ("Rain", "Old music")]
        assert [text for text, _ in results_after_swap] == texts
        assert all(cached_token_count > 100 for _, cached_token_count in results_after_swap)

        gateway.get("/unload")
        link.unlink()
        link.symlink_to(get_smollm_path("f16"))
        assert send_prompt(gateway, "a", "Rain")[1] == 0

        assert list(temp_directory.glob("*/*"))
        gateway.process.kill()
        wait_until(lambda: not list(temp_directory.iterdir()))


def send_turn(gateway, path, topic, turn_index):
    """Return the number of cached prompt tokens. The system prompt is shared, and the first question is longer."""
    system_prompt, question = "You answer in one word.", f"{topic} is the subject. " * 12
    messages = [{"role": "user", "content": question}] + [{"role": "user", "content": "Go on."}] * turn_index
    fields = {
        "/v1/chat/completions": {"messages": [{"role": "system", "content": system_prompt}, *messages]},
        "/v1/messages": {"system": system_prompt, "messages": messages},
        "/v1/responses": {"instructions": system_prompt, "input": messages, "max_output_tokens": 1},
        "/v1/completions": {"prompt": question + "Go on." * turn_index},
    }[path]
    response = gateway.post(path, {"model": "a", "max_tokens": 1, **fields})
    return int(re.search(r'"(?:cached_tokens|cache_read_input_tokens)":(\d+)', response.text)[1])


def test_conversations_beyond_the_context_length_stay_cached_with_and_without_swaps(tmp_path):
    topics = {"/v1/chat/completions": "Rainfall", "/v1/messages": "Old music", "/v1/responses": "Fresh bread"}
    topics["/v1/completions"] = "Winter light"
    entry = {"cmd": f"llama-server -m {get_smollm_path('q8_0')} -c 256 -t 1 --port ${{PORT}}", "saveSlots": True}
    with run_gateway(tmp_path, {"models": {"a": entry}}) as gateway:

        def send_turns(turn_index):
            return [send_turn(gateway, path, topic, turn_index) for path, topic in topics.items()]

        assert max(send_turns(0)) < 20
        assert min(send_turns(1)) > 60
        gateway.get("/unload")
        gateway.post("/upstream/a/tokenize", {"content": "a"})  # a load in which no conversation continues
        gateway.get("/unload")
        assert min(send_turns(2)) > 60


def test_saving_slots_of_hung_server_does_not_block_swap(tmp_path):
    models = {"a": build_llama_entry(get_smollm_path("q8_0")), "b": build_fake_model("b")}
    with run_gateway(tmp_path, {"models": models, "unloadTimeout": 1}) as gateway:
        gateway.post("/upstream/a/tokenize", {"content": "a"})
        find_llama_process(gateway).suspend()
        send_chats(gateway, "b")


def test_directory_is_served_with_no_declared_sizes(tmp_path):
    directory = tmp_path / "models"
    directory.mkdir()
    for name, weight_type in {"a": "q8_0", "b": "q8_0", "large": "f16"}.items():
        (directory / f"{name}.gguf").symlink_to(get_smollm_path(weight_type))
    with run_gateway(tmp_path, None, directory, "--budget", "850MiB", env={"CUDA_VISIBLE_DEVICES": ""}) as gateway:
        estimate_mib = get_size_mib(gateway, "large")
        send_chats(gateway, "a", "b", max_tokens=1)
        assert get_model_states(gateway) == {"a": "ready", "b": "ready", "large": "unloaded"}
        send_chats(gateway, "large", max_tokens=1)
        assert get_model_states(gateway) == {"a": "unloaded", "b": "unloaded", "large": "ready"}
        assert 0.9 < estimate_mib / (find_llama_process(gateway).memory_info().rss >> 20) < 1.1
