"""The parser for llama-swap's YAML format, extended with hotseat's keys."""
