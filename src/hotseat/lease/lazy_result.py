"""Detects a job's result that would run the model after the lease has ended."""

from collections.abc import AsyncIterator, Iterator
from functools import lru_cache
from itertools import islice
from types import CoroutineType, GeneratorType

MAX_DEPTH = 3
MAX_ITEMS_PER_CONTAINER = 16


def reject_lazy_result(result: object, depth: int = 0) -> None:
    """Raise `TypeError` if `result` is lazy, or is a container with a lazy value among its first items."""
    if _is_lazy_type(type(result)):  # type: ignore[arg-type]
        raise TypeError(
            f"The job returned a {type(result).__name__}, which would run after its lease had ended. Return a list of "
            "its items, or use `stream` for a generator and `async with pool.use(...)` in a coroutine."
        )
    if depth < MAX_DEPTH and isinstance(result, (tuple, list, dict)):
        for item in islice(result.values() if isinstance(result, dict) else result, MAX_ITEMS_PER_CONTAINER):
            reject_lazy_result(item, depth + 1)


@lru_cache(maxsize=256)
def _is_lazy_type(result_type: type) -> bool:
    if issubclass(result_type, (GeneratorType, CoroutineType)):
        return True
    # A file, or an iterator over a built-in container, only reads data that exists.
    is_container_iterator = result_type.__module__ == "builtins" and result_type.__name__.startswith(
        ("list_", "tuple_", "dict_", "set_", "range_", "str_", "bytes_")
    )
    return issubclass(result_type, (Iterator, AsyncIterator)) and not (
        hasattr(result_type, "read") or is_container_iterator
    )
