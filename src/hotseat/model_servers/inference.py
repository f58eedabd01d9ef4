"""Runs a model's calls off the event loop, one at a time, so that its peak memory is that of one request."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

import torch


class InferenceThread:
    """A call whose client has disconnected stops at the next forward pass, since the gateway regards it as finished."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._cancellation = threading.Event()  # of the running call
        model.register_forward_pre_hook(self._raise_if_cancelled)

    async def run_call[T](self, function: Callable[..., T], *arguments: Any) -> T:
        cancellation = threading.Event()

        def call_function() -> T:
            self._cancellation = cancellation
            return function(*arguments)

        try:
            return await asyncio.wrap_future(self._executor.submit(call_function))
        finally:
            cancellation.set()

    def _raise_if_cancelled(self, _model: torch.nn.Module, _arguments: Any) -> None:
        if self._cancellation.is_set():
            raise CancelledError


class TokenCounter:
    """Counts the tokens that a sentence-transformers model reads, so that no input is tokenized twice."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.token_count = 0
        model.register_forward_pre_hook(self._count_batch)

    def _count_batch(self, _model: torch.nn.Module, arguments: Any) -> None:
        features = arguments[0]
        is_padded = "attention_mask" in features
        self.token_count += int(features["attention_mask"].sum() if is_padded else features["input_ids"].numel())
