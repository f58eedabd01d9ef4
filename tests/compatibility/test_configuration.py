"""Configuration keys, and the field of `hotseat check --json` that each one sets."""

import json

import pytest

from tests.compatibility.harness import FIXTURE_DIRECTORY, GIB, MIB, assert_contains, run_batch, run_hotseat

EXPECTED_MODEL = {
    "id": "chat",
    "port": 7000,
    "argv": ["server", "--port", "7000", "--name", "chat", "from-environment"],
    "env": {"NAME": "value"},
    "stop_argv": ["stop", "${PID}"],
    "proxy": "http://127.0.0.1:7000/base",
    "check_endpoint": "/ready",
    "health_timeout_s": 33,
    "unload_timeout_s": 13,
    "sleep": [{"path": "/sleep", "method": "POST", "body": None}],
    "wake": [{"path": "/wake", "method": "PUT", "body": {"level": 1}}],
    "busy": {"path": "/status", "fields": ["jobs.running"]},
    "suspend": True,
    "save_slots": True,
    "memory_bytes": 18 * GIB,
    "ram_bytes": 2 * GIB,
    "devices": ["cuda:0", "cuda:1"],
    "span": 2,
    "max_seats": 3,
    "slots": 4,
    "priority": 9,
    "patience_s": 12,
    "ttl_s": 600,
    "evict_cost": 1,
    "aliases": ["assistant", "precise"],
    "use_model_name": "upstream-name",
    "filters": {"strip": ["top_k", "min_p"], "set": {"temperature": 0.5}, "set_by_id": {"precise": {"temperature": 0}}},
    "timeouts": {"connect_s": 14, "response_header_s": 15},
    "concurrency_limit": 8,
    "send_loading_state": False,
    "ignore_websockets": True,
    "listing": {
        "name": "Chat",
        "description": "A model",
        "unlisted": True,
        "metadata": {"license": "MIT"},
        "tags": [],
        "capabilities": {
            "inputs": ["text", "image"],
            "outputs": ["text"],
            "tools": True,
            "reranker": True,
            "context": 4096,
        },
    },
}
EXPECTED_CONFIG = {
    "models": {
        "chat": EXPECTED_MODEL,
        "comfyui": {"sleep": "comfyui", "busy": "comfyui"},
        "sglang": {"sleep": "sglang", "busy": {"path": "/busy"}, "check_endpoint": None},
        "vllm": {"sleep": "vllm", "busy": None, "ttl_s": 500, "unload_timeout_s": 4, "send_loading_state": True},
    },
    "peers": {
        "office": {
            "id": "office",
            "proxy": "https://llm.example.org",
            "models": ["large"],
            "api_key": "***",
            "filters": {"strip": ["seed"]},
            "timeouts": {"connect_s": 16, "response_header_s": 17},
        }
    },
    "selectors": {
        "any": {"id": "any", "strategy": "spillover", "spillover": 4, "listing": {"name": "Any"}},
        "first": {"strategy": "pin"},
        "loaded": {"strategy": "warm", "targets": ["chat", "vllm"]},
    },
    "profiles": {"away": {"description": "A profile", "pins": {"any": "chat", "office/large": None}}},
    "budget": {"cuda:0": 24 * GIB, "cuda:1": 12 * GIB},
    "ram_budget_bytes": 64 * GIB,
    "max_models": None,
    "patience_s": 11,
    "preload": ["chat"],
    "autoload": True,
    "allowed_hosts": ["llm.example.org"],
    "cors": {
        "allowed_origins": ["https://chat.example.org"],
        "allow_credentials": True,
        "allowed_methods": ["POST"],
        "allowed_headers": ["X-Request"],
        "exposed_headers": ["X-Response"],
        "max_age_s": 77,
        "allow_private_network": True,
    },
    "limits": {"body_bytes": 2 * MIB, "waiting_bytes": 3 * MIB, "queue": 5, "stall_s": 6, "silence_s": 7},
    "ignore_paths": ["^/static"],
    "list_aliases": True,
    "log_level": "debug",
    "log_to_stdout": "both",
    "warnings": ...,
    "together": ...,
}

MODELS = {name: {"cmd": "server ${PORT}"} for name in "abc"}
MATRIX = {"vars": {"v": "b"}, "evict_costs": {"a": 10}, "sets": {"base": "a", "pair": "+base & v"}}
MATRIX_RESULT = {"together": [["a", "b"]], "models": {"a": {"evict_cost": 10}}}
GROUPS = {"pair": {"members": ["a", "b"], "swap": False}}
COLOCATION_CASES = {
    "default": ({}, {"together": []}),
    "matrix": ({"matrix": MATRIX}, MATRIX_RESULT),
    "swap": ({"groups": GROUPS}, {"together": [["a", "b"]]}),
    "exclusive": ({"groups": {"one": {"members": ["a"], "exclusive": False}}}, {"together": [["a", "b"], ["a", "c"]]}),
    "persistent": ({"groups": {"one": {"members": ["a"], "persistent": True}}}, {"together": [["a", "b"], ["a", "c"]]}),
    "router_matrix": ({"routing": {"router": {"use": "matrix", "settings": {"matrix": MATRIX}}}}, MATRIX_RESULT),
    "router_group": (
        {"routing": {"router": {"use": "group", "settings": {"groups": GROUPS}}}},
        {"together": [["a", "b"]]},
    ),
    "scheduler": (
        {"routing": {"scheduler": {"use": "fifo", "settings": {"fifo": {"priority": {"a": 5}}}}}},
        {"models": {"a": {"priority": 5}}},
    ),
}


@pytest.fixture(scope="module")
def check_results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("configuration")
    arguments = {"all_keys": ["--config", FIXTURE_DIRECTORY / "config.yaml"]}
    for name, (settings, _) in COLOCATION_CASES.items():
        (directory / f"{name}.yaml").write_text(json.dumps({"models": MODELS, **settings}))
        arguments[name] = [directory / f"{name}.yaml"]
    presets = (
        "[*]\nc = 8192\n[coder]\nmodel = coder.gguf\nalias = assistant\nload-on-startup = true\nstop-timeout = 3\n"
    )
    (directory / "presets.ini").write_text(presets)
    arguments["presets"] = ["--models-preset", directory / "presets.ini", "--models-max", "2", "-budget", "auto"]
    command_lines = [["check", "--json", *each] for each in arguments.values()]
    outputs = run_batch(command_lines, COMPATIBILITY_ARGUMENT="from-environment")
    return dict(zip(arguments, map(json.loads, outputs), strict=True))


def test_keys_and_json_fields(check_results):
    assert_contains(check_results["all_keys"], EXPECTED_CONFIG)


@pytest.mark.parametrize("name", COLOCATION_CASES)
def test_colocation_keys(check_results, name):
    result = check_results[name]
    assert_contains(result | {"together": sorted(map(sorted, result["together"]))}, COLOCATION_CASES[name][1])


def test_preset_keys(check_results):
    model = {"aliases": ["assistant"], "unload_timeout_s": 3}
    expected = {"models": {"coder": model}, "preload": ["coder"], "max_models": 2, "budget": "auto"}
    assert_contains(check_results["presets"], expected)
    assert {"8192", "coder.gguf"} <= set(check_results["presets"]["models"]["coder"]["argv"])


def test_invalid_file_exits_with_code_1(tmp_path):
    (tmp_path / "config.yaml").write_text("models: {chat: {}}")
    result = run_hotseat("check", "--config", tmp_path / "config.yaml")
    assert result.returncode == 1 and "cmd" in result.stderr
