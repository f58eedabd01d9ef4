"""Ollama's API, translated to requests for OpenAI-compatible model servers."""

from hotseat.gateway.ollama.routes import PATH_PREFIXES, add_routes, encode_error_line

__all__ = ["PATH_PREFIXES", "add_routes", "encode_error_line"]
