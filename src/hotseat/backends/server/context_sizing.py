"""Chooses the context length of a server whose command hotseat writes, from its estimated size and the budget."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from hotseat.backends.server.adapters import ContextSizes
from hotseat.errors import Error
from hotseat.units import format_size

BASE_LENGTH = 4096
REDUCED_LENGTH = 2048  # for a model that fits only with less than `BASE_LENGTH`
MAX_INITIAL_LENGTH = 32768
INITIAL_DEVICE_FRACTION = 1 / 8  # the most that the initial context may take beyond that of `BASE_LENGTH`
_LENGTH_STEP = 256


class ContextDemand(NamedTuple):
    """In tokens. A request fails without `required_length`; `preferred_length` is an estimate, and may be less."""

    required_length: int = 0
    preferred_length: int = 0


class ContextUnavailable(Error):
    """A request needs a longer context than its model supports, or than fits in memory."""


class ContextSizer:
    """`capacities_bytes` has the allocatable memory of the best 1, 2, ... devices; None: it is unknown.

    `can_exceed_capacity`: a model that does not fit is started anyway, and keeps a part of its layers in RAM.
    """

    def __init__(self, sizes: ContextSizes, capacities_bytes: Sequence[int] | None, can_exceed_capacity: bool) -> None:
        self._sizes = sizes
        base_bytes = self._estimate_bytes(BASE_LENGTH)
        if capacities_bytes is None:
            self._initial_limit_bytes, self._limit_bytes = base_bytes, self._estimate_bytes(sizes.max_length)
            return
        self._limit_bytes = max(capacities_bytes, default=0)
        # The initial context never makes a model span more devices.
        device_bytes = next((size for size in capacities_bytes if size >= base_bytes), self._limit_bytes)
        self._initial_limit_bytes = min(device_bytes, base_bytes + int(device_bytes * INITIAL_DEVICE_FRACTION))
        is_oversized = can_exceed_capacity and self._estimate_bytes(REDUCED_LENGTH) > self._limit_bytes
        if is_oversized or not sizes.includes_weights:  # the context displaces weights from the device
            self._initial_limit_bytes, self._limit_bytes = base_bytes, base_bytes + self._limit_bytes // 2

    def choose_initial_length(self, default_length: int | None) -> int:
        """Return `default_length` if it fits, or else a length that leaves memory for other models."""
        if length := default_length or self._sizes.default_length:
            limit_bytes = self._limit_bytes
        else:
            length, limit_bytes = MAX_INITIAL_LENGTH, self._initial_limit_bytes
        length = min(_round_up_to_step(length), self._sizes.max_length)
        while length > REDUCED_LENGTH and self._estimate_bytes(length) > limit_bytes:
            length = _round_up_to_power_of_two(length) // 2
        return length

    def find_max_length(self) -> int:
        """Return the longest context that fits, or 0."""
        lengths = range(0, _round_up_to_step(self._sizes.max_length) + 1, _LENGTH_STEP)
        index = bisect_right(lengths, self._limit_bytes, key=self._estimate_bytes)
        return min(lengths[max(0, index - 1)], self._sizes.max_length)

    def choose_length(self, current_length: int, demand: ContextDemand) -> int:
        """Return `current_length` or more. It grows in powers of two, so that a conversation causes few restarts."""
        if max(demand) <= current_length:
            return current_length
        max_length = self.find_max_length()
        length = min(_round_up_to_power_of_two(max(demand)), self._sizes.max_length)
        while length > max(max_length, current_length):
            length = _round_up_to_power_of_two(length) // 2
        length = max(length, current_length)
        return max_length if length < demand.required_length <= max_length else length

    def check_length(self, model_id: str, current_length: int, required_length: int) -> None:
        """Raise `ContextUnavailable` unless the model can have `required_length`."""
        if required_length <= (max_length := max(current_length, self.find_max_length())):
            return
        if required_length > self._sizes.max_length:
            cause, remedy = f"the model supports at most {self._sizes.max_length} tokens", "Shorten the input"
        else:
            size, limit = format_size(self._estimate_bytes(required_length)), format_size(self._limit_bytes)
            cause = f"it would need {size}, but only {limit} is allocatable"
            remedy = "Shorten the input, lower num_ctx, or increase `budget`"
        # Clients recognize llama-server's wording, and then shorten the conversation.
        raise ContextUnavailable(
            f"The request ({required_length} tokens) exceeds the available context size ({max_length} tokens) of "
            f"model {model_id!r}: {cause}. {remedy}."
        )

    def _estimate_bytes(self, length: int) -> int:
        return self._sizes.estimate_bytes(min(length, self._sizes.max_length))


def _round_up_to_step(length: int) -> int:
    return -(-length // _LENGTH_STEP) * _LENGTH_STEP


def _round_up_to_power_of_two(length: int) -> int:
    return 1 << (length - 1).bit_length()
