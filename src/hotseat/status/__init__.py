"""The public status structs, and their rendering as tables."""

from hotseat.status.structs import (
    RAM,
    DeviceStatus,
    LeaseStatus,
    ModelStatus,
    ReplicaStatus,
    RequestStatus,
    StateName,
    Status,
    WorkerStatus,
)
from hotseat.status.tables import StatusReport, TextTable, escape_control_characters, get_activity

__all__ = [
    "RAM",
    "DeviceStatus",
    "LeaseStatus",
    "ModelStatus",
    "ReplicaStatus",
    "RequestStatus",
    "StateName",
    "Status",
    "StatusReport",
    "TextTable",
    "WorkerStatus",
    "escape_control_characters",
    "get_activity",
]
