"""API keys, and the Host and Origin checks that block cross-site requests."""

import socket

import pytest

from tests.support.gateway import build_fake_model, run_gateway

API_KEY = "sk-correct-horse"


@pytest.fixture(scope="module")
def open_gateway(tmp_path_factory):
    security = {"allowedHosts": ["llm.example.org"], "cors": {"allowedOrigins": ["https://*.friend.example"]}}
    with run_gateway(
        tmp_path_factory.mktemp("open"), {"models": {"a": build_fake_model("a")}, "security": security}
    ) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def secured_gateway(tmp_path_factory):
    config = {"models": {"a": build_fake_model("a")}, "apiKeys": [API_KEY]}
    with run_gateway(tmp_path_factory.mktemp("secured"), config, "--api-key", "sk-second,sk-third") as gateway:
        yield gateway


@pytest.mark.parametrize(
    "origin",
    [
        "http://localhost:3000",
        "http://[::1]:3000",
        "http://192.168.1.20:3000",
        "http://nas.local:3000",
        "vscode-webview://abc",
        "app://obsidian.md",
        "http://tauri.localhost",
        "https://chat.friend.example",
    ],
)
def test_local_and_configured_origins_are_allowed(open_gateway, origin):
    assert open_gateway.chat("a", {"Origin": origin}, stream=True).headers["Access-Control-Allow-Origin"] == origin
    preflight_headers = {"Origin": origin, "Access-Control-Request-Headers": "content-type, x-stainless-os"}
    preflight = open_gateway.client.options("/v1/chat/completions", headers=preflight_headers)
    assert preflight.status_code == 204
    assert preflight.headers["Access-Control-Allow-Headers"] == "content-type, x-stainless-os"


def test_origin_with_the_same_host_and_another_port_is_allowed(open_gateway):
    assert open_gateway.chat("a", {"Host": "box.x.ts.net:8080", "Origin": "http://box.x.ts.net:3000"}).is_success


@pytest.mark.parametrize(
    "origin",
    [
        "https://other.example",
        "null",
        "http://localhost.other.example",
        "http://203.0.113.5",
        "https://funnel.x.ts.net",
        "http://[",
    ],
)
def test_foreign_origins_are_rejected(open_gateway, origin):
    response = open_gateway.chat("a", {"Origin": origin})
    assert response.status_code == 403
    assert "security.cors.allowedOrigins" in response.text
    assert "Access-Control-Allow-Origin" not in response.headers


def test_cross_site_image_request_cannot_unload(open_gateway):
    image_headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"}
    assert open_gateway.get("/unload", headers=image_headers).status_code == 403
    assert (
        open_gateway.get("/running", headers=image_headers | {"Referer": "http://localhost:3000/page"}).status_code
        == 200
    )


@pytest.mark.parametrize(
    "host",
    [
        "localhost",
        "[::1]",
        "203.0.113.5",
        socket.gethostname(),
        "host.docker.internal",
        "box.tail1.ts.net",
        "llm.example.org",
    ],
)
def test_local_and_configured_hosts_are_allowed(open_gateway, host):
    assert open_gateway.get("/v1/models", headers={"Host": f"{host}:8080", "Origin": f"http://{host}:8080"}).is_success


@pytest.mark.parametrize("host", ["rebound.example", "127.0.0.1.rebound.example", "localhost.rebound.example:80"])
def test_unknown_hosts_are_rejected(open_gateway, host):
    response = open_gateway.get("/v1/models", headers={"Host": host})
    assert response.status_code == 403
    assert "security.allowedHosts" in response.text


def test_authorization_header_is_forwarded_when_no_keys_are_configured(open_gateway):
    assert (
        open_gateway.chat("a", {"Authorization": "Bearer mine"}).json()["received"]["headers"]["authorization"]
        == "Bearer mine"
    )


@pytest.mark.parametrize(
    "headers", [{}, {"Authorization": "Bearer wrong"}, {"Authorization": "Basic ?"}, {"x-api-key": "é".encode()}]
)
def test_every_route_except_health_requires_a_key(secured_gateway, headers):
    for path in (
        "/v1/models",
        "/running",
        "/logs",
        "/unload",
        "/upstream/a/",
        "/metrics",
        "/hotseat/requests",
        "/nothing",
    ):
        assert secured_gateway.get(path, headers=headers).status_code == 401
    assert secured_gateway.chat("a", headers).headers["WWW-Authenticate"].startswith("Basic")
    assert secured_gateway.get("/health", headers=headers).is_success


def test_valid_key_allows_any_origin_and_is_not_forwarded(secured_gateway):
    for headers in ({"Authorization": f"Bearer {API_KEY}"}, {"x-api-key": "sk-third"}):
        response = secured_gateway.chat("a", headers | {"Host": "llm.example.org", "Origin": "https://other.example"})
        assert response.headers["Access-Control-Allow-Origin"] == "https://other.example"
        assert "sk-" not in response.text
    assert "sk-" not in secured_gateway.read_output()


def test_basic_auth_does_not_authorize_a_foreign_origin(secured_gateway):
    assert secured_gateway.get("/running", auth=("anyone", API_KEY)).is_success
    assert (
        secured_gateway.get(
            "/running", auth=("anyone", API_KEY), headers={"Origin": "https://other.example"}
        ).status_code
        == 403
    )
