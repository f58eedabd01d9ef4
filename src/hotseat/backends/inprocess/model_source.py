"""The user's declaration of a model that is a Python object."""

import inspect
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from hotseat.weights.detection import is_module_or_pipeline, list_parts


class ModelSource(Struct, frozen=True, eq=False):
    """The model itself or the function that creates it, and the user's functions for its transitions."""

    instance: Any = None
    load: Callable[[], Any] | None = None
    unload: Callable[[Any], object] | None = None
    restore: Callable[[Any], object] | None = None  # `wake=`
    offload: Callable[[Any], object] | None = None  # `park=`
    may_stream: bool = True  # `streaming=`

    def __post_init__(self) -> None:
        if (self.instance is None) == (self.load is None):
            raise TypeError("Pass either the model itself, or load=, a function that creates it.")
        functions = {"load": self.load, "unload": self.unload, "wake": self.restore, "park": self.offload}
        for name, function in functions.items():
            if function is not None and (not callable(function) or inspect.iscoroutinefunction(function)):
                raise TypeError(f"{name}= must be a plain function, which hotseat calls on a thread, not {function!r}.")
        if (self.restore is None) != (self.offload is None):
            raise TypeError("Pass wake= and park= together: wake restores the model to the device, park offloads it.")
        has_weights = any(map(is_module_or_pipeline, list_parts(self.instance).values()))
        if self.load is None and self.offload is None and not has_weights:
            raise TypeError(
                f"hotseat cannot offload a {type(self.instance).__name__}, which is not a torch module or pipeline. "
                "Pass load=, a function that creates it, or wake= and park=, which restore and offload it."
            )
