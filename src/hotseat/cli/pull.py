"""`hotseat pull`."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from hotseat.cli.gateway_client import UrlOption, fetch_text
from hotseat.cli.load import run_operation
from hotseat.errors import Error

if TYPE_CHECKING:
    from hotseat.download import DownloadPlan


def pull_model(
    name: Annotated[str, typer.Argument(help="A Hugging Face id, such as owner/name-GGUF:Q4_K_M.")],
    url: UrlOption = None,
) -> None:
    """Download a model from Hugging Face. A running gateway downloads it, and serves it without a restart."""
    if url or os.environ.get("HOTSEAT_URL") or _is_default_gateway_running():
        print(f"{run_operation(url, 'pull', name)['model']} is served")
        return
    from hotseat.backends.server.engine_catalog import AdapterCatalog
    from hotseat.config.discovered_models import ModelCollector
    from hotseat.download import parse_pull_name

    plan = ModelCollector(AdapterCatalog(), {}).plan_servable_download(parse_pull_name(name))
    download_with_progress(plan)
    print(f"{plan.model.name} is downloaded. Run `hotseat serve` to serve it.")


def download_with_progress(plan: "DownloadPlan") -> None:
    from hotseat.cli.progress_bar import open_progress_bar
    from hotseat.download import download_files, format_progress

    with open_progress_bar() as update_progress:

        def report_progress(completed_bytes: int, total_bytes: int) -> None:
            reason = format_progress(plan.model.name, completed_bytes, total_bytes)
            update_progress(reason, completed_bytes / max(total_bytes, 1))

        download_files(plan, report_progress)


def _is_default_gateway_running() -> bool:
    from hotseat.client.address import GatewayUnreachable

    try:
        fetch_text(None, "pulls")
    except GatewayUnreachable:
        return False
    except Error as error:  # a gateway that requires a key, or another program on that port
        typer.echo(f"warning: downloading without the gateway. {error}", err=True)
        return False
    return True
