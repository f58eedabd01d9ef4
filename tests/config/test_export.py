import json

from hotseat.config.export import export_config


def test_export_redacts_secrets_in_keys_and_values(load_config):
    config = load_config("""
        apiKeys: [gateway-s3cret, id]
        peers:
          remote: {proxy: "http://127.0.0.1:1", models: [x], apiKey: peer-s3cret}
        models:
          a:
            cmd: run ${PORT} gateway-s3cret
            metadata: {gateway-s3cret: [peer-s3cret]}
    """)
    document = export_config(config, [["a", "gateway-s3cret"]])
    assert "s3cret" not in json.dumps(document)
    assert document.keys().isdisjoint({"api_keys", "secrets"})
    model = document["models"]["a"]
    assert (model["id"], model["argv"]) == ("a", ["run", "5800", "***"])  # a field name is never redacted
    assert model["listing"]["metadata"] == {"***": ["***"]}
