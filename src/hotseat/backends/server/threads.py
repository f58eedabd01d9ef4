"""Runs blocking calls off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# The loop's default executor is small, and many servers may be waiting out their stop timeout at once.
_executor = ThreadPoolExecutor(1024, "hotseat-server")


def run_in_thread[T](function: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_executor, function, *arguments)
