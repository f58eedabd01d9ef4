"""Records a driver's requests and transitions, for `hotseat simulate`."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

import msgspec

from hotseat.core import (
    DEVICE,
    REPLICAS,
    WHOLE_DEVICE,
    Action,
    Event,
    LeaseRecord,
    Replica,
    Request,
    RequestReleased,
    SchedulerState,
    SpecsChanged,
    Transition,
    TransitionFinished,
    TransitionKind,
)
from hotseat.engine import Driver
from hotseat.errors import Error
from hotseat.simulator.recording_format import VERSION, MachineRow, ModelRow, RequestRow, Row, StartRow, TransitionRow

log = logging.getLogger("hotseat")


class Recorder:
    """Appends to the file at `path` until it is closed."""

    def __init__(self, path: Path, driver: Driver) -> None:
        try:
            # Line buffering lets the recording of a running gateway be replayed.
            self._file = path.open("a", buffering=1, encoding="utf-8")
        except OSError as error:
            raise Error(f"Cannot record to {path}: {error.strerror}. Pass --record a writable file.") from None
        self._path = path
        self._driver = driver
        self._started_at_s = driver.runtime.get_time()
        self._running_transitions: dict[Replica, tuple[TransitionKind, float]] = {}  # with the start time
        self._spec_rows: dict[str | None, Row] = {}  # the latest written, by model name; None: the machine
        self._write_row(StartRow(VERSION))
        self._record_specs()
        driver.add_listener(self._record_event)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _record_event(self, event: Event, actions: Sequence[Action]) -> None:
        now_s = self._driver.runtime.get_time()
        match event:
            case RequestReleased(Request(lease=lease) as request) if lease and lease.replicas:
                self._record_request(request, lease, now_s)
            case TransitionFinished(replica, error) if replica in self._running_transitions:
                kind, started_at_s = self._running_transitions.pop(replica)
                if not error:
                    self._write_row(TransitionRow(replica.model.name, kind, round(now_s - started_at_s, 4)))
            case SpecsChanged():
                self._record_specs()
        for action in actions:
            if isinstance(action, Transition) and not action.replica.model.is_cache:
                self._running_transitions[action.replica] = action.kind, now_s

    def _record_request(self, request: Request, lease: LeaseRecord, now_s: float) -> None:
        spec, arrived_at_s, granted_at_s = request.spec, request.arrived_at_s, lease.granted_at_s
        times_s = arrived_at_s - self._started_at_s, now_s - granted_at_s, granted_at_s - arrived_at_s
        at_s, work_s, wait_s = (round(max(0.0, time_s), 4) for time_s in times_s)
        self._write_row(
            RequestRow(spec.models, at_s, work_s, wait_s, lease.priority, spec.memory_bytes, spec.is_exclusive)
        )

    def _record_specs(self) -> None:
        for key, row in self._driver.query(_build_spec_rows).items():
            if self._spec_rows.get(key) != row:
                self._spec_rows[key] = row
                self._write_row(row)

    def _write_row(self, row: Row) -> None:
        try:
            if not self._file.closed:
                self._file.write(msgspec.json.encode(row).decode() + "\n")
        except OSError as error:
            log.warning("Recording to %s stopped: %s.", self._path, error.strerror)
            self.close()


def _build_spec_rows(state: SchedulerState, now_s: float) -> dict[str | None, Row]:
    machine = state.machine
    devices = {
        device.name: device.allocatable_bytes if device.capacity_bytes and device.has_known_capacity else None
        for device in machine.devices
    }
    rows: dict[str | None, Row] = {
        None: MachineRow(devices, machine.starvation_timeout_s, machine.limits.get(REPLICAS))
    }
    for name, model in state.models.items():
        if model.spec.is_cache:
            continue
        spec, size_bytes = model.spec, model.get_device_bytes()
        rows[name] = ModelRow(
            name,
            size_bytes=size_bytes if 0 < size_bytes < WHOLE_DEVICE else None,
            offloaded_bytes=spec.offload_tiers[0].resources.get(DEVICE, 0) if spec.offload_tiers else None,
            slots=spec.slots,
            max_replicas=spec.max_replicas,
            device_count=spec.device_count,
            ttl_s=spec.ttl_s,
            starvation_timeout_s=spec.starvation_timeout_s,
        )
    return rows
