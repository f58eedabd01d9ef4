"""Redaction of the output that several processes write to one log."""

import asyncio

from hotseat.config import Config
from hotseat.gateway.log_store import LogStore


def test_secret_is_redacted_across_interleaved_replicas_and_a_reload():
    async def collect_history():
        logs = LogStore(Config(secrets=("sk-0123456789",)))
        logs.add_model_output("a", 1, b"key=sk-0123")
        logs.add_model_output("a", 2, b"[other]")
        logs.apply_config(Config())
        logs.add_model_output("a", 1, b"456789\n")
        return logs.get_history("a")

    assert asyncio.run(collect_history()) == b"key=[other]***\n"
