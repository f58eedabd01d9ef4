"""Passes a generator's items from its job's thread to an asyncio task."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Self

from hotseat.core import LeaseRecord
from hotseat.errors import Closed
from hotseat.lease.waiting import call_on_loop

END_OF_STREAM = object()
DEFAULT_READ_TIMEOUT_S = 30.0
POLL_INTERVAL_S = 0.25


class StreamChannel:
    """The generator advances only when an item is requested, as it would if the consumer's task ran it."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()  # the consumer's
        self.has_produced_item = False
        self._items: asyncio.Queue[Any] = asyncio.Queue()
        self._demand: SimpleQueue[bool] = SimpleQueue()  # True: produce another item; False: stop

    def produce_items(self, source: Iterator[Any], read_timeout_s: float | None, lease: LeaseRecord) -> None:
        """Run `source` on the calling thread, until it ends or the channel is stopped.

        Raise `TimeoutError` if no item is requested for `read_timeout_s` and `lease` blocks other work.
        """
        try:
            for item in source:
                self.has_produced_item = True
                self.put_item(item)
                if not self._wait_for_demand(math.inf if read_timeout_s is None else read_timeout_s, lease):
                    raise Closed("The stream was stopped before its end, because its pool closed.")
        finally:
            if close := getattr(source, "close", None):
                close()

    def put_item(self, item: Any) -> None:
        call_on_loop(self.loop, self._items.put_nowait, item)

    def request_item(self) -> None:
        self._demand.put(True)

    async def receive_item(self) -> Any:
        return await self._items.get()

    def stop(self) -> None:
        self._demand.put(False)

    def _wait_for_demand(self, timeout_s: float, lease: LeaseRecord) -> bool:
        deadline_s = time.monotonic() + timeout_s
        while not self.loop.is_closed():
            with suppress(Empty):
                return self._demand.get(timeout=POLL_INTERVAL_S)
            if time.monotonic() >= deadline_s and (lease.is_blocking or lease.preemptor):
                raise TimeoutError(
                    f"The stream on {lease.spec.name} was stopped, because it was not read for {timeout_s:g} s and "
                    "other requests were waiting for its lease. Read it sooner, or increase `read_timeout`."
                )
        return False


class JobStream[T](AsyncIterator[T]):
    """The result of `stream`. Its job starts when the stream is awaited or its first item is requested.

    It is not an async generator, which after a `break` would keep the lease until the event loop finalized it.
    """

    def __init__(self, start_job: Callable[[StreamChannel], Awaitable[Future[Any]]]) -> None:
        self._start_job = start_job
        self._producer: tuple[StreamChannel, Future[Any]] | None = None
        self._is_closed = False
        self._prefetched_items: list[T] = []

    def __await__(self) -> Generator[Any, None, Self]:
        """Wait for the first item, so that an error before it is raised here and not during the iteration."""
        return self._prefetch_first_item().__await__()

    async def _prefetch_first_item(self) -> Self:
        if not self._producer:
            with suppress(StopAsyncIteration):
                self._prefetched_items.append(await anext(self))
        return self

    async def __anext__(self) -> T:
        if self._prefetched_items:
            return self._prefetched_items.pop()
        if self._is_closed:
            raise StopAsyncIteration
        try:
            if self._producer:
                channel, job = self._producer
                channel.request_item()
            else:
                channel = StreamChannel()
                job = await self._start_job(channel)
                self._producer = channel, job
                job.add_done_callback(lambda _: channel.put_item(END_OF_STREAM))
            item: T = await channel.receive_item()
            if item is END_OF_STREAM:
                await asyncio.wrap_future(job)
                raise StopAsyncIteration
            return item
        except BaseException:
            self._close()
            if self._producer:  # it may be computing an item that will not be read
                self._producer[1].cancel()
            raise

    async def aclose(self) -> None:
        self._close()

    def __del__(self) -> None:
        self._close()

    def _close(self) -> None:
        self._is_closed = True
        self._prefetched_items.clear()
        if self._producer:
            channel, job = self._producer
            channel.stop()
            if not channel.has_produced_item:
                job.cancel()
