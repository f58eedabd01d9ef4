import json
import subprocess
import sys
from random import Random
from statistics import mean

import pytest

from hotseat import Error
from hotseat.simulator.recorder import Recorder
from hotseat.simulator.recording_format import read_rows
from hotseat.simulator.replay import Recording
from tests.core.factories import build_model, build_simulation, start_client_loop

GIB = 1 << 30
WRITTEN_WORKLOAD = """\
{"row": "machine", "devices": {"gpu": 25769803776}}
{"row": "model", "name": "a", "size_bytes": 17179869184, "load_s": 10}
{"row": "model", "name": "b", "size_bytes": 17179869184, "load_s": 20}
{"row": "request", "models": ["a"], "at_s": 0, "work_s": 30}
{"row": "request", "models": ["b"], "at_s": 5, "work_s": 1}
"""


def submit_agent_loops(simulation):
    return [start_client_loop(simulation, name * 12, duration_s=0.5, gap_s=0.2) for name in "abc"]


def submit_pipeline(simulation):
    return [start_client_loop(simulation, "abc" * 8, duration_s=0.7, gap_s=0.05)]


def submit_independent_requests(simulation):
    rng = Random(3)
    return [[simulation.submit_request(rng.choice("abc"), at_s=rng.uniform(0, 200), duration_s=0.5) for _ in range(60)]]


def measure_latency_s(workload, budget, path=None):
    simulation = build_simulation(*(build_model(name, 16 * GIB) for name in "abc"), device_sizes=[budget])
    recorder = path and Recorder(path, simulation.driver)
    clients = workload(simulation)
    simulation.run_until_idle()
    if recorder:
        recorder.close()
    return mean(request.wait_s + request.duration_s for requests in clients for request in requests)


def run_simulate(*arguments):
    return subprocess.run([sys.executable, "-m", "hotseat.cli", "simulate", *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("workload", [submit_agent_loops, submit_pipeline, submit_independent_requests])
@pytest.mark.parametrize("budget", [24 * GIB, 32 * GIB, 48 * GIB])
def test_replay_predicts_latency_under_another_budget(tmp_path, workload, budget):
    measure_latency_s(workload, 24 * GIB, tmp_path / "record")
    predicted = Recording(read_rows(tmp_path / "record")).replay(budget)
    assert predicted.mean_latency_s == pytest.approx(measure_latency_s(workload, budget), rel=0.15)


def test_second_run_appends_and_truncated_last_line_is_ignored(tmp_path):
    path = tmp_path / "record"
    for _ in range(2):
        measure_latency_s(submit_agent_loops, 24 * GIB, path)
    path.write_text(path.read_text() + '{"row": "requ')
    assert Recording(read_rows(path)).replay().requests == 72


@pytest.mark.parametrize("text", [WRITTEN_WORKLOAD, "\ufeff" + WRITTEN_WORKLOAD.replace("\n", "\r\n\r\n")])
def test_command_compares_budgets_on_a_written_workload(tmp_path, text):
    (tmp_path / "workload").write_bytes(text.encode())
    results = json.loads(
        run_simulate(tmp_path / "workload", "--budget", "8G", "--budget", "24G", "--budget", "48G", "--json").stdout
    )
    assert results["8 GiB"]["refused"] == 2
    assert [results[size]["worst_wait_s"] for size in ("24 GiB", "48 GiB")] == [pytest.approx(55, abs=3), 20]
    assert "worst wait" in run_simulate(tmp_path / "workload").stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no finished request"),
        pytest.param('{"x": ' + "[" * 1000 + "\n", "line 1: JSON is nested too deeply", id="deep"),
        ("models:\n  a: 1\n", "line 1"),
        ('{"row": "start", "version": 2}\n', "version 2"),
        (WRITTEN_WORKLOAD.replace('"work_s": 30', '"work_s": -1'), "line 4"),
        (WRITTEN_WORKLOAD.replace('"size_bytes": 17179869184, ', ""), "no size for a, b"),
    ],
)
def test_invalid_recording_error_names_the_cause(tmp_path, text, cause):
    (tmp_path / "workload").write_text(text)
    with pytest.raises(Error, match=cause):
        Recording(read_rows(tmp_path / "workload")).replay(24 * GIB)
