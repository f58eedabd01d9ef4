"""Checks what the installed transformers library can load, from its source: importing it would take seconds."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hotseat.config import ConfigError

INSTALL_REMEDY = 'In a clone of hotseat, run `pip install ".[transformers]"`.'


def require_packages(*package_names: str) -> None:
    if missing_names := [name for name in package_names if not _find_package_directory(name)]:
        raise ConfigError(f"{missing_names[0].replace('_', '-')} is not installed. {INSTALL_REMEDY}")


def check_architecture(config: Mapping[str, Any]) -> None:
    """Raise `ConfigError` if the library has no implementation of the model whose config.json is `config`."""
    if not (known_names := _read_known_names()):
        return
    model_type, architectures = config.get("model_type"), config.get("architectures")
    architecture = str(architectures[0]) if isinstance(architectures, list) and architectures else None
    is_type_known = model_type is None or str(model_type) in known_names
    # Some such models declare the type `bert`, and would load as one with random weights.
    if config.get("auto_map") and not (is_type_known and architecture in known_names):
        raise ConfigError(
            "it needs the code in its repository (trust_remote_code), which hotseat does not run. "
            "Use a GGUF of the model, or configure a server for it."
        )
    if not is_type_known:
        raise ConfigError(
            f"the installed transformers does not know its model_type, {str(model_type)[:100]}. "
            "Upgrade transformers, or use a GGUF of the model."
        )


@cache
def _find_package_directory(package_name: str) -> Path | None:
    spec = find_spec(package_name)
    return Path(spec.origin).parent if spec and spec.origin else None


@cache
def _read_known_names() -> frozenset[str]:
    """Return the model types and class names in the library's tables, or none if they cannot be read."""
    with suppress(OSError):
        if directory := _find_package_directory("transformers"):
            sources = [
                (directory / f"models/auto/{name}.py").read_text() for name in ("modeling_auto", "auto_mappings")
            ]
            return frozenset(re.findall(r'"([\w.-]+)"', "".join(sources)))
    return frozenset()
