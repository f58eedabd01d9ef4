"""The three motivating scenarios: a router that thrashes, workers that evict each other, and a preempted job."""

import pytest

from hotseat.core import DEVICE, WORKERS, DeviceSpec, MachineSpec, ModelSpec, SpecsChanged, TierSpec
from tests.core.factories import (
    LOAD,
    RESTORE,
    UNLOAD,
    build_model,
    build_simulation,
    build_torch_model,
)


def test_two_models_that_do_not_fit_together_are_loaded_once_each():
    simulation = build_simulation(build_model("a"), build_model("b"))
    first, second = simulation.submit_request("a", duration_s=60), simulation.submit_request("b", at_s=1, duration_s=1)
    simulation.run_until_idle()
    assert simulation.list_transitions(LOAD) == ["a", "b"]
    assert (first.granted_at_s, second.granted_at_s) == (5, 5 + 60 + 1 + 5), simulation.format_history()


def test_eviction_follows_total_memory_and_not_model_count():
    simulation = build_simulation(
        build_model("a", 4), build_model("b", 4), build_model("c", 4), build_model("d", 4), build_model("big", 15)
    )
    for index, name in enumerate(["a", "b", "c", "d", "big"]):
        simulation.submit_request(name, at_s=10 * index)
    simulation.run_until_idle()
    assert len(simulation.list_transitions(UNLOAD)) == 2


def build_worker_scenario(worker_count):
    def build_worker_model(name, **fields):
        return ModelSpec(
            name, {WORKERS: 1, DEVICE: 10}, (TierSpec({WORKERS: 1}),), loads_offloaded=True, slots=1, **fields
        )

    models = [
        *map(build_worker_model, map(str, range(186))),
        build_worker_model("alone", is_exclusive=True),
        build_model("safety", 2, is_service=True),
    ]
    simulation = build_simulation(*models, limits={WORKERS: worker_count}, max_running=2, max_loading=2)
    simulation.submit_request("safety")
    simulation.submit_request("0", duration_s=1)
    long_job = simulation.submit_request("alone", at_s=20, duration_s=600)
    return simulation, long_job, [simulation.submit_request(name, at_s=300, duration_s=30) for name in ("1", "2")]


def test_each_queued_model_is_preloaded_once_while_an_exclusive_job_runs():
    simulation, long_job, queued = build_worker_scenario(worker_count=3)
    check = simulation.submit_request("safety", at_s=400, duration_s=1)
    simulation.run_until(600)
    assert simulation.list_transitions(LOAD)[3:] == ["1", "2"] and simulation.list_transitions(UNLOAD) == ["0"]
    assert [simulation.driver.get_status().models[name].state for name in "12"] == ["parked", "parked"]
    assert check.wait_s == 0
    simulation.run_until_idle()
    assert [job.granted_at_s for job in queued] == [long_job.ended_at_s + 1] * 2, simulation.format_history()
    assert len(simulation.list_transitions(LOAD)) == 5


def test_with_two_workers_one_model_is_preloaded_and_the_other_waits():
    simulation, _, queued = build_worker_scenario(worker_count=2)
    simulation.run_until(600)
    assert simulation.list_transitions(LOAD)[3:] == ["1"]
    simulation.run_until_idle()
    assert simulation.list_transitions(LOAD)[3:] == ["1", "2"] and all(job.ended_at_s for job in queued)


def submit_generation(simulation, *models, **fields):
    return simulation.submit_request(*models, duration_s=100, step_s=1, label="Generation", **fields)


def test_preempted_holder_pauses_at_its_next_step_and_resumes():
    simulation = build_simulation()
    long_job = submit_generation(simulation, is_exclusive=True)
    tool = simulation.submit_request(at_s=10.5, duration_s=3, is_exclusive=True, priority=1, label="Upscaler")
    new_request = simulation.submit_request(at_s=12, is_exclusive=True)
    simulation.run_until(10.9)
    assert long_job.request.lease.preemptor == "Upscaler"
    simulation.run_until(12.5)
    assert long_job.request.lease.is_paused
    simulation.run_until_idle()
    assert (tool.granted_at_s, long_job.ended_at_s, new_request.granted_at_s) == (11, 103, 103)


def test_holder_that_ends_while_paused_frees_everything():
    simulation = build_simulation()
    long_job = submit_generation(simulation, is_exclusive=True)
    simulation.submit_request(at_s=1.5, duration_s=10, is_exclusive=True, priority=1)
    simulation.clock.call_at(5, lambda: simulation.end_request(long_job))
    after = simulation.submit_request(at_s=6, is_exclusive=True)
    simulation.run_until_idle()
    assert after.granted_at_s == 12


def test_preemptions_nest():
    simulation = build_simulation()
    jobs = [
        submit_generation(simulation, is_exclusive=True, priority=priority, at_s=10.5 * priority)
        for priority in range(3)
    ]
    simulation.run_until_idle()
    assert [round(job.ended_at_s) for job in jobs] == [300, 211, 121]


def test_paused_holders_weights_are_offloaded_and_restored_before_it_resumes():
    simulation = build_simulation(build_torch_model("video", 20), build_torch_model("tool", 10))
    long_job = submit_generation(simulation, "video")
    tool = simulation.submit_request("tool", at_s=20, duration_s=2, priority=1)
    simulation.run_until_idle()
    assert tool.wait_s < 8 and len(long_job.resume_requests) == 1
    assert simulation.list_transitions(RESTORE) == ["video", "tool", "video"] and not simulation.list_transitions(
        UNLOAD
    )


@pytest.mark.parametrize(("can_offload_memory", "pause_count"), [(True, 1), (False, 0)])
def test_nothing_is_preempted_unless_that_unblocks_the_preemptor(can_offload_memory, pause_count):
    simulation = build_simulation(build_model("chat"))
    training = submit_generation(simulation, memory_bytes=20, can_offload_memory=can_offload_memory)
    chat = simulation.submit_request("chat", at_s=10, priority=1)
    simulation.run_until_idle()
    assert len(training.resume_requests) == pause_count and (chat.granted_at_s < 20) == can_offload_memory


def test_stream_of_short_jobs_cannot_starve_a_paused_holder():
    simulation = build_simulation(starvation_timeout_s=30)
    long_job = submit_generation(simulation, is_exclusive=True)
    for second in range(1, 2000):
        simulation.submit_request(at_s=second, duration_s=1.1, is_exclusive=True, priority=1)
    simulation.run_until(1500)
    assert long_job.ended_at_s


def test_unresponsive_holder_does_not_keep_another_paused():
    simulation = build_simulation()
    responsive = submit_generation(simulation, memory_bytes=1)
    simulation.submit_request(duration_s=500, step_s=400, memory_bytes=1)
    simulation.submit_request(at_s=5, is_exclusive=True, priority=1)
    simulation.run_until_idle()
    assert len(responsive.resume_requests) == 1 and responsive.ended_at_s < 115


def test_starvation_does_not_preempt():
    simulation = build_simulation(starvation_timeout_s=1)
    long_job = submit_generation(simulation, is_exclusive=True)
    waiter = simulation.submit_request(at_s=1, is_exclusive=True)
    simulation.run_until_idle()
    assert not long_job.resume_requests and waiter.granted_at_s == 100


def test_paused_lease_resumes_out_of_order_when_a_holder_waits_for_its_slot():
    simulation = build_simulation(build_torch_model("b", slots=1), build_torch_model("c"), build_torch_model("d", 1))
    first = submit_generation(simulation, "b")
    submit_generation(simulation, "c", at_s=10, priority=1, is_exclusive=True)
    simulation.submit_request("d", at_s=30, duration_s=1000, priority=2, owner="y")
    inner = simulation.submit_request("b", at_s=50, owner="y")
    simulation.run_until(500)
    assert first.resume_requests and inner.granted_at_s >= first.ended_at_s


def test_paused_holder_stays_paused_while_short_requests_finish():
    simulation = build_simulation(build_torch_model("a", 20))
    long_job = submit_generation(simulation, "a")
    simulation.submit_request("a", at_s=10, duration_s=5)
    tool = simulation.submit_request(at_s=11.5, duration_s=1, memory_bytes=8, is_exclusive=True, priority=1)
    simulation.run_until_idle()
    assert len(long_job.resume_requests) == 1 and tool.granted_at_s == 15


def build_external_usage_event(external_bytes):
    return SpecsChanged(machine=MachineSpec((DeviceSpec("gpu0", 24, external_bytes),)))


def test_lower_priority_holder_resumes_first_when_the_higher_needs_its_memory():
    simulation = build_simulation()
    low = submit_generation(simulation, memory_bytes=12)
    medium = submit_generation(
        simulation, at_s=1.5, memory_bytes=12, priority=1, is_exclusive=True, can_offload_memory=True
    )
    simulation.submit_request(at_s=4.5, duration_s=5, memory_bytes=6, priority=2)
    simulation.send_event_at(7, build_external_usage_event(3))
    simulation.run_until_idle()
    assert (low.ended_at_s, medium.ended_at_s) == (105, 202), simulation.format_history()
    assert not any(request.error for request in low.resume_requests + medium.resume_requests)


def test_holder_that_other_programs_keep_paused_does_not_block_new_requests():
    simulation = build_simulation(build_model("small", 2))
    holder = submit_generation(simulation, memory_bytes=20, can_offload_memory=True)
    simulation.submit_request(at_s=1.5, duration_s=5, memory_bytes=8, priority=1)
    simulation.send_event_at(3, build_external_usage_event(10))
    client = simulation.submit_request("small", at_s=20)
    simulation.send_event_at(60, build_external_usage_event(0))
    simulation.run_until_idle()
    assert (client.wait_s, holder.ended_at_s) == (5, 60 + 98), simulation.format_history()


def test_paused_holder_evicts_an_idle_replica_that_only_later_requests_wait_for():
    simulation = build_simulation(build_model("chat"))
    holder = submit_generation(simulation, memory_bytes=20, can_offload_memory=True)
    simulation.submit_request("chat", at_s=1.5, duration_s=30, priority=1)
    later = simulation.submit_request("chat", at_s=10)
    simulation.run_until_idle()
    assert holder.ended_at_s == 2 + 5 + 30 + 1 + 98 and later.granted_at_s > holder.ended_at_s


def test_holder_that_yields_is_evicted_although_an_earlier_request_also_waits_for_its_memory():
    simulation = build_simulation(build_model("loading", 4), build_model("large", 24), load_s=20)
    holder = submit_generation(simulation, memory_bytes=20, can_offload_memory=True)
    simulation.submit_request("loading")
    simulation.submit_request("large", at_s=1, priority=2)
    preemptor = simulation.submit_request(at_s=2.5, duration_s=5, memory_bytes=6, priority=1)
    simulation.run_until(7)
    assert (preemptor.granted_at_s, len(holder.resume_requests)) == (3, 1), simulation.format_history()
