"""Divides a model's module tree into the units that are streamed, by size alone."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from hotseat.weights.inspection import ModelInventory, list_root_modules

# Small enough that a few units in transit take little memory, and large enough that each transfer is efficient.
MIN_UNITS_PER_COMPONENT = 12
MAX_UNIT_BYTES = 512 << 20
# A unit below both limits, such as a normalization layer, stays resident.
RESIDENT_UNIT_SHARE = 1 / 2048
RESIDENT_UNIT_BYTES = 256 << 10
# These select a kernel by the exact type of their children's weights.
_INDIVISIBLE_TYPES = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
# These have their own references to their weights.
_RESIDENT_TYPES = (nn.RNNBase, torch.jit.ScriptModule)


@dataclass(eq=False, slots=True)
class StreamUnit:
    """A module, and the weights that are on the device while it is called."""

    name: str
    component: str
    module: nn.Module
    weights: list[Tensor]
    parent: StreamUnit | None  # an enclosing module that has weights of its own


def find_units(model: object, inventory: ModelInventory) -> list[StreamUnit]:
    """Return the units in the order of the module tree. Weights that belong to none cannot be streamed."""
    components = list_root_modules(model)
    if isinstance(model, nn.ModuleDict) and type(model).forward is nn.Module.forward:
        components = [(f"{name}.", child) for name, child in _list_children(model)]
    finder = _UnitFinder(inventory)
    return [unit for path, module in components for unit in finder.divide_component(path, module)]


class _UnitFinder:
    def __init__(self, inventory: ModelInventory) -> None:
        self._weights_by_module = inventory.weights_by_module
        self._visited_ids: set[int] = set()

    def divide_component(self, component: str, root: nn.Module) -> Iterator[StreamUnit]:
        total_bytes = _count_bytes(self._list_weights(root))
        max_bytes = min(total_bytes / MIN_UNITS_PER_COMPONENT, MAX_UNIT_BYTES)
        min_bytes = min(total_bytes * RESIDENT_UNIT_SHARE, RESIDENT_UNIT_BYTES)
        stack: list[tuple[str, nn.Module, StreamUnit | None]] = [(component, root, None)]
        while stack:
            path, module, parent = stack.pop()
            if id(module) in self._visited_ids or isinstance(module, _RESIDENT_TYPES):
                continue
            self._visited_ids.add(id(module))
            if isinstance(module, nn.TransformerEncoder):  # it checks the type of its first layer's weights
                self._visited_ids.update(map(id, list(module.layers)[:1]))
            weights = self._list_weights(module)
            is_small = _has_forward(module) and _count_bytes(weights) <= max_bytes
            is_whole = (is_small and not _has_resident_part(module)) or _is_indivisible(module)
            if not is_whole:
                weights = self._weights_by_module.get(id(module), [])
            if _count_bytes(weights) > min_bytes:
                parent = StreamUnit(path.rstrip(".") or type(module).__name__, component, module, weights, parent)
                yield parent
            if not is_whole:
                stack += [(f"{path}{name}.", child, parent) for name, child in reversed(_list_children(module))]

    def _list_weights(self, root: nn.Module) -> list[Tensor]:
        weights = (each for module in _list_descendants(root) for each in self._weights_by_module.get(id(module), ()))
        return list({id(weight): weight for weight in weights}.values())


def _count_bytes(weights: list[Tensor]) -> int:
    return sum(weight.numel() * weight.element_size() for weight in weights)


def _list_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Another thread may be editing the model, so the dictionary is copied first."""
    return [(name, child) for name, child in list(module._modules.items()) if child is not None]


def _list_descendants(root: nn.Module) -> list[nn.Module]:
    modules, visited_ids = [root], {id(root)}
    for module in modules:
        for _, child in _list_children(module):
            if id(child) not in visited_ids:
                visited_ids.add(id(child))
                modules.append(child)
    return modules


def _has_forward(module: nn.Module) -> bool:
    return not isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)


def _has_resident_part(module: nn.Module) -> bool:
    return any(isinstance(each, _RESIDENT_TYPES) for each in _list_descendants(module))


def _is_indivisible(module: nn.Module) -> bool:
    """Compiled code reads all of its weights in one call."""
    compiled_call = getattr(module._compiled_call_impl, "previous_call", module._compiled_call_impl)
    is_compiled = "_orig_mod" in module._modules or compiled_call is not None
    return is_compiled or isinstance(module, _INDIVISIBLE_TYPES)
