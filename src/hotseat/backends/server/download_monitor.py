"""Detects that a starting server is downloading, from its output and from the files that it writes."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

MAX_DOWNLOAD_S = 24 * 3600  # bounds a download that restarts for ever

_MAX_REPORT_COUNT = 10_000
_MIN_GROWTH_BYTES = 1 << 16  # between two samples, for a file whose name does not mark it as a download
_PARTIAL_FILE_PATTERN = re.compile(r"\.(downloadInProgress|incomplete|part|partial|download|gguf|safetensors)$")
_LOG_SUFFIXES = (".log", ".txt", ".out", ".err", ".jsonl")
_DOWNLOAD_PATTERN = re.compile(r"download|fetching|pulling|\d ?[kMG]i?B/s", re.IGNORECASE)
_FAILURE_PATTERN = re.compile(r"\b(fail|error|retry)", re.IGNORECASE)
# The completed amount, such as 45%, 1.2 GiB or 3/8. Rates and clock times change even when a download has stalled.
_AMOUNT_PATTERN = re.compile(r"(?<![\d./])\d[\d.]*(?: ?%| ?(?:[kMG]i?B?|B|bytes)\b(?!/s)|/\d+(?![\d/]))", re.IGNORECASE)
# Without a terminal, container clients print nothing while a layer downloads. Their daemon detects a stall.
_PULL_START_PATTERN = re.compile(r"Pulling fs layer|^Copying blob ")
_PULL_END_PATTERN = re.compile(r"^Digest: sha256:|^Status: |^Writing manifest|\bPulled$")


class DownloadMonitor:
    def __init__(self) -> None:
        self._started_at_s = self._progressed_at_s = time.monotonic()
        self._is_pulling_image = False
        self._reports: set[tuple[str, ...]] = set()
        self._file_sizes: dict[str, int] = {}

    def get_seconds_without_progress(self) -> float:
        """Return the time since a download last progressed, or else since the start."""
        now_s = time.monotonic()
        progressed_at_s = now_s if self._is_pulling_image else self._progressed_at_s
        return now_s - min(progressed_at_s, self._started_at_s + MAX_DOWNLOAD_S)

    def inspect_line(self, line: str) -> None:
        if _PULL_START_PATTERN.search(line):
            self._is_pulling_image = True
        elif self._is_pulling_image and _PULL_END_PATTERN.search(line):
            self._is_pulling_image, self._progressed_at_s = False, time.monotonic()
        elif _DOWNLOAD_PATTERN.search(line) and not _FAILURE_PATTERN.search(line):
            # Only a report that is new counts. Its first words distinguish the files of one download.
            report = (*re.findall(r"[A-Za-z][\w.-]{3,}", line)[:4], *_AMOUNT_PATTERN.findall(line))
            if report not in self._reports:
                if len(self._reports) >= _MAX_REPORT_COUNT:
                    self._reports.clear()
                self._reports.add(report)
                self._progressed_at_s = time.monotonic()

    def inspect_files(self, processes: Iterable[psutil.Process]) -> None:
        """Blocking. llama-server and Hugging Face's client report no progress without a terminal."""
        previous_sizes, self._file_sizes = self._file_sizes, _measure_written_files(processes)
        for path, size_bytes in self._file_sizes.items():
            min_growth_bytes = 1 if _PARTIAL_FILE_PATTERN.search(path) else _MIN_GROWTH_BYTES
            if size_bytes - previous_sizes.get(path, 0) >= min_growth_bytes:
                self._progressed_at_s = time.monotonic()


def _measure_written_files(processes: Iterable[psutil.Process]) -> dict[str, int]:
    sizes = {}
    for process in processes:
        with suppress(psutil.Error, OSError):
            for file in process.open_files():
                if getattr(file, "mode", "w") != "r" and file.fd != 2 and not file.path.endswith(_LOG_SUFFIXES):
                    stat = Path(file.path).stat()
                    # A parallel download fills a sparse file whose size is already final.
                    sizes[file.path] = stat.st_size + 512 * getattr(stat, "st_blocks", 0)
    return sizes
