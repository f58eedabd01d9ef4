"""Combines configuration files and command-line options into one `Config`."""

import stat
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from hotseat.config.discovered_models import ModelCollector, PlanDownloader, format_skipped_models
from hotseat.config.engine_support import EngineSupport
from hotseat.config.errors import ConfigError
from hotseat.config.llama_swap.api_keys import build_default_policy
from hotseat.config.llama_swap.parser import read_llama_swap_config
from hotseat.config.name_index import build_name_index, map_names_to_ids, strip_default_tag
from hotseat.config.router.flags import GATEWAY_FLAG_PREFIXES
from hotseat.config.router.models import read_router_config
from hotseat.config.router.options import LLAMA_SERVER, LlamaArguments
from hotseat.config.schema import DEFAULT_START_PORT, Config, ModelConfig, PullPolicy
from hotseat.config.secrets import find_secrets
from hotseat.config.text import format_suggestion, list_directory, parse_size_with_unit, read_text, split_commas
from hotseat.units import Budget

ROUTER_DEFAULT_MAX_MODELS = 4


class ConfigSource(Struct, frozen=True, kw_only=True):
    """The command-line options that determine a configuration. Any of them may be combined."""

    engines: EngineSupport
    config_path: Path | None = None
    config_directory: Path | None = None
    model_arguments: tuple[str, ...] = ()
    llama_arguments: LlamaArguments = {}  # for every llama-server whose command hotseat generates
    models_directory: Path | None = None
    presets_path: Path | None = None
    max_models: int | None = None  # 0: no limit
    autoload: bool = True
    budget: str | None = None
    api_keys: tuple[str, ...] = ()
    api_key_path: Path | None = None  # a file with one key per line
    pull_policy: PullPolicy = "local"
    pulled_names: tuple[str, ...] = ()  # the Hugging Face models that were pulled through the running gateway
    download_plan: PlanDownloader | None = None  # None: a Hugging Face id is checked, but not downloaded

    @property
    def uses_stores(self) -> bool:
        """Whether no option names a model, so that the models in other programs' stores are served."""
        paths = (self.config_path, self.config_directory, self.models_directory, self.presets_path)
        return not (any(paths) or self.model_arguments or "--hf-repo" in self.llama_arguments)

    @property
    def watched_paths(self) -> tuple[Path, ...]:
        """The files and directories on which the configuration depends."""
        paths = (self.config_path, self.config_directory, self.models_directory, self.presets_path, self.api_key_path)
        return (*filter(None, paths), *self._list_model_directories())

    def load_config(self) -> Config:
        """Read every source again. This blocks, and may download models."""
        yaml_paths, presets_path = self._find_config_files()
        budget = _parse_budget_option(self.budget) if self.budget else None
        config = Config()
        if yaml_paths:
            has_limit = budget is not None or self.max_models is not None or bool(self.model_arguments)
            config = read_llama_swap_config(yaml_paths, self.engines, has_limit)
        forwarded_arguments = self._select_forwarded_arguments()
        router_config = read_router_config(self.models_directory, presets_path, forwarded_arguments, self.engines)
        collector = self.create_collector()
        collector.add_arguments(self.model_arguments, self.download_plan)
        if self.uses_stores:
            collector.add_stores()
        generated_models = [*router_config.models.values(), *collector.models.values()]

        if budget is None:
            budget = config.budget
        # As a drop-in replacement for llama-swap or the router, hotseat has no budget by default, like them.
        if budget is None and (self.model_arguments or not (yaml_paths or presets_path or self.models_directory)):
            budget = "auto"
        max_models = self.max_models
        if max_models is None and budget is None and not yaml_paths:
            max_models = ROUTER_DEFAULT_MAX_MODELS
        if max_models and len(router_config.preload) > max_models:
            raise ConfigError(
                f"{presets_path}: {len(router_config.preload)} models have load-on-startup, "
                f"but only {max_models} may be loaded. Raise --models-max."
            )
        _, cors_origins = self.llama_arguments.get("--cors-origins", ("", ""))
        config = replace(
            config,
            models=_merge_models(config, generated_models),
            budget=budget,
            max_models=max_models or None,
            preload=config.preload + router_config.preload,
            autoload=self.autoload,
            pull_policy=self.pull_policy,
            store_reports=tuple(collector.store_reports),
            cors=replace(config.cors, allowed_origins=config.cors.allowed_origins + split_commas(cors_origins)),
            api_keys=config.api_keys + self.api_keys + (_read_key_file(self.api_key_path) if self.api_key_path else ()),
        )
        config = self.add_pulled_models(replace(config, warnings=(*config.warnings, *router_config.warnings)))
        key_policies = {key: build_default_policy(key, index) for index, key in enumerate(config.api_keys)}
        config = replace(config, secrets=find_secrets(config), key_policies={**key_policies, **config.key_policies})
        warnings = [*config.warnings, *format_skipped_models(collector.skipped), *_find_warnings(config)]
        unused_flags = self._find_unused_flags(forwarded_arguments, generated_models)
        warnings += (f"{flag} has no effect here, and can be removed." for flag in unused_flags)
        return replace(config, warnings=tuple(map(config.redact_secrets, warnings)))

    def add_pulled_models(self, config: Config) -> Config:
        """Return `config` with the models of `pulled_names` and a new name index. No other source is read."""
        collector = self.create_collector()
        collector.add_pulled_models(self.pulled_names)
        models = dict(config.models)
        for model in collector.models.values():
            existing = models.pop(model.id, model)
            model = replace(existing, aliases=tuple(dict.fromkeys(existing.aliases + model.aliases)))
            models = _merge_models(replace(config, models=models), [model])
        config = replace(config, models=models, warnings=(*config.warnings, *format_skipped_models(collector.skipped)))
        return replace(config, name_index=build_name_index(config))

    def create_collector(self) -> ModelCollector:
        arguments = self._select_forwarded_arguments()
        return ModelCollector(self.engines, {flag: words for flag, words in arguments.items() if flag != "--hf-repo"})

    @property
    def _has_ini_config(self) -> bool:
        return self.config_path is not None and self.config_path.suffix.lower() == ".ini"

    def _list_model_directories(self) -> list[Path]:
        return [path for path in map(Path, self.model_arguments) if path.is_dir()]

    def _find_config_files(self) -> tuple[list[Path], Path | None]:
        """Return the YAML files in merge order, and the presets file."""
        is_ini = self._has_ini_config
        if is_ini and self.presets_path:
            raise ConfigError(f"{self.config_path} and {self.presets_path} are both presets files. Give only one.")
        yaml_paths = [self.config_path] if self.config_path and not is_ini else []
        if self.config_directory:
            explicit_paths = [path.absolute() for path in yaml_paths]
            yaml_paths += (
                path
                for path in list_directory(self.config_directory)
                if path.suffix.lower() in (".yaml", ".yml")
                and _may_be_file(path)
                and path.absolute() not in explicit_paths
            )
            if not yaml_paths:
                raise ConfigError(
                    f"{self.config_directory} contains no .yaml or .yml file. Add one, or check the path."
                )
        return yaml_paths, self.config_path if is_ini else self.presets_path

    def _select_forwarded_arguments(self) -> LlamaArguments:
        """Return the part of `llama_arguments` that each llama-server receives."""
        arguments = {
            flag: words for flag, words in self.llama_arguments.items() if not flag.startswith(GATEWAY_FLAG_PREFIXES)
        }
        is_router = self._has_ini_config or self.presets_path or self.models_directory
        if is_router or self.uses_stores or len(self.model_arguments) > 1 or self._list_model_directories():
            arguments.pop("--alias", None)  # an alias can name only one model
        return arguments

    def _find_unused_flags(self, forwarded_arguments: LlamaArguments, generated_models: list[ModelConfig]) -> list[str]:
        has_llama_server = any(model.server.argv[0] == LLAMA_SERVER for model in generated_models)
        may_forward = has_llama_server or self.uses_stores  # a model that is pulled later gets them
        used_flags = {"--cors-origins", *(forwarded_arguments if may_forward else ())}
        return [flag for flag in self.llama_arguments if flag not in used_flags]


def _may_be_file(path: Path) -> bool:
    """Unlike `Path.is_file`, return True for an inaccessible path: skipping it could silently drop its `apiKeys`."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def parse_key_lines(lines: Iterable[str]) -> tuple[str, ...]:
    """Return the keys of a key file. As in llama.cpp, a line that starts with `#` is a comment."""
    return tuple(key for key in map(str.strip, lines) if key and not key.startswith("#"))


def _read_key_file(path: Path) -> tuple[str, ...]:
    if not (keys := parse_key_lines(read_text(path).splitlines())):
        raise ConfigError(f"The API key file {path} is empty, which would disable authentication. Add a key to it.")
    return keys


def _parse_budget_option(text: str) -> Budget:
    try:
        if "=" in text:
            pairs = (part.partition("=") for part in text.split(","))
            return {device.strip(): parse_size_with_unit(size) for device, _, size in pairs}
        return "auto" if text.lower() == "auto" else parse_size_with_unit(text)
    except ValueError as error:
        raise ConfigError(f"--budget: {error}") from None


def _merge_models(config: Config, generated_models: list[ModelConfig]) -> dict[str, ModelConfig]:
    """Return `config.models` plus `generated_models`, which get the following ports, and lose aliases in use."""
    models = dict(config.models)
    ports = count(max((model.port + 1 for model in models.values() if model.port), default=DEFAULT_START_PORT))
    used_names = {*map_names_to_ids(models), *(model.id for model in generated_models)}
    used_names.update(name for peer in config.peers.values() for name in peer.models)
    for model in generated_models:
        if model.id in models:
            raise ConfigError(f"Two models would be named {model.id!r}. Rename or remove one.")
        aliases = tuple(alias for alias in model.aliases if alias not in used_names)
        used_names.update(aliases)
        models[model.id] = replace(model, port=model.port or next(ports), aliases=aliases)
    return models


def _find_warnings(config: Config) -> Iterator[str]:
    """Yield a warning for each setting that is valid but probably unintended."""
    if not (config.models or config.peers):
        yield (
            "There are no models, so only reservations are served. Run `hotseat pull OWNER/REPOSITORY`, "
            "name a GGUF file or a directory, or give --config FILE."
        )
    if config.budget is None and any(model.memory_bytes is not None for model in config.models.values()):
        yield "`memory` has no effect without a budget. Add `budget: auto`."
    pinned_names = {name for profile in config.profiles.values() for name in profile.pins}
    for policy in config.key_policies.values():
        for name in policy.models or ():
            if name not in pinned_names and strip_default_tag(name, config.name_index) not in config.name_index:
                hint = format_suggestion(name, config.name_index)
                yield f"apiKeys: the key {policy.name!r} lists {name!r}, but no model has that name.{hint}"
