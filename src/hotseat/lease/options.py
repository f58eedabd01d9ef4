"""The options of a lease request, and the validation of other public arguments."""

from collections.abc import Callable
from typing import TypedDict

from msgspec import Struct

from hotseat.core import parse_memory_size
from hotseat.units import Size

MessageCallback = Callable[[str], object]
PauseHook = Callable[[], object]


class LeaseOptions(TypedDict, total=False):
    """The public keywords of every request."""

    priority: int | None
    timeout: float | None  # for the wait, in seconds
    label: str
    memory: Size | None  # in addition to the models' own; "all" reserves a whole device
    exclusive: bool
    on_wait: MessageCallback | None
    on_wait_after: float
    on_pause: MessageCallback | None
    on_resume: MessageCallback | None


class LeaseConfig(Struct, frozen=True):
    """Validated `LeaseOptions`."""

    priority: int | None = None
    timeout_s: float | None = None
    label: str = ""
    memory_bytes: int = 0
    is_exclusive: bool = False
    devices: tuple[str, ...] = ()  # where `memory_bytes` may be reserved; empty: any device
    is_reclaimable: bool = False  # any request preempts it, and the holder then frees its memory and releases it
    on_wait: MessageCallback | None = None
    on_wait_delay_s: float = 0.0
    on_pause: MessageCallback | None = None
    on_resume: MessageCallback | None = None
    offload_memory: PauseHook | None = None  # frees `memory_bytes` before a pause
    restore_memory: PauseHook | None = None  # allocates them again afterwards

    @property
    def has_pause_hooks(self) -> bool:
        return bool(self.offload_memory or self.on_pause or self.on_resume)


def parse_lease_options(
    *,
    priority: int | None = None,
    timeout: float | None = None,
    label: str = "",
    memory: Size | None = None,
    exclusive: bool = False,
    on_wait: MessageCallback | None = None,
    on_wait_after: float = 5.0,
    on_pause: MessageCallback | None = None,
    on_resume: MessageCallback | None = None,
    park: PauseHook | None = None,
    wake: PauseHook | None = None,
) -> LeaseConfig:
    """Validate the public keywords. An invalid value that reached the scheduler would affect other callers."""
    validate_priority(priority)
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, or None for no limit, not {timeout!r}.")
    if not on_wait_after >= 0:
        raise ValueError(f"on_wait_after must be 0 or more seconds, not {on_wait_after!r}.")
    if not isinstance(label, str):
        raise TypeError(f"label must be a string, not {label!r}.")
    validate_callbacks(on_wait=on_wait, on_pause=on_pause, on_resume=on_resume, park=park, wake=wake)
    return LeaseConfig(
        priority=priority,
        timeout_s=timeout,
        label=label,
        memory_bytes=0 if memory is None else parse_memory_size(memory),
        is_exclusive=bool(exclusive),
        on_wait=on_wait,
        on_wait_delay_s=on_wait_after,
        on_pause=on_pause,
        on_resume=on_resume,
        offload_memory=park,
        restore_memory=wake,
    )


def validate_priority(priority: int | None) -> None:
    if priority is not None and not isinstance(priority, int):
        raise TypeError(f"priority must be an integer, not {priority!r}. A higher priority is served first.")


def validate_callbacks(**callbacks: object) -> None:
    for name, callback in callbacks.items():
        if callback is not None and not callable(callback):
            raise TypeError(f"{name}= must be a function, not {callback!r}.")


def validate_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and count >= 1):
            raise ValueError(f"{name} must be an integer of at least 1, or None for no limit, not {count!r}.")


def validate_durations(**durations_s: float | None) -> None:
    for name, duration_s in durations_s.items():
        if duration_s is not None and not (isinstance(duration_s, int | float) and duration_s >= 0):
            raise ValueError(f"{name} must be 0 or more seconds, or None, not {duration_s!r}.")
