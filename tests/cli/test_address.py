"""The gateway address and the API key that the commands accept."""

import pytest

from hotseat.client.address import GatewayAddress
from hotseat.errors import Error


@pytest.mark.parametrize("url", ["ftp://host", "http://", "host:port", "http://[::1", "http://host/é"])
def test_invalid_url_is_rejected(url):
    with pytest.raises(Error, match="is not a gateway's address"):
        GatewayAddress.resolve(url)


def test_invalid_api_key_is_rejected_without_being_shown():
    with pytest.raises(Error, match="line break") as raised:
        GatewayAddress.resolve(api_key="secret\nmore")
    assert "secret" not in str(raised.value)


def test_openai_base_url_is_accepted():
    assert GatewayAddress.resolve("https://example.test/llm/v1/").url == "https://example.test/llm"
