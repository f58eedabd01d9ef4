"""Parses `apiKeys`. An entry is a plain key, or a mapping that names and restricts one."""

import hashlib

from hotseat.config.llama_swap.section import ConfigSection
from hotseat.config.schema import ApiKeyPolicy
from hotseat.config.text import format_suggestion

_FIELDS = ("key", "name", "priority", "models", "admin")
_MAX_PRIORITY = (1 << 31) - 1
_INVALID_KEY_MESSAGE = "a key is empty or contains a space. Give each entry one key."


def read_api_keys(root: ConfigSection) -> tuple[tuple[str, ...], dict[str, ApiKeyPolicy]]:
    """Return every key, and the policies of those that are not plain."""
    keys: list[str] = []
    policies: dict[str, ApiKeyPolicy] = {}
    for entry in root.get_items("apiKeys"):
        key = entry.get_string("key") if isinstance(entry, ConfigSection) else entry
        # An empty ${env.KEY} becomes a null, and skipping it would disable authentication.
        if not key or " " in key:
            raise root.build_error("apiKeys", _INVALID_KEY_MESSAGE)
        if key in policies or (isinstance(entry, ConfigSection) and key in keys):
            raise root.build_error("apiKeys", f"entry {len(keys) + 1} repeats an earlier key. List each key once.")
        keys.append(key)
        if isinstance(entry, ConfigSection):
            policies[key] = _read_policy(entry, key, len(keys) - 1)
    return tuple(keys), policies


def build_default_policy(key: str, index: int) -> ApiKeyPolicy:
    """Return the policy of the plain key at `index` of `Config.api_keys`."""
    return ApiKeyPolicy(f"key-{index + 1}", owner=hashlib.sha256(key.encode()).hexdigest())


def _read_policy(entry: ConfigSection, key: str, index: int) -> ApiKeyPolicy:
    # Ignoring a misspelt field would give the key more access than intended.
    if unknown_field := next((field for field in entry if field not in _FIELDS), None):
        raise entry.build_error(unknown_field, f"unknown setting.{format_suggestion(unknown_field, _FIELDS, 0)}")
    name, is_restricted, default = (
        entry.get_string("name"),
        not entry.get_boolean("admin"),
        build_default_policy(key, index),
    )
    priority = entry.get_integer("priority", minimum=-_MAX_PRIORITY)
    if priority is not None and priority > _MAX_PRIORITY:
        raise entry.build_error("priority", f"must be at most {_MAX_PRIORITY}, not {priority}.")
    models = entry.get_strings("models") if "models" in entry.mapping else None
    if models == ():
        raise entry.build_error("models", "the list is empty. Name a model, or remove `models` to allow all of them.")
    if models and not is_restricted:
        raise entry.build_error("models", "an admin key can use every model. Remove `models` or `admin`.")
    return ApiKeyPolicy(name or default.name, name or default.owner, is_restricted, priority, models)
