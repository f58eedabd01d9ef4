"""Encodings, line endings and YAML syntax of configuration files."""

import pytest

from hotseat.backends.server.engine_catalog import AdapterCatalog
from hotseat.config import ConfigError, ConfigSource

YAML = """\
base: &base
  ttl: 5
  cmd: |
    run --port ${PORT} \\
      -m '/mod\u00e8les/\u6a21\u578b ${MODEL_ID}.gguf'
models:
  3.10: *base
  no:
    ttl: 9
    <<: *base
    aliases: [1e3, 007, on]
  null: {<<: [{ttl: 1}, *base]}
  \u6a21\u578b: *base
groups:
  1: {members: [3.10, no], swap: off}
"""
ENCODERS = {
    "utf-8": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no trailing newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("encode_text", ENCODERS.values(), ids=ENCODERS)
def test_yaml_loads_in_any_encoding(load_config, encode_text):
    config = load_config(encode_text(YAML))
    assert {name: model.ttl_s for name, model in config.models.items()} == {
        "3.10": 5,
        "no": 9,
        "null": 1,
        "\u6a21\u578b": 5,
    }
    assert config.models["3.10"].server.argv == (
        "run",
        "--port",
        "${PORT}",
        "-m",
        "/mod\u00e8les/\u6a21\u578b 3.10.gguf",
    )
    assert config.models["no"].aliases == ("1e3", "007", "on")
    assert list(config.colocation_rules.get_compatible_sets("no", frozenset(["3.10", "null"]))) == [{"3.10"}]


@pytest.mark.parametrize("encode_text", ENCODERS.values(), ids=ENCODERS)
def test_ini_loads_in_any_encoding(load_config, encode_text):
    config = load_config(encode_text("[\u6a21\u578b (big)]\nmodel = /mod\u00e8les/a b.gguf\n"), "presets.ini")
    assert config.models["\u6a21\u578b (big)"].server.argv[1:3] == ("--model", "/mod\u00e8les/a b.gguf")


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("models:\n  a: {cmd: x}\n  'a': {cmd: y}", "config.yaml:3: duplicate 'a', first defined at"),
        ("models:\n\ta: {cmd: x}", "not tabs"),
        ('models:\n  a:\n    cmd: "C:\\Users\\me\\run.exe"', "Windows path in single quotes"),
        ("models: {a: *base}", "*base is undefined"),
        ("models: &m {a: *m}", "*m is undefined"),
        ("models: {}\n---\nmodels: {}", "several YAML documents"),
        ("budget:\u00a024G\nmodels: {}", "Line 1 contains a no-break space"),
        ("", "is empty"),
        ("- a\n- b", "expected keys and values"),
        ("# caf\u00e9\nmodels: {}".encode("cp1252"), "config.yaml:1: this is not UTF-8"),
        (b"GGUF\3\0\0\0", "Is it the configuration file?"),
        pytest.param(b"#" * (9 << 20), "is over 8 MiB", id="large"),
        pytest.param("a: " + "[" * 900, "nested too deeply", id="deep"),
    ],
)
def test_unreadable_file_error_names_cause(get_config_error, content, expected_message):
    assert expected_message in get_config_error(content)


def test_exponential_alias_expansion_is_rejected(get_config_error):
    anchors = [f"l{level}: &l{level} [{', '.join([f'*l{level - 1}'] * 10)}]" for level in range(1, 12)]
    assert "with its aliases expanded" in get_config_error("\n".join(["l0: &l0 x", *anchors]))


def test_missing_file_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match=r"missing\.yaml cannot be read: No such file"):
        ConfigSource(engines=AdapterCatalog(), config_path=tmp_path / "missing.yaml").load_config()
