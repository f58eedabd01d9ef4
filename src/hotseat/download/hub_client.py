"""Requests to Hugging Face. Its client is imported on first use, because that takes longer than a start-up."""

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from typing import NamedTuple

from hotseat.errors import Error

METADATA_TIMEOUT_S = 30
_ACCESS_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class DownloadError(Error):
    """A model was refused, or its download failed. `status` is the HTTP status that describes the cause."""

    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


class HubRevision(NamedTuple):
    repository: str
    commit: str
    file_sizes: dict[str, int]  # in bytes, by path in the repository

    def get_file_url(self, file_name: str) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repository, file_name, revision=self.commit)


@contextmanager
def convert_hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # the hub's client raises its own errors, its HTTP library's, and OSError
        if getattr(getattr(error, "response", None), "status_code", None) in _ACCESS_STATUSES:
            raise DownloadError(
                f"{repository} was not found on Hugging Face, or access to it was denied. "
                "Check the id. For a private or gated model, run `hf auth login` first.",
                HTTPStatus.NOT_FOUND,
            ) from None
        cause = str(error).strip().split("\n")[0] or type(error).__name__
        message = f"The download of {repository} from Hugging Face failed: {cause}\nTry again; the download resumes."
        raise DownloadError(message, HTTPStatus.BAD_GATEWAY) from None


def fetch_revision(repository: str) -> HubRevision:
    """Return the file list of the repository's main branch."""
    from huggingface_hub import model_info

    info = model_info(repository, files_metadata=True, timeout=METADATA_TIMEOUT_S)
    file_sizes = {sibling.rfilename: sibling.size or 0 for sibling in info.siblings or ()}
    paths = [str(info.sha), *file_sizes]
    if any(part in ("", "..") or "\\" in part or ":" in part for path in paths for part in path.split("/")):
        raise DownloadError(f"{repository} lists a file name that is not a relative path.")
    return HubRevision(repository, str(info.sha), file_sizes)


def stream_file(url: str, start_offset: int = 0) -> Generator[bytes, None, None]:
    """Yield the file's content from `start_offset`."""
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if start_offset:
        headers["Range"] = f"bytes={start_offset}-"
    timeout_s = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, timeout=timeout_s, follow_redirects=True) as response:
        hf_raise_for_status(response)
        # A mirror may ignore the range.
        excess_bytes = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start_offset
        for chunk in response.iter_bytes():
            yield chunk[excess_bytes:]
            excess_bytes = max(0, excess_bytes - len(chunk))


def fetch_file_prefix(url: str, max_bytes: int) -> bytes:
    data = bytearray()
    with closing(stream_file(url)) as chunks:
        while len(data) < max_bytes and (chunk := next(chunks, None)) is not None:
            data += chunk
    return bytes(data[:max_bytes])
