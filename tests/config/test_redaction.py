"""Finding the secrets of a configuration, and redacting them in any encoding and across reads."""

import base64
import json
import shlex
from urllib.parse import quote, quote_plus

import pytest

from hotseat.config.redaction import SecretSet, StreamRedactor, list_secret_forms

SECRET = 'zebra\'s "h\u00f6rse" a/b+stapler'


def build_redactor(*secrets):
    secret_set = SecretSet()
    secret_set.add_forms(list_secret_forms(secrets))
    return StreamRedactor(secret_set)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--password", SECRET],
        [f"--api-key={SECRET}"],
        ["--api-key", f"first-key,{SECRET}"],
        ["-e", f"HF_TOKEN={SECRET}"],
        [f"--env=HF_TOKEN={SECRET}"],
        ["-H", f"X-Api-Key: {SECRET}"],
        ["--options", json.dumps({"secret": SECRET})],
        ["sh", "-c", f"exec server --secret {shlex.quote(SECRET)}; true"],
        ["ssh", "host", shlex.join(["sh", "-c", f"TOKEN={shlex.quote(SECRET)} server"])],
    ],
)
def test_secret_in_a_command_is_redacted_in_every_form(load_config, arguments):
    config = load_config(json.dumps({"models": {"a": {"cmd": f"run ${{PORT}} {shlex.join(arguments)}"}}}))
    forms = [encode(SECRET) for encode in (str, repr, json.dumps, quote, quote_plus, shlex.quote)]
    for text in (*forms, *config.models["a"].server.argv):
        redacted = config.redact_secrets(text)
        assert "zebra" not in redacted and "stapler" not in redacted, text
    assert config.redact_secrets("run server --port 5800") == "run server --port 5800"


@pytest.mark.parametrize("user", ["a", "ab", "abc"])
def test_secret_in_basic_credentials_is_redacted(user):
    encoded = base64.b64encode(f"{user}:{SECRET}".encode())
    redacted = build_redactor(SECRET).redact_chunk(encoded + b"\n")
    assert b"***" in redacted and len(redacted) < 16


@pytest.mark.parametrize("chunk_bytes", range(1, 40, 3))
def test_redaction_does_not_depend_on_read_boundaries(chunk_bytes):
    redactor = build_redactor(SECRET, "sk-prefixs", "sk-prefixs-and-more", "first line\nsecond line")
    data = f"a {SECRET} b sk-prefixs-and-more sk-prefixs sk-pre\n  second line\n".encode() + b"\xff\n"
    chunks = [data[offset : offset + chunk_bytes] for offset in range(0, len(data), chunk_bytes)]
    assert b"".join(map(redactor.redact_chunk, chunks)) == b"a *** b *** *** sk-pre\n  ***\n\xff\n"


def test_incomplete_line_is_not_delayed():
    assert build_redactor(SECRET).redact_chunk(b"loading...") == b"loading..."
