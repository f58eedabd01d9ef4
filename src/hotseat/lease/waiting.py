"""Blocking operations, written once as generators and run on either a thread or an asyncio task.

An operation receives `notify`, and passes it to whatever it waits for. It yields the maximum seconds to sleep until
`notify` is called (None: no limit), or an awaitable that a user's callback returned.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Generator
from contextlib import closing, suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import TIMEOUT_MAX

from hotseat.system.signals import wait_interruptibly

NotifyCallback = Callable[[object], None]
WaitSteps = Generator[float | Awaitable[object] | None, None, None]
WaitOperation = Callable[[NotifyCallback], WaitSteps]


def run_blocking(operation: WaitOperation) -> None:
    notifications: SimpleQueue[object] = SimpleQueue()
    with closing(operation(notifications.put)) as steps:
        for step in steps:
            if step is not None and inspect.isawaitable(step):
                raise TypeError(f"{step!r} cannot be awaited here. Use `async with` and `give_way_async()`.")
            wait_interruptibly(partial(_receive_notification, notifications), step and min(step, TIMEOUT_MAX))


def _receive_notification(notifications: SimpleQueue[object], timeout_s: float | None) -> bool:
    with suppress(Empty):
        notifications.get(timeout=timeout_s)
        return True
    return False


async def run_async(operation: WaitOperation) -> None:
    loop, notified = asyncio.get_running_loop(), asyncio.Event()
    with closing(operation(lambda _: call_on_loop(loop, notified.set))) as steps:
        for step in steps:
            if inspect.isawaitable(step):
                await step
                continue
            timer = None if step is None else loop.call_later(step, notified.set)
            try:
                await notified.wait()
            finally:
                if timer:
                    timer.cancel()
            notified.clear()


def run_callback(callback: Callable[..., object] | None, *args: object) -> WaitSteps:
    """Call a user's callback, if there is one, as a step of an operation."""
    if callback and inspect.isawaitable(result := callback(*args)):
        yield result


def call_on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: object) -> None:
    """Schedule `callback` from any thread. Do nothing if the loop is closed, since no task is left to notify."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *args)
