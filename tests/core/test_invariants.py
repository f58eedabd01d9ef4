import pytest
from msgspec.structs import replace

from hotseat import Closed, Deadlock, LoadFailed, ModelTooLarge, UnknownModel, WorkerLost
from hotseat.core import (
    DEVICE,
    RAM,
    UNKNOWN_CAPACITY,
    WHOLE_DEVICE,
    DeviceSpec,
    GroupRules,
    MachineSpec,
    ModelSpec,
    ShutdownRequested,
    SpecsChanged,
    TierSpec,
    UnloadRequested,
    get_learned_stats,
    is_empty,
)
from hotseat.errors import OutOfMemory
from hotseat.simulator import SimulatedTask
from tests.core.factories import (
    LOAD,
    OFFLOAD,
    UNLOAD,
    build_model,
    build_simulation,
    build_torch_model,
    get_device_name,
    start_client_loop,
)

GIB = 1 << 30


@pytest.mark.parametrize(
    "event",
    [
        UnloadRequested("a"),
        ShutdownRequested(),
        SpecsChanged(removed_models=("a",)),
        SpecsChanged((build_model("a", backend_config="new"),)),
    ],
)
def test_leased_replica_is_not_unloaded_until_its_lease_ends(event):
    simulation = build_simulation(build_model("a", ttl_s=1))
    simulation.submit_request("a", duration_s=60)
    simulation.send_event_at(10, event)
    simulation.run_until(64)
    assert not simulation.list_transitions(UNLOAD)
    simulation.run_until(66)
    assert simulation.driver.query(is_empty)


def test_ttl_counts_from_lease_end_and_request_during_unload_reloads_the_model():
    simulation = build_simulation(build_model("a", ttl_s=10))
    simulation.submit_request("a", duration_s=60)
    late_request = simulation.submit_request("a", at_s=75.5)
    simulation.run_until_idle()
    assert late_request.granted_at_s == 75 + 1 + 5


def test_bound_replica_survives_an_unload_request():
    simulation = build_simulation(build_model("a"), build_model("b"), starvation_timeout_s=0)
    first = simulation.submit_request("a", duration_s=1)
    simulation.submit_request("b", at_s=1, priority=5)
    simulation.send_event_at(2, UnloadRequested())
    simulation.run_until_idle()
    assert first.granted_at_s == 5 and simulation.list_transitions(LOAD) == ["a", "b"]


def test_multi_model_request_is_granted_atomically():
    simulation = build_simulation(
        build_model("a", 10), build_model("b", 10), build_model("c", 10), build_model("d", 10)
    )
    pairs = [simulation.submit_request("a", "b", duration_s=3), simulation.submit_request("d", "c", duration_s=3)]
    simulation.run_until_idle()
    assert simulation.list_transitions(LOAD) == ["a", "b", "d", "c"]
    assert [replica.model.name for replica in pairs[1].request.lease.replicas] == ["d", "c"]


def test_cancelled_request_loads_nothing_and_retry_joins_the_running_load():
    simulation = build_simulation(build_model("a"), build_model("b"))
    cancelled, other = simulation.submit_request("a"), simulation.submit_request("b", at_s=1)
    simulation.clock.call_at(2, lambda: (simulation.end_request(cancelled), simulation.end_request(other)))
    retry = simulation.submit_request("a", at_s=3)
    simulation.run_until_idle()
    assert simulation.list_transitions(LOAD) == ["a"] and retry.granted_at_s == 5


@pytest.mark.parametrize("starvation_timeout_s", [None, 20])
def test_continuously_busy_model_is_drained_for_a_starving_request(starvation_timeout_s):
    simulation = build_simulation(build_model("busy"), build_model("rare"), starvation_timeout_s=starvation_timeout_s)
    for client in range(3):
        start_client_loop(simulation, ["busy"] * 200, duration_s=2, gap_s=0, at_s=client * 0.7)
    rare = simulation.submit_request("rare", at_s=30)
    simulation.run_until_idle()
    starvation_timeout_s = starvation_timeout_s or 3 * (5 + 5)
    assert starvation_timeout_s <= rare.wait_s <= starvation_timeout_s + 2 + 1 + 5


def test_low_priority_request_is_boosted_after_the_timeout():
    simulation = build_simulation(build_model("a", slots=1))
    start_client_loop(simulation, "a" * 500, duration_s=1, gap_s=0, priority=1)
    start_client_loop(simulation, "a" * 500, duration_s=1, gap_s=0, priority=1)
    low = simulation.submit_request("a", at_s=10)
    simulation.run_until_idle()
    assert 300 <= low.wait_s <= 301


def test_nothing_drains_for_a_request_that_also_waits_for_a_reservation():
    simulation = build_simulation(build_model("small", 4), build_model("large", 22), starvation_timeout_s=5)
    simulation.submit_request(duration_s=1000, memory_bytes=8)
    large = simulation.submit_request("large", at_s=10)
    small = start_client_loop(simulation, ["small"] * 400, duration_s=1, gap_s=1, at_s=20)
    simulation.run_until_idle()
    assert max(request.wait_s for request in small) == 5 and large.granted_at_s < 1010


def test_holder_that_blocks_a_starving_request_may_still_acquire():
    simulation = build_simulation(
        build_model("a", 10), build_model("b", 10), build_model("big", 24), starvation_timeout_s=1
    )
    simulation.submit_request("a", duration_s=100, owner="me")
    simulation.submit_request("big", at_s=6)
    inner = simulation.submit_request("b", at_s=20, owner="me")
    simulation.run_until_idle()
    assert inner.wait_s == 5


def test_owner_is_exempt_from_its_own_concurrency_limits():
    simulation = build_simulation(build_model("a", slots=1), max_running=1)
    simulation.submit_request("a", duration_s=50, is_exclusive=True, owner="me", caller="thread")
    again = simulation.submit_request("a", at_s=10, is_exclusive=True, owner="me", caller="thread")
    simulation.run_until_idle()
    assert again.wait_s == 0


def test_deadlock_fails_the_youngest_request_immediately():
    simulation = build_simulation(
        build_model("a"), build_model("b"), build_model("c", 1, slots=1), build_model("d", 1, slots=1)
    )
    simulation.submit_request("a", duration_s=50, owner="one")
    oversized = simulation.submit_request("b", at_s=10, owner="one")
    for owner, first in [("two", "c"), ("three", "d")]:
        simulation.submit_request(first, duration_s=50, owner=owner)
    older, younger = (
        simulation.submit_request("d", at_s=10, owner="two"),
        simulation.submit_request("c", at_s=11, owner="three"),
    )
    simulation.run_until_idle()
    assert isinstance(oversized.error, Deadlock) and "b while holding a" in str(oversized.error)
    assert isinstance(younger.error, Deadlock) and younger.ended_at_s == 11 and older.granted_at_s == 55


def test_two_callers_of_one_owner_use_a_slot_in_sequence():
    simulation = build_simulation(build_model("outer", 1), build_model("inner", 1, slots=1))
    simulation.submit_request("outer", duration_s=50, owner="me", caller="parent")
    tasks = [simulation.submit_request("inner", at_s=10, duration_s=1, owner="me", caller=task) for task in range(2)]
    simulation.run_until_idle()
    assert [task.granted_at_s for task in tasks] == [15, 16]


def test_unschedulable_request_fails_immediately_and_evicts_nothing():
    simulation = build_simulation(build_model("coder", GIB), build_model("huge", 30 * GIB), device_sizes=[24 * GIB])
    simulation.submit_request("coder")
    huge, typo = simulation.submit_request("huge", at_s=10), simulation.submit_request("codre", at_s=10)
    simulation.run_until_idle()
    assert isinstance(huge.error, ModelTooLarge) and huge.ended_at_s == 10 and not simulation.list_transitions(UNLOAD)
    assert "30 GiB" in str(huge.error) and "24 GiB" in str(huge.error)
    assert isinstance(typo.error, UnknownModel) and "'coder'" in str(typo.error)


def test_failing_model_backs_off_and_stops_evicting_healthy_models():
    simulation = build_simulation(build_model("good"), build_model("bad"), load_s=1)
    cause = RuntimeError("bad flag")
    simulation.load = lambda replica: SimulatedTask(1, cause if replica.model.name == "bad" else None)
    requests = start_client_loop(simulation, ["good", "bad"] * 300, duration_s=0.1, gap_s=0.4)
    simulation.run_until_idle()
    assert all(isinstance(bad.error, LoadFailed) and bad.error.__cause__ is cause for bad in requests[1::2])
    assert simulation.list_transitions(LOAD).count("good") < 15


def test_out_of_memory_load_is_retried_with_more_capacity_and_size_is_learned():
    simulation = build_simulation(build_model("old", 10), build_model("new", 10))
    simulation.load = lambda replica: SimulatedTask(
        1, OutOfMemory() if len(simulation.driver.get_status().seats) > 1 else None
    )
    simulation.submit_request("old")
    new = simulation.submit_request("new", at_s=10)
    simulation.run_until_idle()
    assert new.granted_at_s and simulation.list_transitions(LOAD) == ["old", "new", "new"]
    assert simulation.driver.query(get_learned_stats)["new"].oom_floor_bytes > 14


def test_overcommitment_evicts_idle_replicas_only():
    simulation = build_simulation(build_model("busy", 10), build_model("idle", 10), build_model("next", 4))
    busy = simulation.submit_request("busy", duration_s=100)
    simulation.submit_request("idle")
    simulation.send_event_at(10, SpecsChanged(machine=MachineSpec((DeviceSpec("gpu0", 24, external_bytes=16),))))
    waiting = simulation.submit_request("next", at_s=20)
    simulation.run_until(100)
    assert simulation.list_transitions(UNLOAD) == ["idle"] and waiting.granted_at_s is None
    simulation.run_until_idle()
    assert waiting.granted_at_s > busy.ended_at_s


def test_model_of_unknown_size_loads_alone_until_it_is_measured():
    simulation = build_simulation(build_model("known", 4), build_model("new", WHOLE_DEVICE))
    simulation.submit_request("known")
    simulation.submit_request("new", at_s=10)
    simulation.send_event_at(20, SpecsChanged((build_model("new", 8),)))
    simulation.submit_request("known", at_s=30)
    simulation.run_until_idle()
    assert (
        simulation.list_transitions(UNLOAD) == ["known"] and simulation.driver.get_status().devices[0].used_bytes == 12
    )


def test_colocation_rules_apply_when_sizes_are_unknown():
    simulation = build_simulation(
        ModelSpec("a"), ModelSpec("b"), device_sizes=[UNKNOWN_CAPACITY], colocation_rules=GroupRules()
    )
    start_client_loop(simulation, "ab", duration_s=1, gap_s=0)
    simulation.submit_request(at_s=50, memory_bytes=1)
    simulation.run_until_idle()
    assert simulation.list_transitions(UNLOAD) == ["a", "b"]


def test_offloaded_replica_keeps_its_residual_memory_and_is_unloaded_for_ram():
    offloadable = ModelSpec("offloadable", {DEVICE: 20}, offload_tiers=(TierSpec({DEVICE: 1, RAM: 20}),))
    simulation = build_simulation(
        offloadable, build_model("other"), ModelSpec("ram_heavy", {RAM: 20}), limits={RAM: 30}
    )
    start_client_loop(simulation, ["offloadable", "other"], duration_s=1, gap_s=0)
    simulation.run_until_idle()
    assert (
        simulation.list_transitions(OFFLOAD) == ["offloadable"]
        and simulation.driver.get_status().devices[0].used_bytes == 17
    )
    simulation.submit_request("ram_heavy")
    simulation.run_until_idle()
    assert simulation.list_transitions(UNLOAD) == ["offloadable"]


def test_divisible_replica_is_offloaded_partly_and_shared_memory_counts_once():
    simulation = build_simulation(*(build_torch_model(name, 12, shared_bytes={"encoder": 4}) for name in "ab"))
    start_client_loop(simulation, "ab", duration_s=1, gap_s=0)
    simulation.run_until_idle()
    status = simulation.driver.get_status()
    assert (status.models["a"].state, status.models["a"].resident_bytes) == ("parked", 8 + 4)
    assert status.devices[0].used_bytes == 24


def test_models_shrink_to_their_minimum_size_before_a_request_fails():
    simulation = build_simulation(*(build_torch_model(name, 14, min_device_bytes=11) for name in "ab"))
    both = simulation.submit_request("a", "b")
    simulation.run_until_idle()
    assert both.granted_at_s and not both.error


def test_lost_device_fails_its_leases_and_waiting_requests_run_elsewhere():
    simulation = build_simulation(build_model("a", slots=1), device_sizes=[24, 24])
    running, waiting = simulation.submit_request("a", duration_s=100), simulation.submit_request("a", at_s=1)
    simulation.send_event_at(10, SpecsChanged(machine=MachineSpec((DeviceSpec("gpu1", 24),))))
    simulation.run_until_idle()
    assert isinstance(running.error, WorkerLost) and get_device_name(waiting) == "gpu1"


def test_replica_offloaded_on_a_full_device_is_reloaded_elsewhere():
    simulation = build_simulation(build_torch_model("a"), device_sizes=[24, 24])
    request = simulation.submit_request("a")
    overcommitted = MachineSpec((DeviceSpec("gpu0", 24, external_bytes=20), DeviceSpec("gpu1", 24)))
    simulation.send_event_at(1, SpecsChanged(machine=overcommitted))
    simulation.run_until_idle()
    assert get_device_name(request) == "gpu1"


def test_shutdown_fails_every_waiting_request():
    simulation = build_simulation(build_model("a"), build_model("b"))
    running, waiting, late = (
        simulation.submit_request("a", duration_s=20),
        simulation.submit_request("b", at_s=1),
        simulation.submit_request("a", at_s=11),
    )
    simulation.send_event_at(10, ShutdownRequested())
    simulation.run_until_idle()
    assert running.ended_at_s == 25 and [type(client.error) for client in (waiting, late)] == [Closed, Closed]


def test_waiting_request_reports_its_block_reason():
    chat, coder = build_model("chat", 18 * GIB), replace(build_model("coder", 18 * GIB), starvation_timeout_s=13)
    simulation = build_simulation(chat, coder, device_sizes=[24 * GIB])
    for _ in range(2):
        simulation.submit_request("chat", duration_s=30)
    simulation.submit_request("coder", at_s=10)
    simulation.run_until(14)
    [request] = simulation.driver.get_status().queue
    assert request.reason == "needs 18 GiB on gpu0, 6 GiB free; chat is serving 2 requests and drains in 9 s"


def test_label_cannot_forge_a_log_line():
    simulation = build_simulation(build_model("a"))
    simulation.submit_request("a")
    simulation.submit_request(at_s=10, memory_bytes=20, label="x\nload b: \x1b[31m")
    simulation.run_until_idle()
    assert all(
        line.isprintable() and not line.startswith("load b") for line in simulation.format_history().splitlines()
    )


def test_holder_is_not_queued_behind_a_nested_request_that_waits_for_it():
    simulation = build_simulation(build_model("d", slots=2), starvation_timeout_s=0)
    for owner in "xy":
        simulation.submit_request("d", duration_s=50, owner=owner, caller=owner)
    alone = simulation.submit_request("d", at_s=10, is_exclusive=True, owner="x", caller="x")
    again = simulation.submit_request("d", at_s=11, owner="y", caller="y")
    simulation.run_until(20)
    assert again.wait_s == 0 and alone.granted_at_s is None


def test_colocation_rules_apply_per_node_and_reservation_may_name_its_device():
    simulation = build_simulation(ModelSpec("a"), ModelSpec("b"))
    simulation.driver.send(
        SpecsChanged(
            machine=MachineSpec(
                (DeviceSpec("one", node="1"), DeviceSpec("two", node="2")), colocation_rules=GroupRules()
            )
        )
    )
    start_client_loop(simulation, "ab", duration_s=1, gap_s=0)
    simulation.run_until_idle()
    assert not simulation.list_transitions(UNLOAD)
    simulation.submit_request(memory_bytes=1, devices=("two",))
    simulation.run_until_idle()
    assert simulation.list_transitions(UNLOAD) == ["b"]


def test_small_model_is_backfilled_if_that_does_not_delay_a_large_one():
    simulation = build_simulation(
        build_model("old", 16), build_model("new", 16), build_model("small", 8), starvation_timeout_s=1
    )
    simulation.submit_request("old", duration_s=100)
    simulation.submit_request("old", duration_s=30)
    new, small = simulation.submit_request("new", at_s=10), simulation.submit_request("small", at_s=40, duration_s=200)
    simulation.run_until_idle()
    assert small.wait_s == 5 and new.granted_at_s <= 105 + 3 + 1 + 5


@pytest.mark.parametrize(("returns_at_s", "is_served"), [(15, True), (25, False)])
def test_request_waits_for_a_lost_node_until_the_timeout(returns_at_s, is_served):
    simulation = build_simulation(build_model("a"))
    cluster = SpecsChanged(machine=MachineSpec((DeviceSpec("far", 24, node="far"),)))
    simulation.driver.send(cluster)
    simulation.send_event_at(10, SpecsChanged(machine=MachineSpec(())))
    simulation.send_event_at(returns_at_s, cluster)
    request = simulation.submit_request("a", at_s=11)
    simulation.run_until_idle()
    assert (request.granted_at_s is not None) == is_served and (is_served or "no device" in str(request.error))


def test_load_that_needs_stable_memory_overlaps_no_other_transition_on_its_device():
    models = [build_model(name, 4, devices=("gpu0",)) for name in ("before", "after")]
    profiling = build_model("profiling", 4, devices=("gpu0",), needs_stable_memory=True)
    elsewhere = build_model("elsewhere", 4, devices=("gpu1",))
    simulation = build_simulation(*models, profiling, elsewhere, device_sizes=[24, 24])
    names = ["before", "profiling", "after", "elsewhere"]
    clients = [simulation.submit_request(name, at_s=index) for index, name in enumerate(names)]
    simulation.send_event_at(6, UnloadRequested("before"))
    simulation.run_until(9)
    assert not simulation.list_transitions(UNLOAD)
    simulation.run_until_idle()
    assert [client.granted_at_s for client in clients] == [5, 10, 15, 8]
    assert simulation.driver.query(get_learned_stats)["after"].load_s == 5


def test_request_that_awaits_an_eviction_does_not_bind_another_requests_load():
    simulation = build_simulation(build_model("a"), build_model("idle", 8))
    simulation.submit_request("idle")
    first = simulation.submit_request("a", at_s=10)
    second = simulation.submit_request("a", at_s=10, memory_bytes=4)
    simulation.run_until(10.5)
    [replica] = first.request.bindings
    assert list(replica.bindings) == [first.request] and simulation.list_transitions(UNLOAD) == ["idle"]
    simulation.run_until_idle()
    assert first.granted_at_s == second.granted_at_s == 15
