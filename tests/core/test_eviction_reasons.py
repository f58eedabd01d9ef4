"""An eviction's reason names the constraint that caused it."""

import pytest

from hotseat.core import DEVICE, REPLICAS, GroupRules, ModelSpec
from tests.core.factories import build_simulation


@pytest.mark.parametrize(
    ("size", "machine_fields", "expected_reason"),
    [
        (16, {}, "to free capacity for b"),
        (16, {"limits": {REPLICAS: 2}}, "to free capacity for b"),
        (1, {"colocation_rules": GroupRules()}, "the colocation rules do not allow it beside b"),
        (1, {"limits": {REPLICAS: 1}}, "b would exceed the limit of 1 on loaded models"),
    ],
)
def test_eviction_reason_names_the_constraint(size, machine_fields, expected_reason):
    models = [ModelSpec(name, {DEVICE: size, REPLICAS: 1}) for name in "ab"]
    simulation = build_simulation(*models, **machine_fields)
    simulation.submit_request("a", duration_s=1)
    simulation.submit_request("b", at_s=100, duration_s=1)
    simulation.run_until_idle()
    assert simulation.driver.get_status().models["a"].reason == expected_reason
