"""The rendering of a status as text and HTML tables."""

import pickle
from html.parser import HTMLParser

import pytest
from msgspec import structs

from hotseat.status import (
    DeviceStatus,
    LeaseStatus,
    ModelStatus,
    ReplicaStatus,
    RequestStatus,
    Status,
    StatusReport,
    WorkerStatus,
)
from hotseat.units import format_duration

GIB = 1 << 30
UNLOADED_MODEL = ModelStatus("unloaded", 0, 0, None, 0, 0, None, None, "")
STATUS = Status(
    devices=(DeviceStatus("cuda:0", "", 24 * GIB, 18 * GIB, 0),),
    limits={"ram": (GIB, 64 * GIB), "workers": (1, 3)},
    models={
        "chat": ModelStatus("ready", 2, 10 * GIB, 10 * GIB, 1, 0, 3.0, None, "1 request is waiting"),
        "coder": structs.replace(UNLOADED_MODEL, waiting=1),
    },
    seats=(ReplicaStatus(1, "chat", "ready", 12.0, "", {"cuda:0": 10 * GIB}, 1, False),),
    leases=(
        LeaseStatus("chat", ("chat",), 0, 0, False, 1.0, False),
        LeaseStatus("Training", (), -1, 8 * GIB, True, 300.0, True),
    ),
    queue=(RequestStatus("coder", ("coder",), 0, 1, 4.0, True, "needs 18 GiB, 6 GiB free"),),
    waiting=1,
)


def build_report(**changes):
    return StatusReport.from_status(structs.replace(STATUS, **changes))


def test_report_prints_as_tables_without_empty_columns():
    assert str(StatusReport.from_status(STATUS, [WorkerStatus(41, "chat", "busy", 2.0)])).splitlines() == [
        "DEVICE  IN USE",
        "cuda:0  18 GiB of 24 GiB",
        "",
        "LIMIT    IN USE",
        "ram      1 GiB of 64 GiB",
        "workers  1 of 3",
        "",
        "MODEL  STATE     AGE   MEMORY  RUNNING  WAITING  LOADS  LAST TRANSITION",
        "chat   busy      12 s  10 GiB  1                 2      1 request is waiting",
        "coder  unloaded                         1",
        "",
        "WORKER  MODEL  STATE  AGE",
        "41      chat   busy   2 s",
        "",
        "HOLDER    STATE   FOR    PRIORITY  HOLDS",
        "Training  paused  5 min  -1        8 GiB, exclusive access",
        "",
        "#  WAITING  FOR             WHY",
        "1  coder    4 s (starving)  needs 18 GiB, 6 GiB free",
    ]


def test_report_is_a_frozen_status():
    assert isinstance(build_report(), Status)
    assert pickle.loads(pickle.dumps(build_report())).models["chat"].loads == 2
    with pytest.raises(AttributeError):
        build_report().waiting = 0


def test_long_lists_are_truncated_and_counted():
    models = {f"unused{index}": UNLOADED_MODEL for index in range(198)} | STATUS.models
    text = str(build_report(models=models, queue=STATUS.queue * 100, waiting=2000))
    assert "198 models are not loaded" in text and "and 1980 more" in text
    assert "coder  unloaded" in text and len(text.splitlines()) < 45


def test_name_is_escaped_in_text_and_html():
    name = "<img src=x onerror=alert(1)>\x1b[2J\n\u202eé"
    report = build_report(models={name: UNLOADED_MODEL})
    assert r"<img src=x onerror=alert(1)>\x1b[2J\n\u202eé" in str(report)
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(report._repr_html_())
    assert tags == {"table", "tr", "th", "td"}
    assert any(text.startswith("<img") for text in texts)


@pytest.mark.parametrize(
    "seconds, expected", [(0, "0 s"), (9.96, "10 s"), (119, "119 s"), (600, "10 min"), (9e4, "25 h")]
)
def test_format_duration(seconds, expected):
    assert format_duration(seconds) == expected
