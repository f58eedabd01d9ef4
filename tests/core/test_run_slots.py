"""Leases that release their run slot early, and reclaimable reservations."""

import pytest

from hotseat.core import RunSlotReleased
from tests.core.factories import build_model, build_simulation


def start_two_phase_request(simulation, **spec_fields):
    """It is granted at 5 s, releases its run slot at 20 s, and ends at 105 s."""
    client = simulation.submit_request("a", at_s=0, duration_s=100, **spec_fields)
    for at_s in (20, 21, 200):
        simulation.send_event_at(at_s, RunSlotReleased(client.request))


@pytest.mark.parametrize(
    ("max_running", "is_first_exclusive", "is_second_exclusive"),
    [(1, False, False), (None, True, False), (None, False, True), (None, True, True)],
)
def test_next_request_starts_when_the_run_slot_is_released(max_running, is_first_exclusive, is_second_exclusive):
    simulation = build_simulation(
        build_model("a", 8), build_model("b", 8), load_s={"a": 5, "b": 0}, max_running=max_running
    )
    start_two_phase_request(simulation, is_exclusive=is_first_exclusive)
    second = simulation.submit_request("b", at_s=6, duration_s=1, is_exclusive=is_second_exclusive)
    simulation.run_until_idle()
    assert second.granted_at_s == 20, simulation.format_history()


@pytest.mark.parametrize(("name", "expected_s"), [("a", 105), ("b", 105 + 1 + 5)])
def test_model_and_its_slot_are_kept_after_the_run_slot_is_released(name, expected_s):
    simulation = build_simulation(build_model("a", slots=1), build_model("b"), max_running=1)
    start_two_phase_request(simulation)
    second = simulation.submit_request(name, at_s=6, duration_s=1)
    simulation.run_until_idle()
    assert second.granted_at_s == expected_s, simulation.format_history()


@pytest.mark.parametrize("is_reclaimable", [True, False])
def test_reclaimable_reservation_is_preempted_by_a_lower_priority(is_reclaimable):
    simulation = build_simulation(build_model("a"))
    options = {"memory_bytes": 16, "step_s": 50, "can_offload_memory": True, "is_reclaimable": is_reclaimable}
    holder = simulation.submit_request(at_s=0, duration_s=100, **options)
    simulation.submit_request("a", at_s=1, duration_s=1, priority=-5)
    simulation.run_until(1.01)
    assert holder.request.lease.preemptor == ("a" if is_reclaimable else None), simulation.format_history()
