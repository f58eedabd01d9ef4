"""`hotseat serve`."""

from typing import TYPE_CHECKING

from hotseat.cli.serve_options import CONTEXT_SETTINGS, ServeOptions, accept_serve_options

if TYPE_CHECKING:
    from hotseat.download import DownloadPlan

__all__ = ["CONTEXT_SETTINGS", "serve_models"]


@accept_serve_options
def serve_models(options: ServeOptions) -> None:
    """Serve models over HTTP, and load each on demand.

    With no MODEL and no configuration, serve the models of Ollama, LM Studio, Hugging Face and llama.cpp.
    llama-server options, such as -ngl 99 or -c 4096, are passed to every GGUF model.
    """
    from msgspec.structs import replace

    from hotseat.gateway.server import GatewayOptions, run_server

    source = replace(options.source, download_plan=_download_plan)
    gateway_options = GatewayOptions(
        options.host,
        options.port,
        options.tls_files,
        options.should_watch_config,
        options.recording_path,
        options.path_prefix,
    )
    if options.ray_address is None:
        run_server(source, gateway_options)
    else:
        from hotseat.cluster.connection import connect_to_ray

        # First, because it reports a missing Ray installation, and the next module imports Ray.
        connect_to_ray(options.ray_address)
        from hotseat.cluster.supervisor import ClusterSupervisor

        run_server(source, gateway_options, ClusterSupervisor)


def _download_plan(plan: "DownloadPlan") -> None:
    from hotseat.cli.pull import download_with_progress  # it imports rich, which most start-ups do not need

    download_with_progress(plan)
