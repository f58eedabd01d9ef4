"""The entries of `apiKeys`: plain keys, and keys with a name, a priority and a list of models."""

import pytest

MODELS = "models: {chat: {cmd: 'run ${PORT}', aliases: [gpt]}}\n"


def test_entries_become_policies_and_their_keys_are_redacted(load_config):
    config = load_config(
        MODELS + "apiKeys: [plain-secret, {key: batch-secret, name: batch, priority: -5, models: [gpt]},"
        " {key: unnamed-secret}, {key: admin-secret, name: operator, admin: true}]"
    )
    assert {
        key: (policy.name, policy.is_restricted, policy.priority, policy.models)
        for key, policy in config.key_policies.items()
    } == {
        "plain-secret": ("key-1", False, None, None),
        "batch-secret": ("batch", True, -5, ("gpt",)),
        "unnamed-secret": ("key-3", True, None, None),
        "admin-secret": ("operator", False, None, None),
    }
    assert config.redact_secrets("Bearer batch-secret") == "Bearer ***"
    assert not config.warnings


def test_reordering_unnamed_keys_does_not_exchange_their_requests(load_config):
    first, second = (load_config(MODELS + f"apiKeys: [{{key: {a}}}, {{key: {b}}}]") for a, b in ("xy", "yx"))
    assert first.key_policies["x"].owner == second.key_policies["x"].owner != second.key_policies["y"].owner


def test_unknown_model_in_list_is_reported(load_config):
    [warning] = load_config(MODELS + "apiKeys: [{key: s3cret, name: batch, models: [chatt, 'gpt:latest']}]").warnings
    assert "'batch' lists 'chatt'" in warning and "Did you mean 'chat'?" in warning


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ("{name: batch}", "a key is empty"),
        ("{key: s3cret, model: [chat]}", "Did you mean 'models'?"),
        ("{key: s3cret, models: []}", "the list is empty"),
        ("{key: s3cret, models: }", "the list is empty"),
        ("{key: s3cret, priority: high}", "expected a whole number"),
        ("{key: s3cret, priority: 9999999999}", "must be at most"),
        ("{key: s3cret, admin: true, models: [chat]}", "Remove `models` or `admin`"),
        ("s3cret, {key: s3cret}", "repeats an earlier key"),
        ("{key: s3cret}, s3cret", "repeats an earlier key"),
    ],
)
def test_invalid_entry_is_rejected(get_config_error, entries, expected):
    message = get_config_error(MODELS + f"apiKeys: [{entries}]")
    assert expected in message and "s3cret" not in message
