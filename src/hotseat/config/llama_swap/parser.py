"""Parses the top-level keys of a llama-swap configuration."""

import re
from itertools import accumulate
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from hotseat.config.engine_support import EngineSupport
from hotseat.config.errors import ConfigError
from hotseat.config.llama_swap.aliases import check_aliases, read_peers, read_profiles, read_selectors
from hotseat.config.llama_swap.api_keys import read_api_keys
from hotseat.config.llama_swap.document import MAX_DEPTH, YamlMapping, read_documents
from hotseat.config.llama_swap.ignored_keys import reject_ignored_security_keys
from hotseat.config.llama_swap.model import normalize_device_name, read_models
from hotseat.config.llama_swap.routing import read_routing
from hotseat.config.llama_swap.section import ConfigSection, ParseContext
from hotseat.config.name_index import map_names_to_ids
from hotseat.config.schema import Config, CorsConfig, GatewayLimits, LogLevel, LogStreams
from hotseat.config.text import format_suggestion
from hotseat.units import Budget

# An escape, a character class or a parenthesis of a regular expression.
_PATTERN_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*+\]?|[()]", re.DOTALL)


def read_llama_swap_config(paths: list[Path], engines: EngineSupport, has_limit: bool) -> Config:
    """Merge and parse `paths`. `has_limit`: the command line sets a budget or a model count, so models may coexist."""
    context = ParseContext()
    root = ConfigSection(context, read_documents(paths), location=str(paths[0]), key_prefix="", macros={})
    config = _read_root(root, engines, has_limit)
    reject_ignored_security_keys(context.sections)
    return replace(config, warnings=context.collect_warnings())


def _read_root(root: ConfigSection, engines: EngineSupport, has_limit: bool) -> Config:
    root.define_macros()
    root.ignore_keys(
        "logRequests", "logTimeFormat", "metricsMaxInMemory", "captureBuffer", "store", "performance", "ui"
    )
    budget = _read_budget(root)
    models = read_models(root, engines)
    check_aliases(root, models)
    colocation_rules = read_routing(root, models, has_limit or budget is not None)
    security = root.get_section("security")
    api_keys, key_policies = read_api_keys(root)
    config = Config(
        models,
        read_peers(root, models),
        budget=budget,
        ram_budget_bytes=root.get_size("ram"),
        colocation_rules=colocation_rules,
        starvation_timeout_s=root.get_seconds("patience"),
        preload=_read_preload(root.get_section("hooks").get_section("on_startup"), map_names_to_ids(models)),
        api_keys=api_keys,
        key_policies=key_policies,
        allowed_hosts=security.get_strings("allowedHosts"),
        cors=_read_cors(security.get_section("cors")),
        limits=_read_limits(root.get_section("limits")),
        ignored_path_patterns=(
            _read_patterns(root.get_section("upstream"), "ignorePaths") or Config().ignored_path_patterns
        ),
        lists_aliases=root.get_boolean("includeAliasesInList"),
        log_level=_read_log_level(root),
        log_to_stdout=root.get_choice("logToStdout", get_args(LogStreams), "proxy"),
    )
    config = replace(config, selectors=read_selectors(root, config))
    return replace(config, profiles=read_profiles(root, config))


def _read_budget(root: ConfigSection) -> Budget | None:
    if isinstance(root.get_raw("budget"), YamlMapping):
        devices = root.get_section("budget")
        return {normalize_device_name(name): devices.get_size(name) or 0 for name in devices} or None
    return "auto" if root.get_string("budget").lower() == "auto" else root.get_size("budget")


def _read_preload(on_startup: ConfigSection, ids_by_name: dict[str, str]) -> tuple[str, ...]:
    names = [name.strip() for name in on_startup.get_strings("preload") if name.strip()]
    for name in names:
        if name not in ids_by_name:
            message = f"no model is named {name!r}, so it is skipped.{format_suggestion(name, ids_by_name)}"
            on_startup.add_warning("preload", message, topic=name)
    return tuple(dict.fromkeys(ids_by_name[name] for name in names if name in ids_by_name))


def _read_cors(cors: ConfigSection) -> CorsConfig:
    return CorsConfig(
        allowed_origins=cors.get_strings("allowedOrigins"),
        allows_credentials=cors.get_boolean("allowCredentials"),
        allowed_methods=cors.get_strings("allowedMethods"),
        allowed_headers=cors.get_strings("allowedHeaders"),
        exposed_headers=cors.get_strings("exposedHeaders"),
        max_age_s=cors.get_integer("maxAge") or None,
        allows_private_network=cors.get_boolean("allowPrivateNetwork"),
    )


def _read_limits(limits: ConfigSection) -> GatewayLimits:
    defaults = GatewayLimits()
    return GatewayLimits(
        max_body_bytes=limits.get_size("body") or defaults.max_body_bytes,
        max_buffered_bytes=limits.get_size("waitingBodies") or defaults.max_buffered_bytes,
        max_queue_length=limits.get_integer("queue", minimum=1) or defaults.max_queue_length,
        stall_timeout_s=limits.get_seconds("stall", minimum=0.001) or defaults.stall_timeout_s,
        silence_timeout_s=limits.get_seconds("silence") or None,
    )


def _read_patterns(section: ConfigSection, key: str) -> tuple[str, ...]:
    patterns = tuple(pattern.replace(r"\z", r"\Z") for pattern in section.get_strings(key))  # Go's end of text
    for pattern in patterns:
        depth_deltas = ((token == "(") - (token == ")") for token in _PATTERN_TOKEN.findall(pattern))
        if max(accumulate(depth_deltas), default=0) > MAX_DEPTH:  # `re` parses groups recursively
            raise section.build_error(key, f"groups are nested too deeply. The limit is {MAX_DEPTH} levels.")
        try:
            re.compile(pattern)
        except (re.error, OverflowError) as error:
            raise section.build_error(key, f"{pattern!r} is not a regular expression: {error}.") from None
    return patterns


def _read_log_level(root: ConfigSection) -> LogLevel:
    levels: tuple[LogLevel, ...] = get_args(LogLevel)
    try:
        return root.get_choice("logLevel", levels, "info")
    except ConfigError:
        root.add_warning("logLevel", "expected debug, info, warn or error. Using info.")
        return "info"
