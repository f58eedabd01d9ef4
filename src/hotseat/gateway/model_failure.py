"""Why a model failed to load, or why its server died."""

import re

from msgspec import Struct

MAX_LOG_LINE_COUNT = 20
MAX_CAUSE_LENGTH = 500
# In order of precedence. The first match counts, because later errors are usually its consequences.
_CAUSE_PATTERNS = (
    re.compile(r"out of memory|failed to allocate|\b[A-Z]\w*(?:Error|Exception): "),
    re.compile(r"\b(?:error|fatal|failed|cannot|unable to|invalid|unknown|not found|no such)\b|assert", re.IGNORECASE),
)


class ModelFailure(Struct, frozen=True):
    """The field names are public in the feed."""

    summary: str
    cause: str  # the most relevant line of the backend's output
    detail: str


def build_model_failure(message: str, recent_output: bytes = b"") -> ModelFailure:
    """The later lines of `message` quote the backend's output. If it has none, `recent_output` is searched."""
    summary, *quoted_lines = message.splitlines() or [""]
    lines = quoted_lines or recent_output.decode(errors="replace").splitlines()[-MAX_LOG_LINE_COUNT:]
    matches = (line for pattern in _CAUSE_PATTERNS for line in lines if pattern.search(line))
    cause = next(matches, quoted_lines[-1] if quoted_lines else "")
    return ModelFailure(summary, cause.strip()[:MAX_CAUSE_LENGTH], message)
