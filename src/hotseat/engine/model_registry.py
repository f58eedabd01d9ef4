"""The model registry: keeps the core's specs in step with what is declared and what has been measured."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

from hotseat.core import MachineSpec, ModelSpec, SpecsChanged
from hotseat.engine.driver import Driver


class RegisteredModel(Protocol):
    """A backend's mutable record of one model: its declaration and its measurements."""

    @property
    def name(self) -> str: ...

    def build_spec(self, machine: MachineSpec) -> ModelSpec:
        """Return the model's current spec. It may depend on the machine, for example to cap a size."""


class ModelRegistry[M: RegisteredModel]:
    """Thread-safe. It sends the core only the specs that changed, in the order in which they were built."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._machine = driver.query(lambda state, _: state.machine)
        self._models: dict[str, M] = {}
        self._published_specs: dict[str, ModelSpec] = {}
        self._lock = threading.RLock()

    @property
    def machine(self) -> MachineSpec:
        return self._machine

    def get_model(self, name: str) -> M | None:
        return self._models.get(name)

    def list_models(self) -> list[M]:
        with self._lock:
            return list(self._models.values())

    def is_registered(self, model: M) -> bool:
        """Return False for a model that has been removed or replaced, although its replicas may still exist."""
        return self._models.get(model.name) is model

    def register(self, model: M) -> None:
        """Add the model, or replace the one with its name."""
        with self._lock:
            self._publish({model.name: model})

    def unregister(self, name: str) -> None:
        with self._lock:
            self._publish({}, removed_names=[name])

    def replace_all(self, models: Iterable[M], machine: MachineSpec) -> None:
        """Replace every model and the machine in one event."""
        by_name = {model.name: model for model in models}
        with self._lock:
            self._publish(by_name, [name for name in self._models if name not in by_name], machine)

    def set_machine(self, machine: MachineSpec) -> None:
        """Publish the machine in one event with the specs that depend on it."""
        with self._lock:
            if machine != self._machine:
                self._publish(self._models, machine=machine)

    @contextmanager
    def update(self, *models: M) -> Iterator[None]:
        """Record measurements on `models` in this block, under the lock. Their specs are published afterwards."""
        with self._lock:
            try:
                yield
            finally:
                self.publish(models)

    def publish(self, models: Iterable[M]) -> None:
        """Publish the specs of `models`. A late measurement never brings a removed or replaced model back."""
        with self._lock:
            self._publish({model.name: model for model in models if self.is_registered(model)})

    def _publish(
        self, models: Mapping[str, M], removed_names: Iterable[str] = (), machine: MachineSpec | None = None
    ) -> None:
        # Build every spec first, so that an exception leaves the registry unchanged.
        specs = {name: model.build_spec(machine or self._machine) for name, model in models.items()}
        changed = {name: spec for name, spec in specs.items() if spec != self._published_specs.get(name)}
        removed = tuple(name for name in removed_names if name in self._models)
        self._machine = machine or self._machine
        self._models.update(models)
        self._published_specs.update(changed)
        for name in removed:
            del self._models[name], self._published_specs[name]
        if changed or removed or machine:
            self._driver.send(SpecsChanged(tuple(changed.values()), removed, machine))
