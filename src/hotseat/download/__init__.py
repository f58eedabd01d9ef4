"""Downloads models from Hugging Face into its cache."""

from hotseat.download.hub_client import DownloadError
from hotseat.download.planning import DownloadPlan, parse_pull_name, plan_download
from hotseat.download.transfer import download_files, format_progress

__all__ = ["DownloadError", "DownloadPlan", "download_files", "format_progress", "parse_pull_name", "plan_download"]
