"""Decides which of a client's credentials may be forwarded upstream."""

import re

from hotseat.config import Config, ModelConfig, PeerConfig
from hotseat.gateway.auth import contains_api_key

_GATEWAY_KEY_HEADERS = ("authorization", "x-api-key")
# It also matches what SDKs and authenticating reverse proxies add, such as `api-key` and `Cf-Access-Jwt-Assertion`.
_CREDENTIAL_NAME = re.compile(r"auth|cookie|(api|access|subscription)[-_]?key|token(?!s)|secret|jwt|passw|credential")


def is_header_withheld(name: str, value: str, target: ModelConfig | PeerConfig, config: Config) -> bool:
    """Return whether the header, whose `name` is in lowercase, is a credential that `target` must not receive."""
    if isinstance(target, ModelConfig):
        return bool(config.api_keys) and name in _GATEWAY_KEY_HEADERS
    if name in target.forwarded_headers:
        return contains_api_key(value, config)
    return bool(_CREDENTIAL_NAME.search(name))


def filter_subprotocols(protocols: list[str], target: ModelConfig | PeerConfig) -> list[str]:
    """Remove the credentials for a peer: a browser cannot set a WebSocket's headers, so it sends a key this way."""
    if isinstance(target, ModelConfig) or "sec-websocket-protocol" in target.forwarded_headers:
        return protocols
    return [protocol for protocol in protocols if not _CREDENTIAL_NAME.search(protocol.lower())]
