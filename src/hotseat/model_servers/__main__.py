"""Usage: python -m hotseat.model_servers KIND --model DIRECTORY --host HOST --port PORT"""

import argparse
import os

from hotseat.model_servers.command import API_KEY_VARIABLE, ServerKind
from hotseat.model_servers.http_server import ModelService, run_server


def load_service(kind: ServerKind, model_directory: str) -> ModelService:
    """Import only the libraries of `kind`: each takes seconds in a cold start."""
    if kind is ServerKind.EMBEDDING:
        from hotseat.model_servers.embedding import EmbeddingService

        return EmbeddingService(model_directory)
    if kind is ServerKind.RERANKING:
        from hotseat.model_servers.reranking import RerankingService

        return RerankingService(model_directory)
    from hotseat.model_servers.transcription import TranscriptionService

    return TranscriptionService(model_directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Serves one model to clients that send ${API_KEY_VARIABLE}.")
    parser.add_argument("kind", type=ServerKind, choices=list(ServerKind))
    parser.add_argument("--model", required=True)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    arguments = parser.parse_args()
    if not (api_key := os.environ.get(API_KEY_VARIABLE)):
        parser.error(f"{API_KEY_VARIABLE} is not set. Start this server with `hotseat serve {arguments.model}`.")
    run_server(load_service(arguments.kind, arguments.model), arguments.host, arguments.port, api_key)


if __name__ == "__main__":
    main()
