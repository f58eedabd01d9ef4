"""Replaces secrets in text, in every form in which a program is likely to print them."""

import base64
import codecs
import html
import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
MIN_SUBSTRING_LENGTH = 8  # a shorter secret matches only as a whole word, or the key "a" would mask much of the text


def list_secret_forms(secrets: Iterable[str]) -> tuple[str, ...]:
    """Return the secrets and their encodings, longest first, so that one that contains another is redacted whole."""
    return _sort_longest_first(form for secret in secrets for form in _iterate_forms(secret))


def redact_text(text: str, secret_forms: Sequence[str]) -> str:
    for form in secret_forms:
        if form in text:
            pattern = re.escape(form)
            text = re.sub(
                pattern if len(form) >= MIN_SUBSTRING_LENGTH else rf"(?<![\w./-]){pattern}(?![\w./-])", MASK, text
            )
    return text


class SecretSet:
    """The forms of every secret that was ever added: a server may outlive the configuration that gave it a key."""

    def __init__(self) -> None:
        self.forms: tuple[str, ...] = ()
        self._sorted_forms: list[str] = []

    def add_forms(self, forms: Iterable[str]) -> None:
        self.forms = _sort_longest_first((*self.forms, *forms))
        self._sorted_forms = sorted(self.forms)

    def find_incomplete_start(self, text: str) -> int:
        """Return the index from which `text` may be part of a secret that continues after it, or else its length."""
        max_length = len(self.forms[0]) if self.forms else 0
        # Each line of a secret is a form of its own, so only the last line of `text` matters.
        for start in range(max(len(text) - max_length, text.rfind("\n") + 1), len(text)):
            suffix = text[start:]
            index = bisect_left(self._sorted_forms, suffix + "\0")
            if index < len(self._sorted_forms) and self._sorted_forms[index].startswith(suffix):
                # The end of a complete secret may also be the start of another, and must not be split off.
                matches = (text.find(form, max(0, start - len(form) + 1), start + len(form) - 1) for form in self.forms)
                return min((match for match in matches if match >= 0), default=start)
        return len(text)


class StreamRedactor:
    """Redacts output that arrives in arbitrary chunks. It withholds only what may be the start of a secret."""

    def __init__(self, secrets: SecretSet) -> None:
        self._secrets = secrets
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._pending_text = ""

    def redact_chunk(self, chunk: bytes) -> bytes:
        text = self._pending_text + self._decoder.decode(chunk)
        end = self._secrets.find_incomplete_start(text)
        self._pending_text = text[end:]
        return redact_text(text[:end], self._secrets.forms).encode(errors="surrogateescape")


def _sort_longest_first(forms: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(filter(None, forms)), key=lambda form: (-len(form), form)))


def _iterate_forms(secret: str) -> Iterator[str]:
    data = secret.encode(errors="surrogateescape")
    yield from (secret, unquote(secret), quote(data), quote(data, safe=""), quote_plus(data), html.escape(secret))
    yield from (repr(secret)[1:-1], repr(data)[2:-1], re.sub(r"([^\w@%+=:,./-])", r"\\\1", secret))
    yield from (secret.replace("'", escape) for escape in ("'\"'\"'", "'\\''"))
    for json_text in (json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]):
        yield from (json_text, json_text.replace("/", "\\/"))
    yield from (line for line in map(str.strip, secret.splitlines()) if len(line) >= MIN_SUBSTRING_LENGTH)
    if len(secret) >= MIN_SUBSTRING_LENGTH:
        yield base64.b64encode(data).decode()
        # Within longer data, such as Basic credentials, the encoding depends on the offset. Omit the edge characters.
        for offset in range(3):
            encoded = base64.b64encode(bytes(offset) + data).decode()
            yield encoded[(offset * 8 + 5) // 6 : (offset + len(data)) * 8 // 6]
