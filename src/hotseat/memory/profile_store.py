"""Persists each model's measured sizes and timings between runs. If the file is lost, they are measured again."""

import logging
import os
import time
import zlib
from contextlib import suppress

import msgspec

from hotseat.core import OFFLOADED_TIER, LearnedStats, TierTimings
from hotseat.json_depth import decode_bounded_json
from hotseat.system.state_directory import get_state_directory

log = logging.getLogger("hotseat")

FORMAT_VERSION = 1
MAX_RECORDS = 2000


class MemoryProfile(msgspec.Struct):
    """The measurements of one server command. None: not measured."""

    loaded_bytes: int | None = None  # on the device, immediately after a load
    peak_bytes: int = 0
    ram_bytes: int = 0
    is_measured_after_use: bool = False  # a server that loads lazily has its full size only after a request
    offloaded_bytes: int | None = None
    offloaded_ram_bytes: int | None = None
    learned_stats: LearnedStats = LearnedStats()


# The next three structs are the released format of learned-v1.json. Renaming a field would silently drop its data.
class _StatsV1(msgspec.Struct, frozen=True):
    load_s: float | None = None
    wake_s: float | None = None
    park_s: float | None = None
    lease_s: float | None = None
    least_bytes: int = 0


class _RecordV1(msgspec.Struct, frozen=True, omit_defaults=True):
    loaded_bytes: int | None = None
    peak_bytes: int = 0
    ram_bytes: int = 0
    worked: bool = False
    parked_bytes: int | None = None
    parked_ram_bytes: int | None = None
    learned: _StatsV1 = _StatsV1()
    saved_at_s: float = 0


class _FileV1(msgspec.Struct):
    version: int
    checksum: int  # CRC-32 of `records`: one corrupt digit could make a model permanently unschedulable
    records: msgspec.Raw


class ProfileStore:
    """Profiles by fingerprint. Several gateways may share the file: each writes only the profiles that it changed."""

    def __init__(self) -> None:
        self.path = get_state_directory() / f"learned-v{FORMAT_VERSION}.json"
        self._profiles = {fingerprint: _decode_profile(record) for fingerprint, record in self._read_records().items()}
        self._saved_records = self._encode_profiles()
        self._has_warned = False

    def get_profile(self, fingerprint: str) -> MemoryProfile:
        """Return the profile, which is new if `fingerprint` is unknown. Changes to it are saved by `save_profiles`."""
        return self._profiles.setdefault(fingerprint, MemoryProfile())

    def save_profiles(self) -> None:
        records = self._encode_profiles()
        changed_records = {
            fingerprint: msgspec.structs.replace(record, saved_at_s=time.time())
            for fingerprint, record in records.items()
            if record != self._saved_records.get(fingerprint, _RecordV1())
        }
        if not changed_records:
            return
        try:
            self._write_records(self._read_records() | changed_records)
            self._saved_records = records
        except OSError as error:
            if not self._has_warned:
                log.warning("Learned sizes and timings will not be kept for the next run: %s", error)
            self._has_warned = True

    def _encode_profiles(self) -> dict[str, _RecordV1]:
        # Iterate over a copy, because another thread may add a profile.
        return {fingerprint: _encode_profile(profile) for fingerprint, profile in list(self._profiles.items())}

    def _read_records(self) -> dict[str, _RecordV1]:
        with suppress(OSError, ValueError):
            file = decode_bounded_json(self.path.read_bytes(), _FileV1)
            if (file.version, file.checksum) == (FORMAT_VERSION, zlib.crc32(file.records)):
                return msgspec.json.decode(file.records, type=dict[str, _RecordV1])
        return {}

    def _write_records(self, records: dict[str, _RecordV1]) -> None:
        """Replace the file atomically with the newest `MAX_RECORDS` of `records`."""
        newest = sorted(records.items(), key=lambda item: -item[1].saved_at_s)[:MAX_RECORDS]
        encoded = msgspec.json.encode(dict(newest))
        file = _FileV1(FORMAT_VERSION, zlib.crc32(encoded), msgspec.Raw(encoded))
        temp_path = self.path.with_suffix(f".{os.getpid()}.tmp")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            temp_path.write_bytes(msgspec.json.encode(file))
            temp_path.replace(self.path)
        except OSError:
            with suppress(OSError):
                temp_path.unlink()
            raise


def _encode_profile(profile: MemoryProfile) -> _RecordV1:
    stats = profile.learned_stats
    timings = stats.tiers.get(OFFLOADED_TIER, TierTimings())
    return _RecordV1(
        loaded_bytes=profile.loaded_bytes,
        peak_bytes=profile.peak_bytes,
        ram_bytes=profile.ram_bytes,
        worked=profile.is_measured_after_use,
        parked_bytes=profile.offloaded_bytes,
        parked_ram_bytes=profile.offloaded_ram_bytes,
        learned=_StatsV1(
            load_s=stats.load_s,
            wake_s=timings.restore_s,
            park_s=timings.offload_s,
            lease_s=stats.lease_s,
            least_bytes=stats.oom_floor_bytes,
        ),
    )


def _decode_profile(record: _RecordV1) -> MemoryProfile:
    stats = record.learned
    timings = TierTimings(offload_s=stats.park_s, restore_s=stats.wake_s)
    return MemoryProfile(
        loaded_bytes=record.loaded_bytes,
        peak_bytes=record.peak_bytes,
        ram_bytes=record.ram_bytes,
        is_measured_after_use=record.worked,
        offloaded_bytes=record.parked_bytes,
        offloaded_ram_bytes=record.parked_ram_bytes,
        learned_stats=LearnedStats(
            load_s=stats.load_s,
            lease_s=stats.lease_s,
            tiers={} if timings == TierTimings() else {OFFLOADED_TIER: timings},
            oom_floor_bytes=stats.least_bytes,
        ),
    )
