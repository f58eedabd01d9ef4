"""Counts the bytes of a model's tensors."""

from typing import Any

from hotseat.weights.detection import is_module_or_pipeline, list_parts


def count_tensor_bytes(model: Any) -> int:
    """Return the size of the distinct weight storages in a torch model, or in a dict, tuple or list of them.

    Memory-mapped weights use no RAM until the first forward pass, so a measurement of the process would miss them.
    """
    sizes_by_address = {}
    for part in filter(is_module_or_pipeline, list_parts(model).values()):
        from hotseat.weights.inspection import inspect_model  # imports torch

        for tensor in inspect_model(part).weights:
            storage = tensor.untyped_storage()
            sizes_by_address[storage.data_ptr()] = storage.nbytes()
    return sum(sizes_by_address.values())
