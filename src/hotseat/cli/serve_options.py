"""The arguments that `hotseat serve` and `hotseat check` share."""

import inspect
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import typer
from typer import Argument, Option

from hotseat.errors import Error

if TYPE_CHECKING:
    from hotseat.config import ConfigSource

CONTEXT_SETTINGS = {"ignore_unknown_options": True}  # they are passed to llama-server
DEFAULT_HOST = "127.0.0.1"


class ServeOptions(NamedTuple):
    source: "ConfigSource"
    host: str
    port: int
    tls_files: tuple[Path, Path] | None
    should_watch_config: bool
    recording_path: Path | None
    path_prefix: str
    ray_address: str | None


def accept_serve_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's first parameter, a `ServeOptions`, by the parameters of `parse_serve_options`."""
    shared_parameters = inspect.signature(parse_serve_options).parameters
    parameters = [*shared_parameters.values(), *list(inspect.signature(command).parameters.values())[1:]]

    def run_command(**values: Any) -> None:
        shared_values = {name: values.pop(name) for name in shared_parameters}
        command(parse_serve_options(**shared_values), **values)

    run_command.__doc__ = command.__doc__
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run_command


def parse_serve_options(
    context: typer.Context,
    models: Annotated[
        list[str] | None, Argument(metavar="MODEL", help="GGUF files, directories or Hugging Face ids.")
    ] = None,
    config: Annotated[Path | None, Option(help="A llama-swap YAML file, or a llama.cpp presets file (.ini).")] = None,
    config_dir: Annotated[Path | None, Option(help="A directory of YAML files, merged in name order.")] = None,
    watch_config: Annotated[bool, Option("--watch-config", help="Reload when the files change.")] = False,
    budget: Annotated[str | None, Option(metavar="SIZE", help="Memory budget for models: a size, or auto.")] = None,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Default: 127.0.0.1:8080. ':PORT' means every interface.")
    ] = None,
    host: Annotated[str, Option(help="The host to listen on, instead of --listen.")] = DEFAULT_HOST,
    port: Annotated[int | None, Option(min=0, max=65535, help="The port to listen on, instead of --listen.")] = None,
    api_key: Annotated[list[str] | None, Option(metavar="KEY", help="Require an API key (comma-separated).")] = None,
    api_key_file: Annotated[
        typer.FileText | None, Option(envvar="LLAMA_ARG_API_KEY_FILE", help="A file with one API key per line.")
    ] = None,
    tls_cert_file: Annotated[
        Path | None, Option("--tls-cert-file", "--ssl-cert-file", help="Serve HTTPS with this certificate.")
    ] = None,
    tls_key_file: Annotated[
        Path | None, Option("--tls-key-file", "--ssl-key-file", help="The certificate's private key.")
    ] = None,
    models_dir: Annotated[Path | None, Option(help="A directory of GGUF models, as for llama.cpp's router.")] = None,
    models_preset: Annotated[Path | None, Option(help="A llama.cpp presets file.")] = None,
    models_max: Annotated[int | None, Option(min=0, help="Maximum number of loaded models; 0 for no limit.")] = None,
    models_autoload: Annotated[bool, Option(help="Load a model when it is requested.")] = True,
    api_prefix: Annotated[str, Option(metavar="PATH", help="Also serve every route under this path prefix.")] = "",
    record: Annotated[Path | None, Option(help="Record arrival and service times, for `hotseat simulate`.")] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the models on a Ray cluster: its head's HOST:PORT, or auto.")
    ] = None,
    allow_pull: Annotated[
        Literal["local", "all", "none"], Option(help="Which clients may download models through the gateway.")
    ] = "local",
) -> ServeOptions:
    from hotseat.backends.server.engine_catalog import AdapterCatalog
    from hotseat.config import ConfigSource
    from hotseat.config.router.flags import parse_llama_flags

    if bool(tls_cert_file) != bool(tls_key_file):
        raise Error("TLS requires both --tls-cert-file and --tls-key-file.")
    tls_files = (tls_cert_file, tls_key_file) if tls_cert_file and tls_key_file else None
    if listen:
        host, port = _parse_listen_address(listen)
    elif port is None:
        port = 8443 if tls_files else 8080

    # A regular file is read again at each reload, so that a key can be revoked. A pipe can be read only once.
    key_path = Path(api_key_file.name) if api_key_file and Path(api_key_file.name).is_file() else None
    api_keys = _collect_api_keys(api_key or [], None if key_path else api_key_file)
    own_flags = (flag for parameter in context.command.params for flag in parameter.opts)
    model_arguments, llama_arguments = parse_llama_flags(models or (), own_flags)
    source = ConfigSource(
        engines=AdapterCatalog(),
        config_path=config,
        config_directory=config_dir,
        model_arguments=tuple(model_arguments),
        llama_arguments=llama_arguments,
        models_directory=models_dir,
        presets_path=models_preset,
        max_models=models_max,
        autoload=models_autoload,
        budget=budget,
        pull_policy=allow_pull,
        api_keys=api_keys,
        api_key_path=key_path,
    )
    return ServeOptions(source, host, port, tls_files, watch_config, record, api_prefix.strip("/"), ray)


def _parse_listen_address(address: str) -> tuple[str, int]:
    host, colon, port = address.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise Error(f"--listen {address!r} has no valid port. Use HOST:PORT, such as 127.0.0.1:8080.")
    return host.strip("[]") if colon else DEFAULT_HOST, int(port)


def _collect_api_keys(option_values: list[str], key_file: Iterable[str] | None) -> tuple[str, ...]:
    """Return the keys from `--api-key`, LLAMA_API_KEY and `--api-key-file`."""
    from hotseat.config.source import parse_key_lines

    # Remove the variables, or every llama-server would inherit them and accept the gateway's keys.
    os.environ.pop("LLAMA_ARG_API_KEY_FILE", None)
    inline_keys = ",".join([*option_values, os.environ.pop("LLAMA_API_KEY", "")]).split(",")
    keys = (*filter(None, map(str.strip, inline_keys)), *parse_key_lines(key_file or ()))
    if (option_values or key_file) and not keys:
        raise Error("The API key is empty, which would disable authentication. Provide a key, or remove the option.")
    return keys
