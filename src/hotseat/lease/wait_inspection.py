"""Finds the tasks and threads that a task or thread is blocked on, from the frames of the standard waiting functions.

It finds only waits that name their target and do not poll it. A wait on an event, a lock or a queue names none.
"""

import asyncio
import concurrent.futures
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

type _GetTargets = Callable[[Mapping[str, Any]], Iterable[object]]  # receives the frame's local variables


def _get_wait_targets(variables: Mapping[str, Any]) -> Iterable[object]:
    futures = list(variables["fs"])
    return futures if variables["return_when"] == asyncio.ALL_COMPLETED or len(futures) == 1 else ()


_TARGET_GETTERS: dict[tuple[str, str], _GetTargets] = {
    ("threading", "join"): lambda variables: [variables["self"]],
    ("concurrent.futures._base", "result"): lambda variables: [variables["self"]],
    ("concurrent.futures._base", "exception"): lambda variables: [variables["self"]],
    ("concurrent.futures._base", "wait"): _get_wait_targets,
    ("concurrent.futures._base", "as_completed"): lambda variables: variables["pending"],
    ("asyncio.tasks", "_wait"): _get_wait_targets,
    ("asyncio.tasks", "_wait_for_one"): lambda variables: variables["self"]._todo,  # `as_completed`
    ("asyncio.taskgroups", "__aexit__"): lambda variables: variables["self"]._tasks,
    ("asyncio.runners", "run"): lambda variables: [variables["task"]],
    ("asyncio.base_events", "run_until_complete"): lambda variables: [variables["future"]],
    ("anyio._backends._asyncio", "__aexit__"): lambda variables: variables["self"]._tasks,
}
# The functions in which a thread pool's worker runs a future.
_FUTURE_GETTERS: dict[tuple[str, str], Callable[[Mapping[str, Any]], object]] = {
    ("concurrent.futures.thread", "run"): lambda variables: getattr(variables.get("self"), "future", None),
    ("anyio._backends._asyncio", "_run_job"): lambda variables: variables.get("future"),
}


def find_awaited(waiter: object, thread_id: int) -> set[object]:
    """Return the tasks and thread ids that `waiter`, a task or thread id on `thread_id`, waits for transitively."""
    top_frames = sys._current_frames()
    threads_by_future = _find_executor_threads(top_frames)
    # A task that is running is blocked only by what blocks its thread.
    is_running = isinstance(waiter, asyncio.Task) and getattr(waiter.get_coro(), "cr_running", False)
    pending = _list_frame_targets(_iterate_task_stack(top_frames.get(thread_id))) if is_running else [waiter]
    visited: set[object] = set()
    while pending:
        if (node := pending.pop()) in visited:
            continue
        visited.add(node)
        match node:
            case int():
                pending += _list_frame_targets(_iterate_stack(top_frames.get(node)))
            case threading.Thread():
                pending.append(node.ident)
            case concurrent.futures.Future():
                pending.append(threads_by_future.get(node))
            case asyncio.Task():
                pending += _list_task_targets(node)
            case asyncio.Future():
                pending += (threads_by_future.get(node), *_list_future_sources(node))
    return visited


def _list_task_targets(task: Any) -> list[object]:
    frames, coroutine = [], task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        frames.append(frame)
        coroutine = coroutine.cr_await
    return [] if any(map(_is_polling, frames)) else [task._fut_waiter, *_list_frame_targets(frames)]


def _is_polling(frame: FrameType) -> bool:
    """`wait_for` cancels a task at its timeout, but work behind `shield` or in an executor can still finish later."""
    is_timed_wait = _get_function_key(frame) == ("asyncio.tasks", "wait_for") and _has_timeout(frame)
    return is_timed_wait and type(frame.f_locals.get("fut")) is asyncio.Future


def _list_future_sources(future: Any) -> list[object]:
    """`gather` lists its children. `shield`, `to_thread` and `run_in_executor` keep their source in a callback."""
    sources: list[object] = list(getattr(future, "_children", ()))
    for callback, _ in future._callbacks or ():
        if getattr(callback, "__module__", None) in ("asyncio.futures", "asyncio.tasks"):
            values = (cell.cell_contents for cell in getattr(callback, "__closure__", None) or ())
            with suppress(ValueError):  # an empty cell
                sources += (value for value in values if isinstance(value, asyncio.Future | concurrent.futures.Future))
    return sources


def _list_frame_targets(frames: Iterable[FrameType]) -> list[object]:
    targets: list[object] = []
    for frame in frames:
        if (get_targets := _TARGET_GETTERS.get(_get_function_key(frame))) and not _has_timeout(frame):
            # The frame may be outside its wait, and its thread may be changing a collection.
            with suppress(KeyError, AttributeError, RuntimeError):
                targets += get_targets(frame.f_locals)
    return targets


def _find_executor_threads(top_frames: Mapping[int, FrameType]) -> dict[object, int]:
    """Return the id of the thread that runs each future of a thread pool."""
    return {
        get_future(frame.f_locals): thread_id
        for thread_id, top_frame in top_frames.items()
        for frame in _iterate_stack(top_frame)
        if (get_future := _FUTURE_GETTERS.get(_get_function_key(frame)))
    }


def _iterate_stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _iterate_task_stack(top_frame: FrameType | None) -> Iterator[FrameType]:
    """Omit the frames of the event loop, whose wait for its main task is not the running task's."""
    return (frame for frame in _iterate_stack(top_frame) if not _get_function_key(frame)[0].startswith("asyncio."))


def _get_function_key(frame: FrameType) -> tuple[str, str]:
    return str(frame.f_globals.get("__name__")), frame.f_code.co_name


def _has_timeout(frame: FrameType) -> bool:
    return frame.f_locals.get("timeout") is not None
