"""`hotseat check`."""

import json
import shlex
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hotseat.cli.serve_options import CONTEXT_SETTINGS, ServeOptions, accept_serve_options

if TYPE_CHECKING:
    from hotseat.config import Config, ConfigSource

__all__ = ["CONTEXT_SETTINGS", "check_config"]

MAX_LISTED_SETS = 50


@accept_serve_options
def check_config(
    options: ServeOptions,
    as_json: Annotated[bool, typer.Option("--json", help="Print every resolved setting as JSON.")] = False,
) -> None:
    """Validate the arguments of `serve`, and show which models can run together. Starts and downloads nothing.

    A configuration file may also be given without --config.
    """
    from msgspec.structs import replace

    from hotseat.backends.server.planning import CapacityPlan
    from hotseat.config.export import export_config

    resolved = _promote_config_argument(options.source).load_config()
    plan = CapacityPlan(resolved)
    resolved = replace(resolved, warnings=(*resolved.warnings, *plan.list_warnings()))
    for warning in resolved.warnings:
        typer.echo(f"warning: {warning}", err=True)
    colocatable_sets = list(islice(plan.find_colocatable_sets(), MAX_LISTED_SETS))
    if as_json:
        typer.echo(json.dumps(export_config(resolved, colocatable_sets), indent=2))
        return
    unsized_ids = [model.id for model in resolved.models.values() if not plan.is_size_known(model)]
    colocation_lines = _format_colocation(resolved, colocatable_sets, unsized_ids)
    lines = [*resolved.store_reports, *_format_models(resolved), "", *colocation_lines, "The configuration is valid."]
    typer.echo("\n".join(lines))


def _promote_config_argument(source: "ConfigSource") -> "ConfigSource":
    """Treat the first argument as --config if it is a file that is not a model."""
    from msgspec.structs import replace

    from hotseat.config.discovered_models import CONFIG_FILE_SUFFIXES
    from hotseat.discovery.gguf_groups import is_gguf_file

    if source.model_arguments and not source.config_path:
        path = Path(source.model_arguments[0])
        if path.suffix.lower() in CONFIG_FILE_SUFFIXES or (path.exists() and not (path.is_dir() or is_gguf_file(path))):
            return replace(source, config_path=path, model_arguments=source.model_arguments[1:])
    return source


def _format_models(config: "Config") -> list[str]:
    from hotseat.units import format_size

    lines = []
    for model in config.models.values():
        notes = [format_size(model.memory_bytes)] if model.memory_bytes else []
        notes += [f"also {', '.join(model.aliases)}"] if model.aliases else []
        lines.append(f"{model.id} ({'; '.join(notes)})" if notes else model.id)
        lines.append(f"    {shlex.join(map(config.redact_secrets, model.bound_server.argv))}")
    for peer in config.peers.values():
        lines += f"{peer.id} (peer)", f"    {', '.join(peer.models)}"
    for selector in config.selectors.values():
        lines += f"{selector.id} ({selector.strategy} selector)", f"    {', '.join(selector.targets)}"
    return lines


def _format_colocation(config: "Config", colocatable_sets: list[list[str]], unsized_ids: list[str]) -> list[str]:
    from hotseat.units import format_budget

    lines = [] if config.budget is None else [f"Budget: {format_budget(config.budget)}"]
    if config.max_models and not config.colocation_rules and config.budget is None:
        lines.append(f"Any {config.max_models} can run together." if config.max_models > 1 else "One runs at a time.")
    else:
        is_complete = len(colocatable_sets) < MAX_LISTED_SETS
        if colocatable_sets:
            lines.append("Can run together:" if is_complete else "Can run together, among other sets:")
            lines += (f"    {' + '.join(members)}" for members in colocatable_sets)
        listed_ids = set(unsized_ids).union(*colocatable_sets)
        if is_complete and (solo_ids := [model_id for model_id in config.models if model_id not in listed_ids]):
            lines.append(f"One at a time: {', '.join(solo_ids)}")
    if unsized_ids:
        lines.append(f"Together as measured memory allows: {', '.join(unsized_ids)}")
    return lines
