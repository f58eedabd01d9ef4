from textwrap import dedent

import pytest

from hotseat.backends.server.engine_catalog import AdapterCatalog
from hotseat.config import ConfigError, ConfigSource


@pytest.fixture
def load_config(tmp_path):
    """Return a function that loads a configuration from text or bytes. `options` are `ConfigSource` fields."""

    def load_config(content, file_name="config.yaml", **options):
        path = tmp_path / file_name
        path.write_bytes(dedent(content).encode() if isinstance(content, str) else content)
        return ConfigSource(engines=AdapterCatalog(), config_path=path, **options).load_config()

    return load_config


@pytest.fixture
def get_config_error(load_config):
    """Return a function that loads an invalid configuration and returns the error message."""

    def get_config_error(content, *arguments, **options):
        with pytest.raises(ConfigError) as error_info:
            load_config(content, *arguments, **options)
        return str(error_info.value)

    return get_config_error
