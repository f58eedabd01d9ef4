import subprocess
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotseat.backends.server.engine_catalog import AdapterCatalog
from hotseat.config import ConfigError, ConfigSource
from hotseat.config.router.flags import parse_llama_flags
from hotseat.config.router.ini import parse_ini
from hotseat.config.router.options import load_known_options, query_installed_options
from tests.support.gguf import needs_llama_server
from tests.support.model_stores import MODEL, PROJECTOR, write_files

INI_FILE_NAME = "presets.ini"


def get_server_arguments(model):
    """Return the server's arguments, without the alias, host and port that hotseat appends."""
    assert model.server.argv[-6:] == ("--alias", model.id, "--host", "127.0.0.1", "--port", "${PORT}")
    return list(model.server.argv[1:-6])


def test_section_overrides_shared_section_under_any_key_spelling(load_config):
    config = load_config(
        """
        version = 1
        [*]
        c = 1024 ; shared
        mmap = true
        jinja = on
        [org/Big @ 8k:ud-q4_k_xl]   # a cached model
        LLAMA_ARG_CTX_SIZE = 8192
        no-mmap = 1
        jinja = false
        mlock = false
        fa = on
        temp = 0.1
        temp = 0.6
        chat-template-kwargs = {"a": "b c"}
        alias = big, huge
        tags = chat
        stop-timeout = 3
        load-on-startup = true
        """,
        INI_FILE_NAME,
    )
    (model,) = config.models.values()
    assert model.id == "org/Big @ 8k:Q4_K_XL"
    assert get_server_arguments(model) == [
        *["--ctx-size", "8192", "--no-mmap", "--no-jinja", "--flash-attn", "on", "--temp", "0.6"],
        *["--chat-template-kwargs", '{"a": "b c"}', "--hf-repo", model.id],
    ]
    assert (model.aliases, model.listing.tags, model.server.unload_timeout_s) == (("big", "huge"), ("chat",), 3)
    assert (config.preload, config.max_models, config.colocation_rules, config.warnings) == ((model.id,), 4, None, ())


def test_command_line_overrides_section(load_config):
    command_line = "-c 64 one.gguf --no-mmap -m two.gguf --temp=0.5 --cors-origins https://a.example --cors-methods GET"
    model_arguments, llama_arguments = parse_llama_flags(command_line.split())
    config = load_config("[a]\nm = a\nctx-size = 1\nmmap = 1\nngl = 9", INI_FILE_NAME, llama_arguments=llama_arguments)
    assert model_arguments == ["one.gguf", "two.gguf"]
    assert (
        " ".join(get_server_arguments(config.models["a"]))
        == "--model a --ctx-size 64 --no-mmap --n-gpu-layers 9 --temp 0.5"
    )
    assert config.cors.allowed_origins == ("https://a.example",)
    assert [warning.split()[0] for warning in config.warnings] == ["--cors-methods"]
    assert (
        "--ctx-size has no effect"
        in load_config("models: {a: {cmd: 'a ${PORT}'}}", llama_arguments=llama_arguments).warnings[0]
    )
    assert list(
        ConfigSource(engines=AdapterCatalog(), llama_arguments=parse_llama_flags(["-hf", "org/name"])[1])
        .load_config()
        .models
    ) == ["org/name"]


@pytest.mark.parametrize(
    ("command_line", "cause"), [("-c", "a value"), ("-fa -c 1", "a value"), ("--ctx-sise 1", "ctx-size")]
)
def test_invalid_flag_is_rejected(command_line, cause):
    with pytest.raises(ConfigError, match=cause):
        parse_llama_flags(command_line.split())


def test_models_directory_is_merged_with_presets(tmp_path, load_config):
    write_files(tmp_path, dict.fromkeys(["notes.txt", "._a.gguf", "empty/readme.md"], b""))
    write_files(tmp_path, dict.fromkeys(["mmproj-a.gguf", "b/mmproj.gguf"], PROJECTOR))
    model_names = ["a.gguf", "b/mtp-b.gguf", "b/b-00002-of-00002.gguf", "b/b-00001-of-00002.gguf"]
    write_files(tmp_path, dict.fromkeys(model_names, MODEL))
    config = load_config("[a]\nngl = 9\n[c]\nm = c.gguf", INI_FILE_NAME, models_directory=tmp_path)
    assert {
        name: " ".join(get_server_arguments(model)).replace(f"{tmp_path}/", "") for name, model in config.models.items()
    } == {
        "a": "--model a.gguf --mmproj mmproj-a.gguf --n-gpu-layers 9",
        "b": "--model b/b-00001-of-00002.gguf --mmproj b/mmproj.gguf --model-draft b/mtp-b.gguf",
        "c": "--model c.gguf",
    }
    assert [model.port for model in config.models.values()] == [5800, 5801, 5802]


@pytest.mark.parametrize(
    ("options", "expected_limit"), [({"max_models": 1}, 1), ({"max_models": 0}, None), ({"budget": "1G"}, None)]
)
def test_max_models_option_and_default(tmp_path, options, expected_limit):
    assert (
        ConfigSource(engines=AdapterCatalog(), models_directory=tmp_path, **options).load_config().max_models
        == expected_limit
    )


@pytest.mark.parametrize(
    ("text", "expected_value"),
    [
        ('"/my models/a.gguf"', "/my models/a.gguf"),
        ("'a#1;2.gguf' ; a \"comment\"", "a#1;2.gguf"),
        (r'"\\host\new\"', "\\\\host\\new\\"),
        (r'"{\"a\": 1}"', '{"a": 1}'),
        ('{"a": "b"} # a comment', '{"a": "b"}'),
    ],
)
def test_enclosing_quotes_are_removed(load_config, text, expected_value):
    config = load_config(f'[a]\nm = {text}\nload-on-startup = "true"\nwrapper-note = "unclosed', INI_FILE_NAME)
    assert (get_server_arguments(config.models["a"]), config.preload) == (["--model", expected_value], ("a",))


@pytest.mark.parametrize("text", ['"a', '"a", "b"', "'a\"", "\u201ca\u201d"])
def test_ambiguous_quotes_are_rejected(get_config_error, text):
    assert "presets.ini:2: [a] m: the value starts with a quote" in get_config_error(f"[a]\nm = {text}", INI_FILE_NAME)


def test_unknown_and_gateway_keys_are_ignored_with_warnings(load_config):
    config = load_config("[a]\nm = a\nctx-sise = 1\nport = 1\n[b]\nm = b\nctx-sise = 2\n[c]", INI_FILE_NAME)
    assert get_server_arguments(config.models["a"]) == ["--model", "a"]
    unknown, gateway_flag, no_model = config.warnings
    assert unknown.endswith("presets.ini:3: [a] ctx-sise: unknown key, ignored. Did you mean 'ctx-size'?")
    assert "port: has no effect" in gateway_flag
    assert "[c] has no model" in no_model


def test_key_of_newer_llama_server_is_forwarded(tmp_path, load_config, monkeypatch):
    program = tmp_path / "llama-server"
    program.write_text("#!/bin/sh\necho '-w,    --warp N      how fast'\necho '--cloak, --no-cloak    whether'")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    config = load_config("[a]\nm = a\nw = 9\ncloak = off", INI_FILE_NAME)
    assert (get_server_arguments(config.models["a"]), config.warnings) == (
        ["--model", "a", "--warp", "9", "--no-cloak"],
        (),
    )


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("[a]\n--ctx-size 1", "presets.ini:2: expected `[model]` or `key = value`"),
        ("[a]\nm = a\n[a]\nm = b", "presets.ini:3: duplicate [a], first defined on line 1"),
        ("[a]\nmmap = perhaps", "[a] mmap: expected true or false"),
        ("[a]\nstop-timeout = 5s", "whole number of seconds"),
        ("[a]\nalias = b\n[b]", "duplicate alias 'b'"),
        ("[*]\nload-on-startup = 1\n[a]\n[b]", "Raise --models-max"),
    ],
)
def test_invalid_presets_file_is_rejected(get_config_error, content, expected_message):
    assert expected_message in get_config_error(content, INI_FILE_NAME, max_models=1)


@given(st.text("[]a:=;# \t\r\n*-"))
def test_any_text_parses_or_raises_config_error(text):
    with suppress(ConfigError):
        for settings in parse_ini(text, INI_FILE_NAME).values():
            assert all(key in text and value in text for key, value, _ in settings)


@needs_llama_server
def test_option_table_matches_installed_llama_server(load_config):
    known, installed = load_known_options(), query_installed_options("llama-server")
    common_keys = known.keys() & installed.keys()
    assert len(common_keys) > 200
    assert [key for key in common_keys if known[key].takes_value != installed[key].takes_value] == []
    model = load_config("[a]\nm = a\nngl = 0\nnkvo = 1\nfa = auto\nwarmup = 0\nembeddings = 1", INI_FILE_NAME).models[
        "a"
    ]
    assert subprocess.run([*model.bound_server.argv, "--version"], capture_output=True).returncode == 0
