"""Version 1 of the learned-sizes file and of recordings.

`fixtures/learned-v1.json` and `fixtures/recording-v1.jsonl` are the unedited output of one run of release 0.1.0, on two
fake GPUs with the models of `FIXTURE_CONFIG`. Never regenerate them. A record's key normally includes the size, mtime
and inode of the model's program. That run treated the program as absent, so the keys are the same on every machine.
"""

import hashlib
import json
import shlex
import shutil
import sys
import zlib
from pathlib import Path
from statistics import mean

import pytest

import hotseat
from tests.compatibility.harness import (
    FAKE_BACKEND,
    FIXTURE_DIRECTORY,
    GIB,
    MIB,
    Gateway,
    assert_contains,
    build_model,
    run_batch,
)

LEARNED_FIXTURE = FIXTURE_DIRECTORY / "learned-v1.json"
RECORDING_FIXTURE = FIXTURE_DIRECTORY / "recording-v1.jsonl"
OFFLOAD_SETTINGS = {"sleep": "POST /sleep", "wake": "POST /wake"}
FIXTURE_CONFIG = {
    "budget": {"cuda:0": "10000MiB", "cuda:1": "10000MiB"},
    "ram": "16GiB",
    "models": {
        "chat": {"cmd": "fixture-backend ${PORT} chat 6000", "memory": "7000MiB", **OFFLOAD_SETTINGS},
        "coder": {"cmd": "fixture-backend ${PORT} coder 12000", "env": ["MODE=fast"], "span": 2, **OFFLOAD_SETTINGS},
    },
}
FIXTURE_KEYS = {"chat": "gpu-59ffaba78ece7ce5cb01f268b9cb3933", "coder": "gpu-483022cd4ff6fe1e16803ad4e1006442"}
RESULT_FIELDS = {"requests", "refused", "loads", "mean_wait_s", "p95_wait_s", "worst_wait_s", "mean_latency_s"}


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def find_last_row(rows, **fields):
    return [row for row in rows if fields.items() <= row.items()][-1]


def compute_record_key(command):
    """The version 1 key of a model in host RAM. If it changed, every stored record would be orphaned."""
    argv = shlex.split(command)
    stats = [Path(path).stat() for path in (sys.executable, FAKE_BACKEND)]
    identities = [argv, [], *((stat.st_size, stat.st_mtime_ns, stat.st_ino) for stat in stats)]
    return f"ram-{hashlib.sha256(repr(identities).encode()).hexdigest()[:32]}"


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    """The files of a gateway that started with the released `learned-v1.json`, and used two other models."""
    directory = tmp_path_factory.mktemp("output")
    shutil.copy(LEARNED_FIXTURE, directory)
    models = {
        "first": build_model(
            directory, "first", memory="600MiB", slots=2, maxSeats=3, ttl=600, patience=5, **OFFLOAD_SETTINGS
        ),
        "second": build_model(directory, "second", memory="600MiB"),
        "spanning": build_model(directory, "spanning", memory="600MiB", span=2),
    }
    config = {"budget": {"cpu": "1GiB"}, "patience": 0.01, "models": models}
    with Gateway(directory, config, "--models-max", "2", "--record", directory / "recording.jsonl") as gateway:
        for model in ("first", "second", "first"):
            assert gateway.send_chat(model, {"X-Hotseat-Priority": "2"}).status_code == 200
        with hotseat.connect(gateway.url).reserve(memory="8MiB", exclusive=True):
            pass
    return directory


def test_released_learned_file_sets_sizes_and_timings(tmp_path):
    shutil.copy(LEARNED_FIXTURE, tmp_path)
    records = json.loads(LEARNED_FIXTURE.read_text())["records"]
    chat, coder = records[FIXTURE_KEYS["chat"]], records[FIXTURE_KEYS["coder"]]
    assert all(chat.values()) and all(chat["learned"].values())
    with Gateway(tmp_path, FIXTURE_CONFIG, "--record", tmp_path / "recording.jsonl") as gateway:
        models = gateway.get_status()["models"]
    expected = {
        "chat": {"size_bytes": chat["learned"]["least_bytes"], "load_s": chat["learned"]["load_s"]},
        "coder": {"size_bytes": coder["peak_bytes"], "load_s": coder["learned"]["load_s"]},
    }
    assert_contains(models, expected)
    row = find_last_row(read_rows(tmp_path / "recording.jsonl"), row="model", name="chat")
    assert row["parked_bytes"] == chat["parked_bytes"]
    # The timings pass through the scheduler before they are saved again.
    saved_records = json.loads((tmp_path / "learned-v1.json").read_text())["records"]
    assert_contains(saved_records, {key: record | {"saved_at_s": ...} for key, record in records.items()})


def test_rewritten_learned_file_keeps_every_released_field(output_directory):
    released = json.loads(LEARNED_FIXTURE.read_text())
    text = (output_directory / "learned-v1.json").read_text()
    written = json.loads(text)
    assert_contains(written, released | {"checksum": ...})
    assert len(written["records"]) > len(released["records"])
    # The checksum is the CRC-32 of the text of `records`.
    start_index = text.index("{", text.index('"records"'))
    _, end_index = json.JSONDecoder().raw_decode(text, start_index)
    assert written["checksum"] == zlib.crc32(text[start_index:end_index].encode())


def test_new_learned_record_has_the_released_key_and_fields(output_directory):
    records = json.loads((output_directory / "learned-v1.json").read_text())["records"]
    record = records[compute_record_key(build_model(output_directory, "first")["cmd"])]
    assert all(record[field] > 0 for field in ("loaded_bytes", "peak_bytes", "worked", "parked_bytes", "saved_at_s"))
    assert all(record["learned"][field] > 0 for field in ("load_s", "wake_s", "park_s", "lease_s"))


def test_new_recording_has_the_released_fields(output_directory):
    rows = read_rows(output_directory / "recording.jsonl")
    assert_contains(rows[0], {"row": "start", "version": 1})
    assert_contains(find_last_row(rows, row="machine"), {"devices": {"cpu": GIB}, "patience_s": 0.01, "max_models": 2})
    model = {"size_bytes": 600 * MIB, "parked_bytes": ..., "slots": 2, "max_seats": 3, "ttl_s": 600, "patience_s": 5}
    assert_contains(find_last_row(rows, row="model", name="first"), model)
    assert_contains(find_last_row(rows, row="model", name="spanning"), {"span": 2})
    for verb in ("load", "park", "wake", "unload"):
        assert_contains(find_last_row(rows, row="move", verb=verb), {"model": ..., "took_s": ...})
    request = {"at_s": ..., "work_s": ..., "wait_s": ..., "priority": 2}
    assert_contains(find_last_row(rows, row="request", models=["second"]), request)
    assert_contains(find_last_row(rows, row="request", models=[]), {"memory_bytes": 8 * MIB, "exclusive": True})


def test_released_recording_is_replayed():
    command_line = ["simulate", RECORDING_FIXTURE, "--json"]
    outputs = run_batch([command_line, [*command_line, "--budget", "48GiB", "--budget", "2GiB", "--patience", "5"]])
    results, comparison = map(json.loads, outputs)
    rows = read_rows(RECORDING_FIXTURE)
    requests = [row for row in rows if row["row"] == "request"]
    expected = {
        "requests": len(requests),
        "refused": 0,
        "loads": sum(row.get("verb") in ("load", "wake") for row in rows),
        "mean_wait_s": pytest.approx(mean(row["wait_s"] for row in requests)),
        "p95_wait_s": max(row["wait_s"] for row in requests),
        "worst_wait_s": max(row["wait_s"] for row in requests),
        "mean_latency_s": pytest.approx(mean(row["wait_s"] + row["work_s"] for row in requests)),
    }
    assert_contains(results, {"recorded": expected, "replayed": {"requests": len(requests), "refused": 0}})
    assert results["replayed"].keys() >= RESULT_FIELDS
    _, large_budget, small_budget = comparison.values()
    assert_contains(large_budget, {"requests": len(requests), "loads": 2})
    assert_contains(small_budget, {"requests": 1, "refused": len(requests) - 1})


def build_workload(requests, machine=None, model=None, request=None, transitions=()):
    """Two 16 GiB models on one 24 GiB device. `model` updates model `a`, and `request` the last request."""
    rows = [
        {"row": "machine", "devices": {"gpu": 24 * GIB}, **(machine or {})},
        {"row": "model", "name": "a", "size_bytes": 16 * GIB, "load_s": 10, **(model or {})},
        {"row": "model", "name": "b", "size_bytes": 16 * GIB, "load_s": 10},
        *({"row": "move", "model": "a", "verb": verb, "took_s": 1} for verb in transitions),
        *(
            {"row": "request", "models": list(models), "at_s": at_s, "work_s": work_s}
            for models, at_s, work_s in requests
        ),
    ]
    return [*rows[:-1], rows[-1] | (request or {})]


def test_each_recording_field_affects_the_replay(tmp_path):
    single = [("a", 0, 1)]
    simultaneous = [("a", 0, 100)] * 4
    alternating = [("a", 0, 1), ("b", 1000, 1), ("a", 2000, 1)]
    # Model `b` is never idle, so only a timeout or a priority lets the request for `a` run before the end.
    starving = [*(("b", at_s, 7) for at_s in range(0, 300, 5)), ("a", 22, 1)]
    two_devices = {"devices": {"first": 24 * GIB, "second": 24 * GIB}}
    # Each case is the row that has the field, the field's value, and the workload without the field.
    cases = [
        ("machine", {"max_models": 1}, {"requests": alternating, "machine": {"devices": {"gpu": 48 * GIB}}}),
        ("machine", {"patience_s": 1000}, {"requests": starving}),
        ("model", {"patience_s": 1000}, {"requests": starving}),
        ("model", {"size_bytes": 30 * GIB}, {"requests": single}),
        ("model", {"load_s": 20}, {"requests": single}),
        ("model", {"parked_bytes": GIB}, {"requests": alternating, "transitions": ["park", "wake"]}),
        ("model", {"slots": 1}, {"requests": simultaneous}),
        ("model", {"max_seats": 2}, {"requests": simultaneous, "machine": two_devices, "model": {"slots": 1}}),
        ("model", {"span": 2}, {"requests": single, "machine": two_devices, "model": {"size_bytes": 30 * GIB}}),
        ("model", {"ttl_s": 5}, {"requests": [("a", 0, 1), ("a", 1000, 1)]}),
        ("request", {"priority": 1}, {"requests": starving, "machine": {"patience_s": 1000}}),
        ("request", {"memory_bytes": 16 * GIB}, {"requests": single}),
        ("request", {"exclusive": True}, {"requests": simultaneous}),
    ]
    workloads = [
        build_workload(**arguments)
        for row, field, baseline in cases
        for arguments in (baseline, baseline | {row: baseline.get(row, {}) | field})
    ]
    paths = [write_rows(tmp_path / f"{index}.jsonl", rows) for index, rows in enumerate(workloads)]
    results = [json.loads(output)["replayed"] for output in run_batch([["simulate", path, "--json"] for path in paths])]
    for (row, field, _), without_field, with_field in zip(cases, results[::2], results[1::2], strict=True):
        assert without_field != with_field, f"{field} in a {row} row has no effect"
