"""The scheduling policy, mostly at load times from 50 ms to 2 minutes."""

from random import Random

import pytest

from hotseat.core import (
    DEVICE,
    ModelSpec,
    NoticeKind,
    TierSpec,
    rank_models_by_cost,
)
from tests.core.factories import (
    LOAD,
    OFFLOAD,
    UNLOAD,
    build_model,
    build_simulation,
    get_device_name,
    list_notices,
    start_client_loop,
)

at_any_load_time = pytest.mark.parametrize("load_s", [0.05, 2, 120])


@at_any_load_time
def test_agent_loops_get_a_grace_period(load_s):
    simulation = build_simulation(build_model("a"), build_model("b"), load_s=load_s, unload_s=0)
    for name in "ab":
        start_client_loop(simulation, name * 10, duration_s=load_s / 20, gap_s=load_s / 50)
    simulation.run_until_idle()
    assert simulation.list_transitions(LOAD) == ["a", "b"], simulation.format_history()


@at_any_load_time
def test_independent_requests_rarely_get_a_grace_period(load_s):
    rng = Random(1)
    simulation = build_simulation(*map(build_model, "abc"), load_s=load_s, unload_s=0)
    for _ in range(200):
        simulation.submit_request(rng.choice("abc"), at_s=rng.uniform(0, 400 * load_s), duration_s=load_s / 4)
    simulation.run_until_idle()
    assert len(list_notices(simulation, NoticeKind.GRACE_PERIOD)) < len(simulation.list_transitions(LOAD)) / 4


@at_any_load_time
def test_single_client_never_waits_for_a_grace_period(load_s):
    simulation = build_simulation(build_model("a"), build_model("b"), load_s=load_s, unload_s=0)
    requests = start_client_loop(simulation, "aaaaabbbaaaaaaabbabbbb", duration_s=load_s / 10, gap_s=load_s / 4)
    simulation.run_until_idle()
    assert max(request.wait_s for request in requests) == pytest.approx(load_s)


@at_any_load_time
def test_queue_with_the_highest_service_rate_goes_first(load_s):
    simulation = build_simulation(*map(build_model, ["first", "few", "many"]), load_s=load_s, unload_s=0)
    for name in ["first", "few", "many", "many", "many"]:
        simulation.submit_request(name, duration_s=load_s / 10)
    simulation.run_until_idle()
    assert simulation.list_transitions(LOAD) == ["first", "many", "few"]


def test_victim_is_cheap_to_reload_and_rarely_requested():
    models = [build_model(name, 8) for name in ("slow", "quick", "popular", "new")]
    simulation = build_simulation(*models, load_s={"slow": 60, "quick": 2, "popular": 2, "new": 2})
    start_client_loop(simulation, ["popular", "slow", "popular", "quick", "popular", "new"], duration_s=1, gap_s=1)
    simulation.run_until_idle()
    assert simulation.list_transitions(UNLOAD) == ["quick"]


def test_one_large_victim_is_preferred_to_many_small_ones():
    small = [build_model(f"small{index}", 2) for index in range(6)]
    simulation = build_simulation(*small, build_model("large", 12), build_model("new", 12))
    start_client_loop(simulation, ["large", *(spec.name for spec in small), "new"], duration_s=1, gap_s=1)
    simulation.run_until_idle()
    assert simulation.list_transitions(UNLOAD) == ["large"]


@at_any_load_time
def test_zero_starvation_timeout_does_not_thrash(load_s):
    simulation = build_simulation(build_model("a"), build_model("b"), load_s=load_s, unload_s=0, starvation_timeout_s=0)
    for name in "aabb":
        start_client_loop(simulation, name * 100, duration_s=load_s / 10, gap_s=0)
    simulation.run_until_idle()
    assert len(simulation.list_transitions(LOAD)) <= 12


@at_any_load_time
def test_next_model_is_prefetched_when_the_order_repeats(load_s):
    simulation = build_simulation(*(build_model(name, 8) for name in "abcd"), load_s=load_s, unload_s=0)
    requests = start_client_loop(simulation, "abcd" * 10, duration_s=load_s * 1.1, gap_s=0)
    simulation.run_until_idle()
    assert [request.wait_s for request in requests[16:]] == [0] * 24, simulation.format_history()


def test_mispredicted_prefetch_is_cancelled():
    simulation = build_simulation(*(build_model(name, 12) for name in "abc"), build_model("surprise", 12), unload_s=0)
    requests = start_client_loop(simulation, [*"abc" * 5, "surprise"], duration_s=1, gap_s=0)
    simulation.run_until_idle()
    assert requests[-1].wait_s == 5


def test_nothing_is_prefetched_when_the_order_is_random():
    rng = Random(2)
    simulation = build_simulation(*(build_model(name, 8) for name in "abcdef"))
    start_client_loop(simulation, rng.choices("abcdef", k=300), duration_s=1, gap_s=1)
    simulation.run_until_idle()
    assert "is predicted to be next" not in simulation.format_history()


def test_offloading_stops_when_it_is_slower_than_a_restart():
    simulation = build_simulation(
        *(ModelSpec(name, {DEVICE: 16}, offload_tiers=(TierSpec(),)) for name in "ab"),
        load_s=2,
        offload_s=3,
        restore_s=3,
    )
    start_client_loop(simulation, "ab" * 6, duration_s=1, gap_s=0)
    simulation.run_until_idle()
    assert (
        sorted(set(simulation.list_transitions(OFFLOAD))) == ["a", "b"]
        and len(simulation.list_transitions(OFFLOAD)) <= 3
    )


def test_placement_minimizes_eviction_and_a_long_queue_scales_out():
    simulation = build_simulation(build_model("a", slots=1, max_replicas=2), build_model("b"), device_sizes=[24, 24])
    start_client_loop(simulation, "ab", duration_s=1, gap_s=0)
    simulation.run_until_idle()
    assert not simulation.list_transitions(UNLOAD)
    burst = [simulation.submit_request("a", duration_s=2) for _ in range(40)]
    simulation.run_until_idle()
    assert {get_device_name(request) for request in burst} == {"gpu0", "gpu1"}


def test_affinity_selects_the_replica_that_served_it_last():
    simulation = build_simulation(build_model("a", slots=1, max_replicas=2), device_sizes=[24, 24])
    first = [simulation.submit_request("a", duration_s=20, affinity=name) for name in "xy"]
    second = [simulation.submit_request("a", at_s=100 + index, affinity=name) for index, name in enumerate("yx")]
    simulation.run_until_idle()
    assert [request.request.lease.replicas for request in second] == [
        request.request.lease.replicas for request in reversed(first)
    ]
    assert first[0].request.lease.replicas != first[1].request.lease.replicas


def test_resident_model_ranks_cheapest():
    simulation = build_simulation(build_model("a"), build_model("b"), build_model("safety", 1, is_service=True))
    simulation.submit_request("b")
    simulation.run_until_idle()
    assert simulation.driver.query(rank_models_by_cost) == ["b", "a"]


def test_thrashing_is_reported_once_with_its_remedy():
    simulation = build_simulation(build_model("a", 16 << 30), build_model("b", 16 << 30), device_sizes=[24 << 30])
    start_client_loop(simulation, "ab" * 30, duration_s=1, gap_s=0)
    simulation.run_until_idle()
    assert list_notices(simulation, NoticeKind.ADVICE) == [
        "Most of the time is spent swapping a, b. 32 GiB would hold them all."
    ]


@pytest.mark.parametrize("duration_s", [0.1, 1, 10])
def test_two_conversations_take_few_loads_even_when_responses_outlast_a_load(duration_s):
    simulation = build_simulation(build_model("a"), build_model("b"), load_s=0.5, unload_s=0)
    for name in "ab":
        start_client_loop(simulation, name * 5, duration_s=duration_s, gap_s=0.01)
    simulation.run_until_idle()
    assert len(simulation.list_transitions(LOAD)) <= 4, simulation.format_history()
