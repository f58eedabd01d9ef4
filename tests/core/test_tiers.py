"""The choice among several ordered residency tiers, and caches."""

import pytest

from hotseat.core import (
    DEVICE,
    RAM,
    UNKNOWN_CAPACITY,
    CacheRequested,
    GroupRules,
    ModelSpec,
    TierSpec,
    TierTimings,
    Transition,
    get_learned_stats,
)
from hotseat.simulator import SimulatedTask
from tests.core.factories import LOAD, OFFLOAD, RESTORE, UNLOAD, build_simulation, start_client_loop

TIERS = (TierSpec({RAM: 16}, "pinned"), TierSpec({RAM: 2}, "warm"))


def build_tiered_simulation(ram, times_s, *other_models):
    """Return two models that do not fit together, and the tier of each offload. A load takes 10 s."""
    models = [ModelSpec(name, {DEVICE: 16}, TIERS) for name in "ab"]
    simulation = build_simulation(*models, *other_models, limits={RAM: ram}, load_s=10, unload_s=0)
    simulation.offload = simulation.restore = lambda replica: SimulatedTask(times_s[replica.tier])
    offloads = []

    def record_offloads(_, actions):
        transitions = (action for action in actions if isinstance(action, Transition) and action.kind is OFFLOAD)
        offloads.extend((transition.replica.model.name, transition.replica.tier) for transition in transitions)

    simulation.driver.add_listener(record_offloads)
    return simulation, offloads


@pytest.mark.parametrize(("ram", "expected_tier"), [(64, "pinned"), (8, "warm")])
def test_victim_goes_to_the_first_tier_that_fits_in_ram(ram, expected_tier):
    simulation, offloads = build_tiered_simulation(ram, {"pinned": 0.25, "warm": 1})
    start_client_loop(simulation, "ab" * 4, duration_s=1, gap_s=0)
    simulation.run_until_idle()
    assert {tier for _, tier in offloads} == {expected_tier}
    assert simulation.list_transitions(LOAD) == ["a", "b"]


def test_tier_slower_than_a_reload_is_replaced_by_the_next_and_both_are_learned():
    simulation, offloads = build_tiered_simulation(64, {"pinned": 8, "warm": 1})
    start_client_loop(simulation, "ab" * 3, duration_s=1, gap_s=0)
    simulation.run_until_idle()
    assert [tier for name, tier in offloads if name == "a"][:3] == ["pinned", "warm", "warm"]
    learned_tiers = simulation.driver.query(get_learned_stats)["a"].tiers
    assert learned_tiers == {"pinned": TierTimings(8, 8), "warm": TierTimings(1, 1)}


def test_offloaded_replica_is_demoted_when_its_ram_is_needed_and_restored_from_there():
    simulation, offloads = build_tiered_simulation(30, {"pinned": 0.25, "warm": 1}, ModelSpec("ram_heavy", {RAM: 20}))
    clients = start_client_loop(simulation, ["a", "b", "ram_heavy", "a"], duration_s=1, gap_s=0)
    simulation.run_until_idle()
    assert offloads == [("a", "pinned"), ("a", "warm"), ("b", "warm")]
    assert simulation.list_transitions(RESTORE) == ["a"] and clients[-1].wait_s == 1 + 1


def test_cache_uses_free_capacity_only_and_is_evicted_after_idle_models():
    sizes = {"a": 16, "b": 16, "large": 22}
    models = [ModelSpec(name, {DEVICE: size}) for name, size in sizes.items()]
    simulation = build_simulation(*models, ModelSpec("cache", {DEVICE: 4}, is_cache=True))
    start_client_loop(simulation, ["a", "b", "large"], duration_s=1, gap_s=20)
    for at_s in (1, 2, 100):
        simulation.send_event_at(at_s, CacheRequested("cache"))
    simulation.run_until_idle()
    assert simulation.list_transitions(LOAD) == ["a", "cache", "b", "large"]
    assert simulation.list_transitions(UNLOAD) == ["a", "cache", "b"]
    assert "cache" not in simulation.driver.query(get_learned_stats)


def test_cache_is_exempt_from_colocation_rules():
    cache = ModelSpec("cache", {RAM: 4}, is_cache=True)
    simulation = build_simulation(
        ModelSpec("a"), ModelSpec("b"), cache, device_sizes=[UNKNOWN_CAPACITY], colocation_rules=GroupRules()
    )
    start_client_loop(simulation, "ab", duration_s=1, gap_s=0)
    simulation.send_event_at(1, CacheRequested("cache"))
    simulation.run_until_idle()
    assert (simulation.list_transitions(LOAD), simulation.list_transitions(UNLOAD)) == (["a", "cache", "b"], ["a"])


def test_prefetch_does_not_evict_a_cache():
    models = [ModelSpec(name, {DEVICE: 11}) for name in "abc"]
    simulation = build_simulation(*models, ModelSpec("cache", {DEVICE: 4}, is_cache=True))
    simulation.send_event_at(0, CacheRequested("cache"))
    start_client_loop(simulation, "abc" * 8, duration_s=10, gap_s=0, at_s=10)
    simulation.run_until_idle()
    assert "cache" not in simulation.list_transitions(UNLOAD), simulation.format_history()
