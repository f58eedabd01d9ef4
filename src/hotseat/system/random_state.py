"""Saves and restores the global random generators of `random`, NumPy and torch. It imports neither library."""

import pickle
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hotseat.system.torch_runtime import list_active_devices


class _GlobalGenerator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    serialize_state: Callable[[Any], bytes] = pickle.dumps  # arrays and tensors cannot be compared with `==`


class RandomStateKeeper:
    """The random state of one holder across its pauses, in which other code uses the same generators."""

    def __init__(self) -> None:
        self._saved_states: dict[str, Any] | None = None  # set during a pause
        self._swaps: dict[str, tuple[Any, Any]] = {}  # by generator: the restored state, and the one that it replaced

    def save_state(self) -> None:
        """Call before a pause. It does nothing if the previous pause was interrupted before `restore_state`."""
        if self._saved_states is None:
            self._saved_states = {name: generator.get_state() for name, generator in _list_generators().items()}
            self.revert_unused_generators()

    def restore_state(self) -> None:
        generators, saved_states, self._saved_states = _list_generators(), self._saved_states or {}, None
        for name in saved_states.keys() & generators.keys():
            self._swaps[name] = saved_states[name], generators[name].get_state()
            generators[name].set_state(saved_states[name])

    def revert_unused_generators(self) -> None:
        """Undo the restore of each generator that has not been used since.

        Otherwise every preemptor would start from the same state, and unseeded ones would draw the same numbers.
        """
        swaps, self._swaps = self._swaps, {}
        generators = _list_generators() if swaps else {}
        for name in swaps.keys() & generators.keys():
            (get_state, set_state, serialize_state), (restored_state, replaced_state) = generators[name], swaps[name]
            if serialize_state(get_state()) == serialize_state(restored_state):
                set_state(replaced_state)


def _list_generators() -> dict[str, _GlobalGenerator]:
    generators = {"random": _GlobalGenerator(random.getstate, random.setstate)}
    # Another thread may still be importing a library.
    if hasattr(numpy_random := sys.modules.get("numpy.random"), "set_state") and numpy_random:
        generators["numpy"] = _GlobalGenerator(partial(numpy_random.get_state, legacy=False), numpy_random.set_state)
    if hasattr(torch := sys.modules.get("torch"), "compile") and torch:
        for module, arguments in [(torch, ()), *list_active_devices()]:
            generators[f"{module.__name__}{arguments}"] = _build_torch_generator(module, arguments)
    return generators


def _build_torch_generator(module: Any, device_arguments: tuple[int, ...]) -> _GlobalGenerator:
    return _GlobalGenerator(
        partial(module.get_rng_state, *device_arguments),
        lambda state: module.set_rng_state(state, *device_arguments),
        lambda state: bytes(state.tolist()),
    )
