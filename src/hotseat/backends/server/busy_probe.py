"""Holds a lease for a server that keeps working after its request has returned."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from hotseat.backends.server.supervisor import Supervisor
from hotseat.config import GatewayLimits
from hotseat.core import BackgroundWorkStarted, Replica, ReplicaBusy, ReplicaLost, Request, RequestSpec, RequestState
from hotseat.engine import Driver
from hotseat.errors import WorkerLost

log = logging.getLogger("hotseat")

_PROBE_INTERVAL_S = 0.2
_MAX_STALL_COUNT = 10  # how many times `limits.stall` the probe of a healthy server that was busy may keep failing


class BackgroundWorkTracker:
    """A failed probe means unknown, which holds the lease as busy does, for a time that `limits` bounds."""

    def __init__(
        self,
        driver: Driver,
        supervisor: Supervisor,
        start_task: Callable[[Coroutine[Any, Any, None]], object],
        release_request: Callable[[Request], None],
    ) -> None:
        self.limits = GatewayLimits()
        self._driver = driver
        self._supervisor = supervisor
        self._start_task = start_task
        self._release_request = release_request
        self._busy_replicas: set[Replica] = set()
        self._unprobeable_replicas: set[Replica] = set()  # a failed probe no longer delays their eviction
        self._models_with_finished_work: set[str] = set()

    def has_finished_work(self, model_id: str) -> bool:
        """Return whether the model has been seen busy and then idle."""
        return model_id in self._models_with_finished_work

    async def release_after_probe(self, request: Request, replica: Replica) -> None:
        """Release `request`. Unless the replica is idle, lease it first, so that it is never evictable in between."""
        try:
            self._unprobeable_replicas.discard(replica)
            is_busy = replica not in self._busy_replicas and await self._probe_replica(replica)
            if is_busy is not False and replica not in self._busy_replicas:  # a concurrent call may have added it
                self._driver.send(BackgroundWorkStarted(replica, self._track_work(replica, bool(is_busy))))
        finally:
            self._release_request(request)

    async def raise_if_busy(self, replica: Replica) -> None:
        """Probe once more before an eviction, since work can also be submitted directly to the server."""
        if replica.model.backend_config.busy_probe:
            is_busy = await self._probe_replica(replica)
            if is_busy or (is_busy is None and replica not in self._unprobeable_replicas):
                raise ReplicaBusy(self._track_work(replica, bool(is_busy)))

    def forget_replica(self, replica: Replica) -> None:
        self._unprobeable_replicas.discard(replica)

    async def _probe_replica(self, replica: Replica) -> bool | None:
        """Return whether it is busy, or None if that is unknown. A lost replica is never busy."""
        is_busy = None
        if not replica.is_lost:
            with suppress(TimeoutError):
                async with asyncio.timeout(self.limits.stall_timeout_s):
                    is_busy = await self._supervisor.is_busy(replica.id)
        if is_busy is not None:
            self._unprobeable_replicas.discard(replica)
        return False if replica.is_lost else is_busy

    def _track_work(self, replica: Replica, is_confirmed: bool) -> Request:
        request = Request(RequestSpec((replica.model.name,), label=f"{replica.model.name} at work"))
        self._busy_replicas.add(replica)
        self._start_task(self._release_when_idle(request, replica, is_confirmed))
        return request

    async def _release_when_idle(self, request: Request, replica: Replica, was_busy: bool) -> None:
        answered_at_s = time.monotonic()
        try:
            await asyncio.sleep(_PROBE_INTERVAL_S)
            while request.state is RequestState.GRANTED and not request.error:
                is_busy = await self._probe_replica(replica)
                if is_busy is False:
                    break
                if is_busy:
                    was_busy, answered_at_s = True, time.monotonic()
                elif await self._handle_failed_probe(request, replica, was_busy, time.monotonic() - answered_at_s):
                    return
                await asyncio.sleep(_PROBE_INTERVAL_S)
            if was_busy:
                self._models_with_finished_work.add(replica.model.name)
        finally:
            self._busy_replicas.discard(replica)
            self._release_request(request)

    async def _handle_failed_probe(self, request: Request, replica: Replica, was_busy: bool, failed_s: float) -> bool:
        """Return whether to release the lease, now that the probe has been failing for `failed_s`."""
        stall_s, name = self.limits.stall_timeout_s, replica.model.name
        max_failed_s = self.limits.silence_timeout_s or _MAX_STALL_COUNT * stall_s
        if failed_s < stall_s or not ((request.lease and request.lease.is_blocking) or failed_s >= max_failed_s):
            return False
        if not await self._supervisor.is_healthy(replica.id):
            message = f"Model {name!r} has failed its busy probe for {failed_s:.0f} s, and fails its health check."
            self._driver.send(ReplicaLost(replica, WorkerLost(message)))
            return True
        if was_busy and failed_s < max_failed_s:
            return False
        log.warning("%s: its busy probe has failed for %.0f s, so it counts as idle. Check `busy`", name, failed_s)
        self._unprobeable_replicas.add(replica)
        return True
