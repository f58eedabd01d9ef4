"""The text of `hotseat why`: one model's waiting requests, state, latest swap and latest decisions."""

from collections.abc import Iterator, Sequence

from hotseat.backends.server.swap_timer import SwapReport
from hotseat.gateway.observability.history import SchedulerDecision
from hotseat.status import Status, get_activity
from hotseat.units import format_duration

MAX_LISTED_REQUESTS = 3
MAX_LISTED_DECISIONS = 6


def format_explanation(
    name: str,
    status: Status,
    decisions: Sequence[SchedulerDecision],
    now_s: float,
    latest_swap: SwapReport | None = None,
) -> Iterator[str]:
    """Yield the lines that explain the model `name`."""
    requests = [request for request in status.queue if name in request.models][:MAX_LISTED_REQUESTS]
    for request in requests:
        yield f"{request.name} is waiting {format_duration(request.waited_s)}: {request.reason}"
    if (omitted_count := status.models[name].waiting - len(requests)) > 0:
        yield f"and {omitted_count} more in the queue" if requests else f"{omitted_count} in the queue"

    yield _format_state(name, status, has_waiting_requests=bool(requests))
    if latest_swap:
        yield from _format_swap(latest_swap)

    for decision in [decision for decision in decisions if decision.model == name][-MAX_LISTED_DECISIONS:]:
        prefix = f"{format_duration(now_s - decision.at_s):>8} ago  {decision.kind:<6}"
        # A failure has several lines, because it quotes the end of the backend's log.
        for index, line in enumerate(decision.text.splitlines()):
            yield f"{' ' * len(prefix) if index else prefix}  {line}"


def _format_swap(swap: SwapReport) -> Iterator[str]:
    subject = f"swap, in place of {swap.victim}," if swap.victim else "load"
    yield f"its latest {subject} took {format_duration(sum(swap.durations_s.values()))} to the first token:"
    yield "  " + ", ".join(f"{phase} {format_duration(duration_s)}" for phase, duration_s in swap.durations_s.items())


def _format_state(name: str, status: Status, has_waiting_requests: bool) -> str:
    model = status.models[name]
    is_in_grace_period = any(replica.held for replica in status.seats if replica.model == name)
    summary = f"{name} is {get_activity(model.state, model.leases, is_in_grace_period)}"
    if model.leases:
        return f"{summary}, serving {model.leases} request{'s' * (model.leases > 1)}"
    if is_in_grace_period:
        return f"{summary} in its idle grace period, because a follow-up request is likely"
    if model.state == "ready" and model.expires_in_s is not None:
        return f"{summary}, and its ttl expires in {format_duration(model.expires_in_s)}"
    if model.state not in ("ready", "draining") and (
        model.reason or not (has_waiting_requests or model.waiting or model.loads)
    ):
        return f"{summary}: {model.reason or 'it has not been loaded yet'}"
    return summary
