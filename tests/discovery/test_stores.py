"""The stores of other programs, which `hotseat serve` reads when it has no arguments."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hotseat.discovery import get_hub_cache_directory
from hotseat.errors import Error
from hotseat.formats.gguf import read_hyperparameters
from tests.support.gateway import run_gateway
from tests.support.gguf import get_smollm_path, needs_llama_server
from tests.support.model_stores import (
    CHAT_CONFIG,
    MODEL,
    PROJECTOR,
    build_store_environment,
    encode_gguf,
    write_files,
    write_hub_snapshot,
    write_ollama_model,
)

TRANSFORMERS_FILES = {"config.json": CHAT_CONFIG, "model.safetensors": b"", "tokenizer.json": b""}


def test_ollama_model_has_its_name_projector_and_parameters(tmp_path, load_config):
    parameters = json.dumps({"temperature": 0.5, "num_ctx": 512, "stop": ["a", "b"], "num_gpu": 1}).encode()
    paths = write_ollama_model(
        tmp_path / "ollama", "library/qwen3/8b", model=MODEL, projector=PROJECTOR, params=parameters
    )
    for manifest_name in ("library/qwen3/latest", "me/mine/v1", "../hf.co/org/repo/Q4_0"):
        write_ollama_model(tmp_path / "ollama", manifest_name, model=MODEL)
    config = load_config(llama_arguments={"--ctx-size": ("--ctx-size", "64")})
    assert set(config.models) == {"qwen3:8b", "qwen3:latest", "me/mine:v1", "hf.co/org/repo:Q4_0"}
    assert config.name_index["qwen3"].id == "qwen3:latest"
    assert " ".join(config.models["qwen3:8b"].server.argv[1:-6]) == (
        f"--model {paths['model']} --mmproj {paths['projector']} --temp 0.5 "
        "--reverse-prompt a --reverse-prompt b --ctx-size 64"
    )
    assert (config.store_reports[0], config.budget) == (f"Ollama: 4 models in {tmp_path}/ollama", "auto")
    assert set(load_config(tmp_path / "ollama").models) == set(config.models)


def test_damaged_ollama_model_costs_only_itself(tmp_path, load_config):
    store = tmp_path / "ollama"
    write_ollama_model(store, "library/intact/a", model=MODEL)
    write_ollama_model(store, "library/missing/a", model=encode_gguf(name="missing"))["model"].unlink()
    write_ollama_model(store, "library/short/a", model=MODEL + b"weights")["model"].write_bytes(MODEL)
    write_ollama_model(store, "library/parameters/a", model=MODEL, params=b"[")
    write_ollama_model(store, "library/cloud/a")
    write_ollama_model(store, "library/combined/a", model=encode_gguf("gemma3", vision__block_count=27))
    write_ollama_model(store, "library/latin\udce9/a", model=MODEL)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:../../outside"}
    manifests = {
        "cut/a": b'{"layers": [',
        "deep/a": b'{"a":' * 100_000,
        "digest/a": json.dumps({"layers": [layer]}).encode(),
    }
    write_files(store / "manifests/registry.ollama.ai/library", manifests)
    config = load_config()
    assert list(config.models) == ["intact:a"]
    for name in ("missing", "short", "parameters", "cloud", "combined", "cut", "deep", "digest", "latin"):
        assert any(warning.startswith(f"Cannot serve {name}") for warning in config.warnings), name


def test_hub_cache_yields_every_snapshot_and_refuses_other_kinds_by_name(tmp_path, load_config):
    cache = tmp_path / "hub"
    write_hub_snapshot(cache, "org/a-GGUF", {"a-Q8_0.gguf": MODEL, "a-UD-Q4_K_XL.gguf": b"replaced"}, commit="old")
    write_hub_snapshot(cache, "org/a-GGUF", {"UD/a-Q2_K.gguf": MODEL, "a-UD-Q4_K_XL.gguf": MODEL, "p.gguf": PROJECTOR})
    write_hub_snapshot(cache, "org/chat", TRANSFORMERS_FILES)
    write_hub_snapshot(cache, "org/only-tokenizer", {"config.json": CHAT_CONFIG, "tokenizer.json": b""})
    image_config = json.dumps({"architectures": ["ViTForImageClassification"]}).encode()
    write_hub_snapshot(cache, "org/images", TRANSFORMERS_FILES | {"config.json": image_config})
    config = load_config()
    assert set(config.models) == {"org/a-GGUF:Q8_0", "org/a-GGUF:Q4_K_XL", "org/a-GGUF:Q2_K", "org/chat"}
    assert config.name_index["hf.co/org/a-GGUF"].id == "org/a-GGUF:Q8_0"
    assert all("--mmproj" in model.server.argv for name, model in config.models.items() if "GGUF" in name)
    assert config.models["org/chat"].server.argv[1:3] == ("serve", "org/chat")
    assert [warning.partition(":")[0] for warning in config.warnings] == ["Cannot serve org/images"]
    # A cached model needs no request to the hub.
    assert load_config("org/a-GGUF:ud-q4_k_xl").name_index["org/a-GGUF:ud-q4_k_xl"].id == "org/a-GGUF:Q4_K_XL"


def test_incomplete_snapshot_is_reported(tmp_path, load_config):
    write_hub_snapshot(tmp_path / "hub", "org/weights", {"config.json": CHAT_CONFIG, "model.safetensors": b""})
    snapshot = write_hub_snapshot(tmp_path / "hub", "org/pruned", {"config.json": CHAT_CONFIG})
    (snapshot / "model.safetensors").symlink_to("../../blobs/deleted")
    pruned_warning, weights_warning, _ = load_config().warnings
    assert "broken links" in pruned_warning and "tokenizer is not downloaded" in weights_warning


@pytest.mark.parametrize("variable", ["HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"])
def test_hub_cache_directory_equals_the_librarys(tmp_path, monkeypatch, variable):
    monkeypatch.delenv("HF_HUB_CACHE")
    monkeypatch.setenv(variable, str(tmp_path))
    command = [sys.executable, "-c", "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)"]
    assert subprocess.check_output(command, text=True).strip() == str(get_hub_cache_directory())


def test_lm_studio_directories(tmp_path, load_config):
    files = {
        ".lmstudio-home-pointer": f"{tmp_path}/moved\n".encode(),
        "moved/settings.json": json.dumps({"downloadsFolder": f"{tmp_path}/disk"}).encode(),
        "disk/org/a-GGUF/a-Q4_K_M.gguf": MODEL,
        "disk/org/a-GGUF/a-Q8_0.gguf": MODEL,
        ".lmstudio/models/org/b/b.gguf": MODEL,
        ".lmstudio/settings.json": b"[]",
        ".cache/lm-studio/models/org/c/c.Q2_K.gguf": MODEL,
    }
    write_files(tmp_path, files)
    write_hub_snapshot(tmp_path / "hub", "org/a-GGUF", {"a-Q8_0.gguf": MODEL})
    assert sorted(load_config().models) == ["org/a-GGUF:Q4_K_M", "org/a-GGUF:Q8_0", "org/b:b", "org/c:Q2_K"]


def test_llama_cache_has_two_layouts(tmp_path, load_config):
    manifest = {"ggufFile": {"rfilename": "a.gguf"}, "mmprojFile": {"rfilename": "p.gguf"}}
    files = {
        "manifest=org=a=Q4_0.json": json.dumps(manifest).encode(),
        "org_a_a.gguf": MODEL,
        "org_a_p.gguf": PROJECTOR,
    }
    write_files(tmp_path / "llama", files)
    write_hub_snapshot(tmp_path / "llama", "org/b", {"b-Q8_0.gguf": MODEL})
    models = load_config().models
    assert {name: "--mmproj" in model.server.argv for name, model in models.items()} == {
        "org/a:Q4_0": True,
        "org/b:Q8_0": False,
    }


def test_stores_are_read_only_when_no_model_is_named_and_can_be_selected(tmp_path, load_config, monkeypatch):
    write_ollama_model(tmp_path / "ollama", "library/a/b", model=MODEL)
    write_files(tmp_path, {"named.gguf": MODEL, "llama/cached.gguf": MODEL, "config.yaml": b"models: {}"})
    assert list(load_config(tmp_path / "named.gguf").models) == ["named"]
    assert list(load_config(config_path=tmp_path / "config.yaml").models) == []
    monkeypatch.setenv("HOTSEAT_STORES", "llama.cpp")
    assert list(load_config().models) == ["cached"]
    monkeypatch.setenv("HOTSEAT_STORES", "olama")
    with pytest.raises(Error, match="unknown store 'olama'"):
        load_config()


def test_missing_engine_is_one_warning(tmp_path, load_config):
    write_files(tmp_path / "llama", {"a.gguf": MODEL, "b.gguf": MODEL})
    Path(shutil.which("llama-server")).unlink()
    warnings = load_config().warnings
    assert warnings[0].startswith("Cannot serve a, b: a GGUF model needs llama-server")
    assert "only reservations are served" in warnings[1]


def test_llama_server_flags_are_kept_for_later_pulls(load_config):
    (warning,) = load_config(llama_arguments={"--ctx-size": ("--ctx-size", "64")}).warnings
    assert warning.startswith("There are no models")


def test_header_with_sorted_keys_is_read(tmp_path):
    keys = {"block_count": 2, "tokenizer__ggml__merges": ["a b"] * 5000, "tokenizer__ggml__tokens": ["a"] * 6000}
    header = read_hyperparameters(write_files(tmp_path, {"blob": encode_gguf("bert", **keys)}) / "blob")
    assert (header["block_count"], header["vocab_size"]) == (2, 6000)


@needs_llama_server
def test_modelfile_settings_apply_to_requests(tmp_path):
    paths = write_ollama_model(
        tmp_path / "ollama",
        "library/counter/latest",
        model=MODEL,
        system=b"You count.",
        messages=b'[{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "Yes."}]',
        params=b'{"temperature": 0, "num_ctx": 512, "stop": [" 6", "END"]}',
    )
    paths["model"].unlink()
    paths["model"].symlink_to(get_smollm_path("q8_0"))
    with run_gateway(tmp_path, None, "-t", 1, env=build_store_environment(tmp_path)) as gateway:

        def render_prompt(*roles):
            messages = [{"role": role, "content": f"From {role}."} for role in roles]
            return gateway.post("/apply-template", {"model": "counter", "messages": messages}).json()["prompt"]

        default_prompt, custom_prompt = render_prompt("user"), render_prompt("system", "user")
        assert default_prompt.index("You count.") < default_prompt.index("Ready?") < default_prompt.index("From user.")
        assert "You count." not in custom_prompt and custom_prompt.index("From system.") < custom_prompt.index("Ready?")
        body = {
            "model": "counter",
            "prompt": "1, 2, 3, 4,",
            "raw": True,
            "stream": False,
            "options": {"num_predict": 16},
        }
        assert gateway.post("/api/generate", body).json()["response"] == " 5,"
        description = gateway.post("/api/show", {"model": "counter"}).json()
        assert (description["system"], description["details"]["family"]) == ("You count.", "llama")
        assert description["parameters"].splitlines() == ["temperature 0", "num_ctx 512", 'stop " 6"', 'stop "END"']
        assert f"Ollama: 1 model in {tmp_path}/ollama" in gateway.read_output()
        assert " budget: " in gateway.read_output()
