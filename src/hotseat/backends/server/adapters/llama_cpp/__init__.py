"""The adapter for llama.cpp's llama-server."""

from hotseat.backends.server.adapters.llama_cpp.adapter import LlamaCppAdapter

__all__ = ["LlamaCppAdapter"]
