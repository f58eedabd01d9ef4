"""What the gateway needs in order to start a built-in server. It imports no inference library."""

from enum import StrEnum

API_KEY_VARIABLE = "HOTSEAT_BACKEND_API_KEY"
MODULE_NAME = "hotseat.model_servers"


class ServerKind(StrEnum):
    """The first argument of the command."""

    EMBEDDING = "embedding"
    RERANKING = "reranking"
    TRANSCRIPTION = "speech-to-text"
