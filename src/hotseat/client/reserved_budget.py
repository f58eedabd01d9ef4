"""Limits a pool's budget to the reservation of the `hotseat run` that started its process."""

import logging
import os
from collections.abc import Mapping

from hotseat.client.protocol import RESERVED_BYTES_VARIABLE
from hotseat.core import RAM
from hotseat.units import Size, format_size, parse_budget, parse_size

log = logging.getLogger("hotseat")


def limit_budget_to_reservation(budget: Size | Mapping[str, Size]) -> Size | Mapping[str, Size]:
    """Return `budget` unchanged outside `hotseat run`, and under one that reserves no memory."""
    if not (reserved_bytes := parse_size(os.environ.get(RESERVED_BYTES_VARIABLE) or 0)):
        return budget
    parsed_budget = parse_budget(budget)
    limited_budget: int | dict[str, int]
    if isinstance(parsed_budget, str):
        return reserved_bytes
    if isinstance(parsed_budget, int):
        limited_budget = min(parsed_budget, reserved_bytes)
    else:  # beside a GPU, `ram` and `cpu` limit host RAM, which is not reserved
        devices = parsed_budget.keys() - {RAM, "cpu"} or parsed_budget.keys()
        limited_budget = {**parsed_budget, **{name: min(parsed_budget[name], reserved_bytes) for name in devices}}
    if limited_budget != parsed_budget:
        log.warning("The budget is limited to the %s that `hotseat run` reserved.", format_size(reserved_bytes))
    return limited_budget
