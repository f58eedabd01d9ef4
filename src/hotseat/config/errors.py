"""The exception for an invalid configuration."""

from hotseat.errors import Error


class ConfigError(Error):
    """The configuration is invalid. The message names the file, the key and the remedy."""
