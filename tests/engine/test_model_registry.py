from dataclasses import dataclass

import pytest

from hotseat.core import DEVICE, DeviceSpec, MachineSpec, ModelSpec, SpecsChanged
from hotseat.engine import Driver, ModelRegistry
from hotseat.simulator import VirtualClock


@dataclass(eq=False)
class CappedModel:
    name: str
    size: int

    def build_spec(self, machine):
        return ModelSpec(self.name, {DEVICE: min(self.size, machine.devices[0].capacity_bytes)})


def build_machine(capacity):
    return MachineSpec((DeviceSpec("gpu", capacity),))


@pytest.fixture
def events():
    return []


@pytest.fixture
def registry(events):
    driver = Driver(build_machine(24), VirtualClock())
    driver.add_listener(lambda event, _: events.append(event))
    return ModelRegistry(driver)


def test_only_changed_specs_are_published(registry, events):
    first, second = CappedModel("a", 4), CappedModel("b", 4)
    registry.replace_all([first, second], registry.machine)
    events.clear()
    with registry.update(first, second):
        first.size = 8
    registry.publish([first, second])
    assert events == [SpecsChanged((ModelSpec("a", {DEVICE: 8}),))]


@pytest.mark.parametrize("is_replaced", [False, True])
def test_late_measurement_of_a_removed_or_replaced_model_is_ignored(registry, events, is_replaced):
    registry.register(model := CappedModel("a", 4))
    registry.register(CappedModel("a", 2)) if is_replaced else registry.unregister("a")
    events.clear()
    with registry.update(model):
        model.size = 8
    assert not events and not registry.is_registered(model)


def test_machine_and_dependent_specs_change_in_one_event(registry, events):
    registry.replace_all([CappedModel("large", 30), CappedModel("small", 4)], registry.machine)
    events.clear()
    registry.set_machine(build_machine(16))
    registry.set_machine(build_machine(16))
    assert events == [SpecsChanged((ModelSpec("large", {DEVICE: 16}),), machine=build_machine(16))]


def test_error_in_a_spec_leaves_the_registry_unchanged(registry):
    registry.register(model := CappedModel("a", 4))
    with pytest.raises(TypeError):
        registry.replace_all([CappedModel("b", None)], build_machine(16))
    assert (registry.list_models(), registry.machine) == ([model], build_machine(24))
