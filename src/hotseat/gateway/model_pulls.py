"""Downloads models for the gateway's clients, and adds each to the configuration."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future

from hotseat.discovery import HubReference, find_cached_model
from hotseat.download import DownloadError, download_files, format_progress, parse_pull_name
from hotseat.errors import Error
from hotseat.gateway.errors import HttpError
from hotseat.gateway.state import Gateway

log = logging.getLogger("hotseat")

MAX_PULLS = 16
PROGRESS_INTERVAL_S = 0.25


class ModelPull:
    """One pull, shared by all clients that request the same name. Its thread writes the progress fields."""

    task: asyncio.Task[None]

    def __init__(self, name: str) -> None:
        self.name = name
        self.stage = "queued"  # then "checking" and "downloading"
        self.completed_bytes = 0
        self.total_bytes = 0  # 0: not yet known
        self.client_count = 0
        self.is_cancelled = False

    def record_progress(self, completed_bytes: int, total_bytes: int) -> None:
        if self.is_cancelled:
            raise Error(f"The pull of {self.name} was cancelled.")
        self.stage, self.completed_bytes, self.total_bytes = "downloading", completed_bytes, total_bytes

    def build_event(self) -> dict[str, object]:
        """Return the progress. The keys are public."""
        event: dict[str, object] = {"model": self.name, "stage": self.stage, "reason": f"{self.name}: {self.stage}"}
        if self.total_bytes:
            event["reason"] = format_progress(self.name, self.completed_bytes, self.total_bytes)
            event["fraction"] = self.completed_bytes / self.total_bytes
        return event | {"completed_bytes": self.completed_bytes, "total_bytes": self.total_bytes}


class PullManager:
    """Runs one download at a time, so that each check of the free disk space accounts for the others."""

    def __init__(self, gateway: Gateway) -> None:
        self.pulls: dict[str, ModelPull] = {}
        self._gateway = gateway
        self._download_lock = asyncio.Lock()

    async def follow_pull(self, name: str) -> AsyncGenerator[ModelPull, None]:
        """Yield the pull periodically until the model is served. It is cancelled when its last client leaves."""
        pull = self.pulls.get(name) or self._start_pull(name)
        pull.client_count += 1
        try:
            while not (await asyncio.wait([pull.task], timeout=PROGRESS_INTERVAL_S))[0]:
                yield pull
            pull.task.result()
            yield pull
        except DownloadError as error:
            raise HttpError(error.status, str(error), "pull_failed") from None
        finally:
            pull.client_count -= 1
            if not pull.client_count:
                pull.is_cancelled = True
                del self.pulls[name]

    def _start_pull(self, name: str) -> ModelPull:
        self._gateway.check_not_shutting_down()
        try:
            reference = parse_pull_name(name)
        except DownloadError as error:
            raise HttpError(error.status, str(error), "pull_failed") from None
        if len(self.pulls) >= MAX_PULLS:
            raise HttpError(429, f"{MAX_PULLS} pulls are in progress. Retry when one has finished.", "too_many_pulls")
        pull = self.pulls[name] = ModelPull(name)
        pull.task = self._gateway.start_background_task(self._run_pull(pull, reference))
        pull.task.add_done_callback(_log_failure)
        return pull

    async def _run_pull(self, pull: ModelPull, reference: HubReference) -> None:
        collector = self._gateway.config_source.create_collector()

        def download_model() -> None:
            if not find_cached_model(reference):
                download_files(collector.plan_servable_download(reference), pull.record_progress)

        async with self._download_lock:
            if pull.is_cancelled:
                return
            pull.stage = "checking"
            log.info("pulling %s", pull.name)
            await _run_in_daemon_thread(download_model)
        await self._gateway.add_pulled_model(pull.name)
        log.info("pulled %s", pull.name)


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.warning("warning: %s", error)


async def _run_in_daemon_thread(function: Callable[[], None]) -> None:
    """An executor's thread would delay the process's exit until a stalled download timed out."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run_function() -> None:
        try:
            function()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=run_function, name="hotseat-pull", daemon=True).start()
    await asyncio.wrap_future(future)
