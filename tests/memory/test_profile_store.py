import json
import zlib

import msgspec
import pytest

from hotseat.core import OFFLOADED_TIER, LearnedStats, TierTimings
from hotseat.memory.profile_store import ProfileStore


def test_gateways_that_share_the_file_keep_each_others_profiles():
    first_store, second_store = ProfileStore(), ProfileStore()
    first_store.get_profile("a").peak_bytes, second_store.get_profile("b").peak_bytes = 1, 2
    first_store.save_profiles()
    second_store.save_profiles()
    assert [ProfileStore().get_profile(fingerprint).peak_bytes for fingerprint in "ab"] == [1, 2]


@pytest.mark.parametrize(
    "text", ["", "\0\xff", '{"version": 1, "records": {"a": {"peak_bytes": "x"}}}', "[" * 9999], ids=len
)
def test_corrupt_file_is_ignored_and_replaced(text):
    ProfileStore().path.write_text(text)
    store = ProfileStore()
    assert store.get_profile("a").peak_bytes == 0
    store.get_profile("a").peak_bytes = 5
    store.save_profiles()
    assert ProfileStore().get_profile("a").peak_bytes == 5


def test_checksum_mismatch_discards_profiles():
    store = ProfileStore()
    store.get_profile("a").loaded_bytes = 1_234_567
    store.save_profiles()
    store.path.write_text(store.path.read_text().replace(":1234567,", ":9234567,"))
    assert ProfileStore().get_profile("a").loaded_bytes is None


def test_unwritable_state_directory_logs_one_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HOTSEAT_STATE_DIR", str(tmp_path / "file" / "state"))
    store = ProfileStore()
    for size_bytes in (1, 2):
        store.get_profile("a").peak_bytes = size_bytes
        store.save_profiles()
    assert caplog.text.count("will not be kept") == 1
    (tmp_path / "file").unlink()
    store.save_profiles()
    assert ProfileStore().get_profile("a").peak_bytes == 2


def test_every_field_is_stored_under_its_released_name():
    store = ProfileStore()
    profile = store.get_profile("a")
    profile.loaded_bytes, profile.peak_bytes, profile.ram_bytes = 1, 2, 3
    profile.is_measured_after_use, profile.offloaded_bytes, profile.offloaded_ram_bytes = True, 4, 5
    tiers = {OFFLOADED_TIER: TierTimings(offload_s=6.0, restore_s=7.0)}
    profile.learned_stats = LearnedStats(load_s=8.0, lease_s=9.0, tiers=tiers, oom_floor_bytes=10)
    store.save_profiles()

    file = json.loads(store.path.read_text())
    assert (file["version"], file["checksum"]) == (1, zlib.crc32(msgspec.json.encode(file["records"])))
    assert file["records"]["a"].pop("saved_at_s") > 0
    assert file["records"]["a"] == {
        "loaded_bytes": 1,
        "peak_bytes": 2,
        "ram_bytes": 3,
        "worked": True,
        "parked_bytes": 4,
        "parked_ram_bytes": 5,
        "learned": {"load_s": 8.0, "wake_s": 7.0, "park_s": 6.0, "lease_s": 9.0, "least_bytes": 10},
    }
    assert ProfileStore().get_profile("a") == profile
