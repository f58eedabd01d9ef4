"""The command-line interface."""

from hotseat.cli.app import main

__all__ = ["main"]
