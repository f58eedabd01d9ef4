"""Builds the models of llama.cpp's router from a directory of GGUF files and a presets file."""

from collections.abc import Callable, Container, Iterable
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from hotseat.config.discovered_models import apply_discovered_settings, format_skipped_models
from hotseat.config.engine_support import EngineSupport
from hotseat.config.errors import ConfigError
from hotseat.config.router.flags import GATEWAY_FLAG_PREFIXES
from hotseat.config.router.ini import IniSetting, parse_ini, parse_value
from hotseat.config.router.options import LlamaArguments, LlamaOption, find_option, load_known_options
from hotseat.config.schema import Config, ModelConfig, ModelListing, ServerConfig
from hotseat.config.security_keys import describe_ignored_security_key
from hotseat.config.text import format_suggestion, list_directory, read_text, split_commas
from hotseat.discovery import DiscoveredModel, ModelFormat, ScanResult, scan_directory

DOWNLOAD_TIMEOUT_S = 6 * 3600

# Keys that the router itself interprets. They are not passed to llama-server.
_ROUTER_OPTIONS = {
    "load-on-startup": LlamaOption(("--load-on-startup",), (), takes_value=False),
    "stop-timeout": LlamaOption(("--stop-timeout",), (), takes_value=True),
    "dedup-cache-models": LlamaOption(("--dedup-cache-models",), (), takes_value=False),
}
_DOWNLOAD_FLAGS = {"--hf-repo", "--model-url", "--docker-repo"}
_MODEL_FLAGS = {"--model", *_DOWNLOAD_FLAGS}


def read_router_config(
    models_directory: Path | None, presets_path: Path | None, cli_arguments: LlamaArguments, engines: EngineSupport
) -> Config:
    """Return the router's models. `cli_arguments` override a model's section, which overrides `[*]`."""
    scan_result = ScanResult()
    if models_directory:
        list_directory(models_directory)  # an unreadable root is an error, and not a skipped model
        scan_result = scan_directory(models_directory.absolute())
    sections = parse_ini(read_text(presets_path), str(presets_path)) if presets_path else {}
    warnings: dict[str, str] = {}
    section_arguments = _convert_sections(sections, warnings)
    shared_arguments, cli_arguments = section_arguments.pop("*", {}), dict(cli_arguments)
    if repository_argument := cli_arguments.pop("--hf-repo", ()):
        section_arguments.setdefault(repository_argument[-1], {})

    models, preload = {}, []
    # A section with a model of its own does not rename a file's model.
    amending_names = {name for name, words in section_arguments.items() if words.keys().isdisjoint(_MODEL_FLAGS)}
    gguf_models = _name_gguf_models(scan_result.models, amending_names)
    ids_by_name = {name: name for name in (*gguf_models, *section_arguments)}
    for name in sorted(ids_by_name):
        arguments = shared_arguments
        if gguf_model := gguf_models.get(name):
            default_arguments = engines.build_default_arguments(gguf_model)
            arguments = default_arguments | shared_arguments | engines.build_file_arguments(gguf_model)
        arguments = arguments | section_arguments.get(name, {}) | cli_arguments
        if arguments.pop("--load-on-startup", ()):
            preload.append(name)
        if arguments.keys().isdisjoint(_MODEL_FLAGS):
            if "/" in name:  # a model in llama.cpp's download cache is named by its repository
                arguments["--hf-repo"] = ("--hf-repo", name)
            else:
                warnings[f"[{name}]"] = (
                    f"{presets_path}: [{name}] has no model. Add `model = FILE`, or give --models-dir."
                )
        models[name] = build_llama_model(name, arguments, engines.build_llama_server)
        for alias in models[name].aliases:
            if (owner_id := ids_by_name.setdefault(alias, name)) != name:
                raise ConfigError(
                    f"{presets_path}: [{name}] duplicate alias {alias!r}: {owner_id!r} has that name. Change it."
                )
    for name, gguf_model in gguf_models.items():
        free_aliases = tuple(alias for alias in gguf_model.aliases if alias not in ids_by_name)
        models[name] = apply_discovered_settings(models[name], replace(gguf_model, aliases=free_aliases))
    all_warnings = (*warnings.values(), *format_skipped_models(scan_result.skipped))
    return Config(models, preload=tuple(preload), warnings=all_warnings)


def _name_gguf_models(models: Iterable[DiscoveredModel], section_names: Container[str]) -> dict[str, DiscoveredModel]:
    """A section that has a model's alias, such as the name of its directory, gives the model that name."""
    return {
        next((name for name in (model.name, *model.aliases) if name in section_names), model.name): model
        for model in models
        if model.format is ModelFormat.GGUF
    }


def build_llama_model(
    name: str, arguments: LlamaArguments, build_server: Callable[[str, Iterable[str]], ServerConfig]
) -> ModelConfig:
    """Return the model `name`. `--alias`, `--tags` and `--stop-timeout` configure it; its server gets the rest."""
    arguments = dict(arguments)
    aliases, tags, stop_timeout = (arguments.pop(flag, ("",))[-1] for flag in ("--alias", "--tags", "--stop-timeout"))
    server = build_server(name, chain.from_iterable(arguments.values()))
    if stop_timeout:
        server = replace(server, unload_timeout_s=int(stop_timeout))
    if arguments.keys() & _DOWNLOAD_FLAGS:  # the first load downloads the weights
        server = replace(server, health_timeout_s=DOWNLOAD_TIMEOUT_S)
    other_names = tuple(alias for alias in split_commas(aliases) if alias != name)
    return ModelConfig(name, server, aliases=other_names, listing=ModelListing(tags=split_commas(tags)))


def _convert_sections(sections: dict[str, list[IniSetting]], warnings: dict[str, str]) -> dict[str, LlamaArguments]:
    """Convert each section's settings to arguments. Each ignored key is added to `warnings` once."""
    section_arguments: dict[str, LlamaArguments] = {name: {} for name in sections}
    for name, settings in sections.items():
        for key, text, location in settings:
            prefix = f"{location}: [{name}] {key}"
            if key in warnings:
                continue
            option = _ROUTER_OPTIONS.get(key) or find_option(key)
            is_ignored = not option or option.name.startswith(GATEWAY_FLAG_PREFIXES)
            if is_ignored and (problem := describe_ignored_security_key(key)):
                raise ConfigError(f"{prefix}: {problem}")
            if not option:
                known_keys = load_known_options() | _ROUTER_OPTIONS
                warnings[key] = f"{prefix}: unknown key, ignored.{format_suggestion(key, known_keys, cutoff=0)}"
            elif is_ignored:
                warnings[key] = f"{prefix}: has no effect on a model, and can be removed."
            else:
                try:
                    value = parse_value(text)
                    if key == "stop-timeout" and not (value.isascii() and value.isdigit() and len(value) < 10):
                        raise ValueError(f"expected a whole number of seconds, not {value!r}.")
                    section_arguments[name][option.name] = option.build_arguments(key, value)
                except ValueError as error:
                    raise ConfigError(f"{prefix}: {error}") from None
    return section_arguments
