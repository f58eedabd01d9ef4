"""Turns model arguments, pulled models and the contents of other programs' stores into `ModelConfig`s."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from msgspec.structs import replace

from hotseat.config.engine_support import EngineSupport
from hotseat.config.errors import ConfigError
from hotseat.config.router.options import LlamaArguments
from hotseat.config.schema import ModelConfig
from hotseat.discovery import (
    DiscoveredModel,
    GgufFileScanner,
    HubReference,
    ModelStore,
    ScanResult,
    SkippedModel,
    find_cached_model,
    list_stores,
    scan_directory,
)
from hotseat.discovery.gguf_groups import is_gguf_file
from hotseat.download import DownloadError, DownloadPlan, plan_download
from hotseat.status import escape_control_characters

CONFIG_FILE_SUFFIXES = (".yaml", ".yml", ".ini")

type PlanDownloader = Callable[[DownloadPlan], None]


class ModelCollector:
    """Collects the models of one configuration. A model that cannot be served is listed in `skipped`."""

    def __init__(self, engines: EngineSupport, llama_arguments: LlamaArguments) -> None:
        self.models: dict[str, ModelConfig] = {}
        self.skipped: list[SkippedModel] = []
        self.store_reports: list[str] = []
        self._engines = engines
        self._llama_arguments = llama_arguments
        self._file_scanner = GgufFileScanner()

    def add_arguments(self, arguments: Iterable[str], download_plan: PlanDownloader | None) -> None:
        """Add files, directories and Hugging Face ids. Without `download_plan`, an id is only checked."""
        for argument in dict.fromkeys(arguments):
            for model in self._build_models(self._scan_argument(argument, download_plan)):
                if self.models.get(model.id, model).server != model.server:
                    raise ConfigError(f"Two models would be named {model.id!r}. Rename or remove one.")
                self._add_model(model)
        if self.skipped and not self.models:
            raise ConfigError("\n".join(format_skipped_models(self.skipped)))

    def add_stores(self) -> None:
        """Add the models of every store. Of two with the same name, the first is served."""
        for store in list_stores():
            models = self._build_models(self._scan_store(store))
            new_models = [model for model in models if model.id not in self.models]
            self.models.update((model.id, model) for model in new_models)
            count = f"{len(new_models) or 'no'} model{'s' * (len(new_models) != 1)}"
            self.store_reports.append(f"{store.program}: {count} in {store.directory}")

    def add_pulled_models(self, names: Iterable[str]) -> None:
        """Add Hugging Face models from the cache. A name is never taken as a path, since a client chose it."""
        for name in names:
            if (reference := HubReference.parse(name)) and (model := find_cached_model(reference)):
                for model_config in self._build_models(ScanResult([_add_alias(model, name)])):
                    self._add_model(model_config)
            else:
                self.skipped.append(SkippedModel(name, "its files in the Hugging Face cache are missing or unusable"))

    def build_model(self, model: DiscoveredModel) -> ModelConfig:
        """Raise `ConfigError` if no installed engine can serve the model."""
        return apply_discovered_settings(self._engines.build_model(model, self._llama_arguments), model)

    def plan_servable_download(self, reference: HubReference) -> DownloadPlan:
        """Raise `DownloadError` unless the model exists and an installed engine can serve it."""
        plan = plan_download(reference)
        try:
            self.build_model(plan.model)
        except ConfigError as error:
            raise DownloadError(f"Cannot serve {plan.model.name}: {error}") from None
        return plan

    def _add_model(self, model: ModelConfig) -> None:
        existing = self.models.get(model.id, model)
        self.models[model.id] = replace(existing, aliases=tuple(dict.fromkeys(existing.aliases + model.aliases)))

    def _build_models(self, result: ScanResult) -> list[ModelConfig]:
        self.skipped += result.skipped
        models = []
        for model in result.models:
            try:
                models.append(self.build_model(model))
            except ConfigError as error:
                self.skipped.append(SkippedModel(model.name, str(error)))
        return models

    def _scan_store(self, store: ModelStore) -> ScanResult:
        result = ScanResult()
        with result.skip_on_error(store.directory):
            if store.may_exist():
                return store.scan(store.directory)
        return result

    def _scan_argument(self, argument: str, download_plan: PlanDownloader | None) -> ScanResult:
        # Not `Path.resolve`: following a symbolic link would rename the model.
        path = Path(os.path.abspath(os.path.expanduser(argument)))  # noqa: PTH100, PTH111
        if path.suffix.lower() in CONFIG_FILE_SUFFIXES:
            raise ConfigError(f"{argument} is a configuration file, not a model. Write --config {argument}.")
        if path.is_file():
            if not is_gguf_file(path):
                raise ConfigError(f"{argument} is not a .gguf file. For a Hugging Face model, give its directory.")
            return self._file_scanner.scan_file(path)
        if path.is_dir():
            if (result := scan_directory(path)).models or result.skipped:
                return result
            raise ConfigError(f"{argument} contains no model: no GGUF file, and no config.json with weights.")
        reference = HubReference.parse(argument)
        if not reference or reference.repository.lower().endswith(".gguf"):
            raise ConfigError(
                f"{argument} is neither a file, a directory nor a Hugging Face id (owner/name). Check the spelling."
            )
        return ScanResult([_add_alias(self._fetch_hub_model(reference, download_plan), argument)])

    def _fetch_hub_model(self, reference: HubReference, download_plan: PlanDownloader | None) -> DiscoveredModel:
        if model := find_cached_model(reference):
            return model
        plan = self.plan_servable_download(reference)
        if not download_plan:
            return plan.model
        download_plan(plan)
        return find_cached_model(reference) or plan.model


def apply_discovered_settings(config: ModelConfig, model: DiscoveredModel) -> ModelConfig:
    """Return `config` with the settings of `model` that the gateway applies, whichever engine serves it."""
    filters = replace(config.filters, system_prompt=model.system_prompt, initial_messages=model.initial_messages)
    aliases = tuple(
        alias for alias in dict.fromkeys((*config.aliases, model.name, *model.aliases)) if alias != config.id
    )
    return replace(
        config, aliases=aliases, filters=filters, listing=replace(config.listing, parameters=model.parameters)
    )


def format_skipped_models(skipped_models: Iterable[SkippedModel]) -> list[str]:
    """Return one message for each distinct reason."""
    names_by_reason = defaultdict(list)
    for name, reason in skipped_models:
        names_by_reason[reason.rstrip(".")].append(name)
    return [
        escape_control_characters(f"Cannot serve {', '.join(names)}: {reason}.")
        for reason, names in names_by_reason.items()
    ]


def _add_alias(model: DiscoveredModel, alias: str) -> DiscoveredModel:
    return replace(model, aliases=(*model.aliases, alias))
