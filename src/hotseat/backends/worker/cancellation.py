"""Forwards a job's cancellation to its worker, and kills a worker that ignores it."""

import threading
import time

from hotseat.backends.worker.rpc_client import RpcClient
from hotseat.lease.controller import LeaseController

POLL_INTERVAL_S = 0.05


class CancellationForwarder:
    """It acts from its construction until `close`. Time that the job spends paused does not count for `timeout_s`."""

    def __init__(self, lease: LeaseController, client: RpcClient, job_number: int, timeout_s: float | None) -> None:
        self._lease = lease
        self._client = client
        self._job_number = job_number
        self._timeout_s = timeout_s
        self._is_closed = False
        self._kill_lock = threading.Lock()
        lease.set_cancel_callback(self._forward_cancellation)

    def close(self) -> None:
        """Once this returns, the worker has either exited or will not be killed."""
        self._lease.set_cancel_callback(None)
        with self._kill_lock:
            self._is_closed = True

    def _forward_cancellation(self) -> None:
        self._client.signal_cancellation(self._job_number)
        if self._timeout_s is not None:
            threading.Thread(
                target=self._kill_after_timeout, args=(self._timeout_s,), name="hotseat-cancel", daemon=True
            ).start()

    def _kill_after_timeout(self, timeout_s: float) -> None:
        deadline_s = time.monotonic() + timeout_s
        while not self._is_closed and (self._lease.is_paused or time.monotonic() < deadline_s):
            is_paused = self._lease.is_paused
            time.sleep(POLL_INTERVAL_S)
            if is_paused:
                deadline_s = time.monotonic() + timeout_s
        with self._kill_lock:
            if not self._is_closed:
                self._client.kill(f"was killed for exceeding cancel_timeout={timeout_s:g} s")
