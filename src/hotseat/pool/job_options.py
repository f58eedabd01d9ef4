"""The options of a job."""

from collections.abc import Callable, Mapping
from typing import Any

from hotseat.lease.options import LeaseConfig, LeaseOptions, parse_lease_options, validate_callbacks, validate_durations


class JobOptions(LeaseOptions, total=False):
    """The public keywords of `submit`, `run`, `stream` and `map`."""

    prepare: Callable[[], object] | None
    retries: int
    read_timeout: float | None  # for `stream`
    on_progress: Callable[[Any], object] | None


def parse_job_options(options: Mapping[str, Any], timeout_options: frozenset[str]) -> LeaseConfig:
    """Validate `JobOptions` and the backend's `timeout_options`, and return the options of the job's lease."""
    if unknown_keys := options.keys() - JobOptions.__optional_keys__ - timeout_options:
        raise TypeError(
            f"hotseat has no option {min(unknown_keys)!r}. To pass keywords to your function, use functools.partial."
        )
    if not isinstance(retry_count := options.get("retries", 0), int) or retry_count < 0:
        raise ValueError(f"retries must be an integer of at least 0, not {retry_count!r}.")
    validate_callbacks(prepare=options.get("prepare"), on_progress=options.get("on_progress"))
    validate_durations(**{key: options.get(key) for key in (*timeout_options, "read_timeout")})
    return parse_lease_options(**{key: options[key] for key in options.keys() & LeaseOptions.__optional_keys__})
