"""The record of each request: who sent it, how long it waited, how many tokens it used, and how it ended."""

from hotseat.gateway.activity.record import CANCELLED_STATUS, RequestOutcome, RequestRecord
from hotseat.gateway.activity.tracker import RequestTracker, UsageTotals

__all__ = ["CANCELLED_STATUS", "RequestOutcome", "RequestRecord", "RequestTracker", "UsageTotals"]
