"""Authorization: API keys, the Host and Origin checks against cross-site requests, and CORS headers."""

import base64
import hmac
import ipaddress
import socket
from fnmatch import fnmatchcase
from functools import lru_cache
from urllib.parse import urlsplit

from aiohttp import web

from hotseat.config import ApiKeyPolicy, Config
from hotseat.gateway.errors import HttpError

# An attacker cannot resolve one of these names to this machine, which DNS rebinding requires.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".lan", ".home.arpa")
_TAILSCALE_SUFFIX = ".ts.net"  # safe as a Host, but not as an Origin: anyone can publish a page under it
_PRIVATE_NETWORKS = [
    ipaddress.ip_network(network)
    for network in (
        "0.0.0.0/32",
        "127.0.0.0/8",
        "10.0.0.0/8",
        "172.16.0.0/12",
        "192.168.0.0/16",
        "100.64.0.0/10",
        "::1",
        "fc00::/7",
    )
]
_APP_SCHEMES = {"app", "capacitor", "electron", "file", "tauri", "vscode-file", "vscode-webview"}
_HOST_NAME = socket.gethostname().lower()
_LOCAL_NAMES = {"localhost", "host.docker.internal", _HOST_NAME, _HOST_NAME.partition(".")[0], f"{_HOST_NAME}.local"}
_NO_KEY_POLICY = ApiKeyPolicy()
KEY_POLICY = web.RequestKey("key_policy", ApiKeyPolicy)


def get_key_policy(request: web.Request) -> ApiKeyPolicy:
    return request[KEY_POLICY]


def authorize_request(request: web.Request, config: Config, requires_key: bool) -> ApiKeyPolicy:
    """Return the policy of the request's key. Raise `HttpError` unless the request is authorized."""
    policy: ApiKeyPolicy | None = _NO_KEY_POLICY
    if config.api_keys:
        if not requires_key or request.method == "OPTIONS":
            return _NO_KEY_POLICY
        for key in _get_header_keys(request):
            if policy := _find_policy(key, config):
                return policy
        policy = _find_policy(_parse_basic_password(request.headers.get("Authorization", "")), config)
        # A browser adds cached Basic credentials to cross-site requests too, so the origin must still be checked.
    elif not _is_allowed_host(host := request.headers.get("Host", ""), config.allowed_hosts):
        remedy = "Add it to security.allowedHosts, or set apiKeys."
        raise HttpError(403, f"Requests for the host name {host!r} are not allowed. {remedy}", "host_not_allowed")
    if not policy:
        raise HttpError(401, "A valid API key is required. Send it as 'Authorization: Bearer KEY'.", "invalid_api_key")
    origin = _get_origin(request)
    if origin and not _is_allowed_origin(origin, request, config):
        remedy = "Add it to security.cors.allowedOrigins."
        raise HttpError(403, f"Requests from pages at {origin!r} are not allowed. {remedy}", "origin_not_allowed")
    return policy


def contains_api_key(header_value: str, config: Config) -> bool:
    """Return whether the header's value is one of the gateway's keys: bare, as a Bearer token or a Basic password."""
    candidates = (header_value.rpartition(" ")[2], _parse_basic_password(header_value))
    return any(_find_policy(candidate, config) for candidate in candidates)


def add_cors_headers(request: web.Request, response: web.StreamResponse, config: Config) -> None:
    origin, cors = request.headers.get("Origin"), config.cors
    if not origin:
        return
    response.headers.add("Vary", "Origin")
    is_allowed = _is_allowed_origin(origin, request, config)
    if not (is_allowed or (config.api_keys and not cors.allowed_origins)) or not origin.isascii():
        return
    headers = {
        "Allow-Origin": origin,
        "Allow-Credentials": "true" if is_allowed and cors.allows_credentials else "",
        "Expose-Headers": ", ".join(("X-Hotseat-Queued-Ms", "X-Hotseat-Loaded", *cors.exposed_headers)),
    }
    if request.method == "OPTIONS":
        headers |= {
            "Allow-Methods": ", ".join(cors.allowed_methods) or "GET, POST, PUT, PATCH, DELETE, OPTIONS",
            "Allow-Headers": ", ".join(cors.allowed_headers)
            or request.headers.get("Access-Control-Request-Headers", ""),
            "Allow-Private-Network": "true" if cors.allows_private_network else "",
            "Max-Age": str(600 if cors.max_age_s is None else cors.max_age_s),
        }
    response.headers.update({f"Access-Control-{name}": value for name, value in headers.items() if value})


def _get_header_keys(request: web.Request) -> tuple[str, str]:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")


def _parse_basic_password(header_value: str) -> str:
    scheme, _, token = header_value.partition(" ")
    try:
        return base64.b64decode(token).decode().partition(":")[2] if scheme.lower() == "basic" else ""
    except ValueError:
        return ""


def _find_policy(candidate: str, config: Config) -> ApiKeyPolicy | None:
    data = candidate.encode(errors="surrogateescape")
    matches = [policy for key, policy in config.key_policies.items() if hmac.compare_digest(data, key.encode())]
    return matches[0] if data and matches else None


def _get_origin(request: web.Request) -> str | None:
    """Return the origin of the page that sent the request, or None if no origin check applies."""
    headers = request.headers
    if "Origin" in headers or headers.get("Sec-Fetch-Site") != "cross-site":
        return headers.get("Origin")
    # Image loads and link navigations send no Origin, and a GET request can load or unload a model.
    if headers.get("Sec-Fetch-Dest") == "document" and request.path in ("/", "/ui", "/ui/"):
        return None
    return "/".join(headers.get("Referer", "null").split("/")[:3])


def _is_allowed_origin(origin: str, request: web.Request, config: Config) -> bool:
    origin = origin.lower()
    scheme, _, authority = origin.partition("://")
    name = _parse_host_name(authority)
    address = _parse_ip_address(name)
    return (
        scheme in _APP_SCHEMES
        or name == _parse_host_name(request.headers.get("Host", "")) != ""  # this machine, on any port
        or request.headers.get("Sec-Fetch-Site") == "same-origin"  # behind a proxy that rewrites Host
        or name in _LOCAL_NAMES
        or name.endswith(_PRIVATE_SUFFIXES)
        or (address is not None and any(address in network for network in _PRIVATE_NETWORKS))
        or name in config.allowed_hosts
        or any(fnmatchcase(origin, pattern.lower().rstrip("/")) for pattern in config.cors.allowed_origins)
    )


@lru_cache(maxsize=256)
def _is_allowed_host(host: str, allowed_hosts: tuple[str, ...]) -> bool:
    name = _parse_host_name(host)
    return (
        "." not in name
        or name in _LOCAL_NAMES
        or name.endswith((*_PRIVATE_SUFFIXES, _TAILSCALE_SUFFIX))
        or _parse_ip_address(name) is not None
        or any(fnmatchcase(name, _parse_host_name(pattern)) for pattern in allowed_hosts)
    )


def _parse_host_name(authority: str) -> str:
    try:
        return (urlsplit(f"//{authority}").hostname or "").rstrip(".")
    except ValueError:
        return "not.valid"


def _parse_ip_address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name)
    except ValueError:
        return None
