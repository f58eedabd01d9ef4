"""A security setting that would be ignored is an error. Other unknown keys are only warnings."""

import pytest

MODEL = "models:\n  a:\n    cmd: run ${PORT}\n"
PEER = "peers:\n  p:\n    proxy: http://127.0.0.1:1\n    models: [m]\n"


@pytest.mark.parametrize(
    ("text", "expected_remedy"),
    [
        *(
            (f"{key}: [s3cret]", "`apiKeys` at the top level")
            for key in ("apiKey", "apikeys", "api_keys", "API-KEY", "apiKyes", "aipKey", "auth", "authentication")
        ),
        ("apiKey:", "`apiKeys` at the top level"),
        ('apiKeys: ""', "a key is empty"),
        ("security: {apiKeys: [s3cret]}", "`apiKeys` at the top level"),
        ("server: {http: [{apiKeys: [s3cret]}]}", "`apiKeys` at the top level"),
        ("ui: {apiKeys: [s3cret]}", "`apiKeys` at the top level"),
        ("hooks: {apiKeys: [s3cret]}", "`apiKeys` at the top level"),
        (MODEL + "    apiKeys: [s3cret]", "`apiKeys` at the top level"),
        (PEER + "    api_key: s3cret", "its `apiKey`"),
        ("secuirty: {}", "Set `security`"),
        ("allowedHosts: [a]", "under the top-level `security`"),
        ("security.allowedHosts: [a]", "under the top-level `security`"),
        ("security: {allowedOrigins: [a]}", "under `security.cors`"),
        ("security: {cors: {alowCredentials: false}}", "Did you mean 'allowCredentials'?"),
        ("tlsCertFile: a.pem", "--tls-cert-file"),
    ],
)
def test_ignored_yaml_security_key_is_rejected(get_config_error, text, expected_remedy):
    message = get_config_error(text)
    assert "config.yaml:" in message and expected_remedy in message
    assert "s3cret" not in message


@pytest.mark.parametrize("key", ["api-key", "api_key", "apiKeys", "LLAMA_API_KEY", "api-key-file", "ssl-cert-file"])
@pytest.mark.parametrize("header", ["", "[*]\n", "[a]\n"])
def test_ini_security_key_is_rejected(get_config_error, header, key):
    message = get_config_error(f"{header}{key} = s3cret", "presets.ini")
    assert f"{key}: this looks like a security setting" in message
    assert "s3cret" not in message


def test_other_unknown_keys_and_used_anchors_are_accepted(load_config):
    config = load_config("""
        cores: 4
        hf_token: x
        macros: {api_key: value}
        api-key: &key s3cret
        x-peer: &peer {proxy: "http://127.0.0.1:1", apiKey: other-s3cret}
        apiKeys: [*key]
        peers: {p: {<<: *peer, models: [m]}}
        models:
          auth: {cmd: "run ${PORT}", metadata: {apiKey: none}, allowedModels: []}
    """)
    assert (config.api_keys, config.peers["p"].api_key, list(config.models)) == (("s3cret",), "other-s3cret", ["auth"])
    assert len(config.warnings) == 5
