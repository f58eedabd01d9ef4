"""Downloads the files of a plan, with resumption.

`hf_hub_download` discards a partial file when its process ends. So each blob is fetched here, and the library then
finds it in the cache and links it into the snapshot.
"""

import hashlib
import re
import shutil
import time
from collections.abc import Callable
from contextlib import closing
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from hotseat.discovery import get_hub_cache_directory
from hotseat.discovery.hub_cache import get_repository_directory
from hotseat.discovery.sentence_transformers_files import MODULES_FILE_NAME, get_absence_marker
from hotseat.download.hub_client import METADATA_TIMEOUT_S, DownloadError, HubRevision, convert_hub_errors, stream_file
from hotseat.download.planning import DownloadPlan, get_snapshot_directory
from hotseat.errors import Error
from hotseat.units import format_size

DISK_RESERVE_BYTES = 256 << 20
RETRY_DELAYS_S = (0, 1, 4)  # after consecutive attempts that received no data
_SHA256_LENGTH = 64

# Receives the completed and the total bytes. It may raise `Error` to cancel the download.
type ProgressCallback = Callable[[int, int], None]


class _RemoteBlob(NamedTuple):
    file_name: str
    url: str
    path: Path  # in the cache; its name is the content's hash
    size_bytes: int

    @property
    def partial_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}.hotseat.incomplete")

    def get_stored_bytes(self) -> int:
        if self.path.exists():
            return self.size_bytes
        return min(self.partial_path.stat().st_size, self.size_bytes) if self.partial_path.exists() else 0


def download_files(plan: DownloadPlan, report_progress: ProgressCallback) -> None:
    """Download what the cache lacks. Raise `DownloadError`, before any transfer if the disk is too small."""
    revision = plan.revision
    with convert_hub_errors(revision.repository):
        snapshot = get_snapshot_directory(revision)
        blobs = [_fetch_blob_metadata(revision, name) for name in plan.file_names if not (snapshot / name).exists()]
        _check_disk_space(plan, sum(blob.size_bytes - blob.get_stored_bytes() for blob in blobs))
        total_bytes = max(plan.total_bytes, sum(blob.size_bytes for blob in blobs))
        completed_bytes = total_bytes - sum(blob.size_bytes for blob in blobs)

        def report_file_progress(stored_bytes: int) -> None:
            report_progress(completed_bytes + stored_bytes, total_bytes)

        for blob in blobs:
            _download_file(revision, blob, report_file_progress)
            completed_bytes += blob.size_bytes
        if MODULES_FILE_NAME not in revision.file_sizes:
            (marker := get_absence_marker(snapshot)).parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        # transformers needs this to resolve the repository's id offline.
        reference_path = get_repository_directory(revision.repository) / "refs/main"
        reference_path.parent.mkdir(exist_ok=True)
        reference_path.write_text(revision.commit)
        report_progress(total_bytes, total_bytes)


def format_progress(name: str, completed_bytes: int, total_bytes: int) -> str:
    return f"downloading {name}: {format_size(completed_bytes)} of {format_size(total_bytes)}"


def _fetch_blob_metadata(revision: HubRevision, file_name: str) -> _RemoteBlob:
    from huggingface_hub import get_hf_file_metadata

    url = revision.get_file_url(file_name)
    metadata = get_hf_file_metadata(url, timeout=METADATA_TIMEOUT_S)
    if not re.fullmatch(r"[\w-]+", metadata.etag or ""):
        raise ValueError(f"the server sent no valid ETag for {file_name}")
    path = get_repository_directory(revision.repository) / "blobs" / str(metadata.etag)
    return _RemoteBlob(file_name, url, path, metadata.size or revision.file_sizes[file_name])


def _check_disk_space(plan: DownloadPlan, required_bytes: int) -> None:
    cache_directory = get_hub_cache_directory()
    existing_directory = next(path for path in (cache_directory, *cache_directory.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_directory).free
    if required_bytes and required_bytes + DISK_RESERVE_BYTES > free_bytes:
        raise DownloadError(
            f"{plan.model.name} needs {format_size(required_bytes)} of disk space, "
            f"and {format_size(DISK_RESERVE_BYTES)} must stay free, but {cache_directory} has "
            f"{format_size(free_bytes)}. Free some space, or set HF_HUB_CACHE.",
            HTTPStatus.INSUFFICIENT_STORAGE,
        )


def _download_file(revision: HubRevision, blob: _RemoteBlob, report_stored_bytes: Callable[[int], None]) -> None:
    from filelock import FileLock, Timeout
    from huggingface_hub import constants, hf_hub_download

    cache_directory = get_hub_cache_directory()
    if blob.size_bytes <= constants.MAX_HTTP_DOWNLOAD_SIZE:  # the hub serves larger files only through Xet
        blob.path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(cache_directory / ".locks" / blob.path.parent.parent.name / f"{blob.path.name}.lock")
        while not blob.path.exists():
            report_stored_bytes(blob.get_stored_bytes())
            try:
                with lock.acquire(timeout=1):
                    if not blob.path.exists():
                        _fetch_blob(blob, report_stored_bytes)
            except Timeout:
                continue  # another process is downloading the same blob
    hf_hub_download(revision.repository, blob.file_name, revision=revision.commit, cache_dir=cache_directory)


def _fetch_blob(blob: _RemoteBlob, report_stored_bytes: Callable[[int], None]) -> None:
    blob.partial_path.touch()
    delays_s = iter(RETRY_DELAYS_S)
    while (start_offset := blob.get_stored_bytes()) < blob.size_bytes:
        try:
            _append_remainder(blob, report_stored_bytes)
        except Error:
            raise
        except Exception:  # the errors of the hub's HTTP library have no other common base
            if blob.get_stored_bytes() > start_offset:
                delays_s = iter(RETRY_DELAYS_S)
            if (delay_s := next(delays_s, None)) is None:
                raise
            time.sleep(delay_s)
    if not _is_intact(blob):
        blob.partial_path.unlink()
        raise ValueError(f"{blob.file_name} does not match its checksum, and was discarded")
    blob.partial_path.replace(blob.path)


def _append_remainder(blob: _RemoteBlob, report_stored_bytes: Callable[[int], None]) -> None:
    with blob.partial_path.open("ab") as file, closing(stream_file(blob.url, file.tell())) as chunks:
        for chunk in chunks:
            file.write(chunk)
            if file.tell() > blob.size_bytes:
                return
            report_stored_bytes(file.tell())
        if file.tell() < blob.size_bytes:
            raise ValueError(f"{blob.file_name} ended after {file.tell()} of {blob.size_bytes} bytes")


def _is_intact(blob: _RemoteBlob) -> bool:
    if blob.partial_path.stat().st_size != blob.size_bytes:
        return False
    if len(blob.path.name) != _SHA256_LENGTH:  # a small file, which is named by its git object id
        return True
    with blob.partial_path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == blob.path.name
