"""Recognizes a security setting in a key that would be ignored, which would leave the gateway unprotected."""

import re
from difflib import get_close_matches

_API_KEYS = "Set `apiKeys` at the top level of a YAML file, or pass --api-key. A peer's own key is its `apiKey`."
_TLS = "Pass --tls-cert-file and --tls-key-file."
_HOSTS = "Set `allowedHosts` under the top-level `security` of a YAML file."
_ORIGINS = "Set `allowedOrigins` under `security.cors` in a YAML file, or pass --cors-origins."
_SECURITY = "Set `security` at the top level of a YAML file, with `allowedHosts` or `cors` under it."

# By normalized name. A misspelling of one of these matches too.
_REMEDIES = {
    **dict.fromkeys(("apikey", "apikeys", "apikeyfile", "apitokens", "authtokens", "authkeys"), _API_KEYS),
    **dict.fromkeys(("authentication", "requiredapikeys", "accesskeys", "bearertokens"), _API_KEYS),
    **dict.fromkeys(("sslcertfile", "sslkeyfile", "tlscertfile", "tlskeyfile"), _TLS),
    **dict.fromkeys(("allowedorigins", "corsorigins"), _ORIGINS),
    "allowedhosts": _HOSTS,
    "security": _SECURITY,
}
# These are too short for approximate matching: `cores` is not a misspelling of `cors`.
_EXACT_REMEDIES = {"auth": _API_KEYS, "keys": _API_KEYS, "tls": _TLS, "ssl": _TLS, "cors": _ORIGINS}
_MIN_SIMILARITY = 0.82  # one transposition in `apiKey`
_MAX_KEY_LENGTH = 40


def describe_ignored_security_key(key: str) -> str | None:
    """Return the error message for ignoring `key`, or None if it does not resemble a security setting."""
    if len(key) > _MAX_KEY_LENGTH:
        return None
    # `security.allowedHosts` may be written as one key, and an INI key as an environment variable.
    name = re.sub(r"^(llama(arg)?|hotseat)", "", re.sub(r"[^a-z]", "", key.lower().rpartition(".")[2]))
    matches = get_close_matches(name, _REMEDIES, n=1, cutoff=_MIN_SIMILARITY)
    remedy = _REMEDIES[matches[0]] if matches else _EXACT_REMEDIES.get(name)
    return remedy and f"this looks like a security setting, but it would have no effect here. {remedy}"
