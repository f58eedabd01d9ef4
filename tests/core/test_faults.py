import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from hotseat.core import window
from tests.core.fault_simulator import FAULTS, FaultSimulator, run_random_faults


@pytest.mark.parametrize("has_dependencies", [False, True])
@pytest.mark.parametrize("seed", range(40))
def test_invariants_hold_under_random_faults(seed, has_dependencies):
    simulator = run_random_faults(seed, has_dependencies)
    simulator.check_liveness()
    assert any(client.granted_at_s is not None for client in simulator.clients)


@pytest.mark.parametrize("seed", range(200, 216))
def test_invariants_hold_with_elastic_models(seed):
    run_random_faults(seed, has_dependencies=seed % 2 == 1, has_elastic_models=True).check_liveness()


@pytest.mark.parametrize("has_dependencies", [False, True])
@pytest.mark.parametrize("seed", range(100, 110))
def test_invariants_hold_when_most_queues_are_deferred(seed, has_dependencies, monkeypatch):
    for name, value in {"MAX_UNWINDOWED_QUEUES": 3, "ACTIVE_PER_BLOCK_KIND": 0, "ACTIVE_PER_GROUP": 1}.items():
        monkeypatch.setattr(window, name, value)
    run_random_faults(seed, has_dependencies).check_liveness()


def test_nested_request_does_not_revoke_the_binding_of_a_request_that_is_about_to_run():
    """With this seed, two holders would otherwise load and terminate one model's replicas for ever."""
    run_random_faults(20005377, has_dependencies=True, has_elastic_models=True).check_liveness()


@pytest.mark.parametrize("seed", range(20))
def test_no_request_starves_under_continuous_load(seed):
    simulator = FaultSimulator(seed, has_dependencies=False)
    simulator.injects_faults = False
    probes = []

    def have_probes_ended():
        return len(probes) == 4 and all(probe.ended_at_s is not None for probe in probes)

    def submit_continuously(model, priority):
        if simulator.clock.get_time() < 1500:
            duration_s = simulator.rng.uniform(2, 4)
            client = simulator.submit_request(model, duration_s=duration_s, priority=priority, owner=object())
            client.on_end = lambda: client.error or have_probes_ended() or submit_continuously(model, priority)

    simulator.submit_random_request()
    for model in "aaabb":
        submit_continuously(model, priority=seed % 2)
    for at_s in (20, 21, 22, 23):
        simulator.run_until(at_s)
        probes.append(simulator.submit_random_request())
    simulator.run_until(1400)
    assert have_probes_ended(), simulator.describe_failure("3: starved")


class FaultStateMachine(RuleBasedStateMachine):
    simulator = None

    @initialize(seed=st.integers(0, 10_000), has_dependencies=st.booleans())
    def build_simulator(self, seed, has_dependencies):
        self.simulator = FaultSimulator(seed, has_dependencies)

    @rule(request_count=st.integers(1, 5))
    def submit_requests(self, request_count):
        for _ in range(request_count):
            self.simulator.submit_random_request()

    @rule(fault=st.sampled_from(FAULTS))
    def inject_fault(self, fault):
        getattr(self.simulator, fault)()

    @rule(duration_s=st.sampled_from([0, 0.05, 0.3, 1, 4, 30]))
    def advance_time(self, duration_s):
        self.simulator.run_for(duration_s)

    def teardown(self):
        if self.simulator:
            self.simulator.check_liveness()


TestFaultStateMachine = FaultStateMachine.TestCase
TestFaultStateMachine.settings = settings(
    max_examples=60, stateful_step_count=40, deadline=None, derandomize=True, database=None
)
