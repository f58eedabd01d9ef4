import pytest

from hotseat.backends.server.engine_catalog import AdapterCatalog
from hotseat.config import ConfigSource
from tests.support.model_stores import build_store_environment


@pytest.fixture
def load_config(tmp_path, tmp_path_factory, monkeypatch):
    """Return a function that loads a configuration, with `tmp_path` as the home directory and both engines on PATH."""
    bin_directory = tmp_path_factory.mktemp("bin")
    for program in ("llama-server", "transformers"):
        (bin_directory / program).touch(0o755)
    for name, value in (build_store_environment(tmp_path) | {"PATH": str(bin_directory)}).items():
        monkeypatch.setenv(name, value)

    def load_config(*arguments, **options):
        return ConfigSource(
            engines=AdapterCatalog(), model_arguments=tuple(map(str, arguments)), **options
        ).load_config()

    return load_config
