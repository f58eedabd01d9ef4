"""With thousands of queues, a decision examines a bounded number of them and is still right."""

import pytest

from hotseat import Deadlock
from hotseat.core import DEVICE, ModelSpec, cycle
from tests.core.bursts import BURSTS, build_unvalidated_simulation, submit_distinct_priorities

REQUEST_COUNT = 500


@pytest.mark.parametrize("submit", BURSTS.values(), ids=BURSTS)
def test_queues_examined_per_request_are_bounded(submit, monkeypatch):
    examined, serve_queue = [], cycle.SchedulingCycle._serve_queue
    monkeypatch.setattr(cycle.SchedulingCycle, "_serve_queue", lambda *args: examined.append(1) or serve_queue(*args))
    simulation, clients = submit(REQUEST_COUNT)
    simulation.run_until_idle()
    assert all(client.granted_at_s is not None for client in clients)
    assert len(examined) < 80 * REQUEST_COUNT


def test_distinct_priorities_are_served_in_exact_order_without_delay():
    simulation, clients = submit_distinct_priorities(REQUEST_COUNT)
    simulation.run_until_idle()
    clients.sort(key=lambda client: -client.request.priority)
    assert [client.granted_at_s for client in clients] == pytest.approx([0.001 * (1 + i) for i in range(len(clients))])


def test_deferred_queue_is_served_although_every_queue_before_it_is_blocked():
    blocked = [ModelSpec(str(index), {DEVICE: 16}, devices=("gpu0",)) for index in range(200)]
    other = ModelSpec("other", {DEVICE: 16}, devices=("gpu1",))
    simulation = build_unvalidated_simulation(*blocked, other, device_sizes=(24, 24))
    simulation.submit_request(memory_bytes=24, devices=("gpu0",), duration_s=1000)
    simulation.submit_request(memory_bytes=24, devices=("gpu1",), duration_s=10)
    for model in blocked:
        simulation.submit_request(model.name, at_s=1, priority=1)
    client = simulation.submit_request("other", at_s=2)
    simulation.run_until(100)
    assert 10 < client.granted_at_s < 11


def test_deadlock_between_deferred_queues_is_detected():
    others = [ModelSpec(str(index), {DEVICE: 1}, slots=1) for index in range(50)]
    models = [ModelSpec(name, {DEVICE: 1}, slots=1) for name in "ab"]
    simulation = build_unvalidated_simulation(*others, *models, device_sizes=[100])
    for model in others * 2:
        simulation.submit_request(model.name, priority=1, duration_s=1000)
    for name in "ab":
        simulation.submit_request(name, owner=name, caller=name, duration_s=1000)
    simulation.submit_request("b", owner="a", caller="a", at_s=1)
    younger = simulation.submit_request("a", owner="b", caller="b", at_s=2)
    simulation.run_until(3)
    assert isinstance(younger.error, Deadlock)
