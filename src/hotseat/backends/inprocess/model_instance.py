"""One replica's Python object, moved between tiers by the user's functions or by a `WeightOffloader`."""

from __future__ import annotations

import gc
import time
import traceback
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from hotseat.backends.inprocess.model_source import ModelSource
from hotseat.errors import OutOfMemory
from hotseat.system.torch_runtime import free_cached_memory, is_out_of_memory
from hotseat.weights import is_torch_model

if TYPE_CHECKING:
    from hotseat.weights.offloader import WeightOffloader

# A full garbage collection can take this long. A model that loaded faster holds too little memory to justify one.
MIN_LOAD_S_FOR_GC = 0.2


class ModelInstance:
    """The object in one replica.

    `register_weights` creates the offloader for a loaded torch model that has no `offload` function, or declines.
    `persistent_offloader` is one that exists already, and that outlives the replica.
    """

    def __init__(
        self,
        source: ModelSource,
        register_weights: Callable[[Any], WeightOffloader | None] | None = None,
        persistent_offloader: WeightOffloader | None = None,
    ) -> None:
        self.model: Any = None
        self.offloader = persistent_offloader
        self._source = source
        self._register_weights = register_weights
        self._persistent_offloader = persistent_offloader
        self._is_loaded = False
        self._is_restored_by_user = False
        self._load_s = 0.0

    def load(self) -> None:
        started_at_s = time.monotonic()
        try:
            self.model = _call_allocating_function(self._source.load) if self._source.load else self._source.instance
        finally:
            self._load_s = time.monotonic() - started_at_s
        self._is_loaded = True
        if self._register_weights and not self._source.offload and is_torch_model(self.model):
            self.offloader = self._register_weights(self.model)

    def restore(self, granted_bytes: int | None = None) -> None:
        if self.offloader:
            self.offloader.restore(granted_bytes)
        elif self._source.restore:
            self._is_restored_by_user = True
            try:
                _call_allocating_function(self._source.restore, self.model)
            except OutOfMemory:
                self.offload()  # the scheduler does not account for a partial restore
                raise

    def offload(self, retained_bytes: int = 0, retained_allocations: Collection[str] = ()) -> None:
        if self.offloader:
            self.offloader.offload(retained_bytes, retained_allocations)
        elif self._source.offload:
            self._is_restored_by_user = False
            self._source.offload(self.model)
            free_cached_memory()

    def unload(self) -> None:
        try:
            if self._persistent_offloader:
                self._persistent_offloader.offload()
            if self._is_loaded and self._source.unload:
                self._source.unload(self.model)
            elif self._is_restored_by_user:
                self.offload()
        finally:
            if self.offloader and not self._persistent_offloader:
                self.offloader.release(keeps_model=False)
            self.model = self.offloader = None
            self._is_loaded = self._is_restored_by_user = False
            if self._load_s > MIN_LOAD_S_FOR_GC:
                gc.collect()
            free_cached_memory()


def _call_allocating_function(function: Callable[..., Any], *args: Any) -> Any:
    """Call the user's `load` or `restore`, and translate an allocation failure to `OutOfMemory`."""
    try:
        return function(*args)
    except BaseException as error:
        # Every waiting request receives the error, and its frames would keep the partly loaded model alive.
        chained_error: BaseException | None = error
        while chained_error:
            traceback.clear_frames(chained_error.__traceback__)
            chained_error = chained_error.__context__
        if is_out_of_memory(error):
            raise OutOfMemory(str(error)) from error
        raise
