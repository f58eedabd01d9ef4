"""Recognizes torch models without importing torch."""

_BASE_CLASSES = {
    ("torch", "Module"),
    ("diffusers", "DiffusionPipeline"),
    ("diffusers", "ModularPipeline"),
    ("transformers", "Pipeline"),
}


def is_torch_model(model: object) -> bool:
    """Return whether it is a module, a pipeline, or a dict, list or tuple of only those."""
    parts = list_parts(model).values()
    return bool(parts) and all(map(is_module_or_pipeline, parts))


def is_module_or_pipeline(model: object) -> bool:
    return any((base.__module__.partition(".")[0], base.__name__) in _BASE_CLASSES for base in type(model).__mro__)


def list_parts(model: object) -> dict[str, object]:
    """Return the items of a dict, list or tuple, or else the model itself, by their dotted path prefix."""
    if is_module_or_pipeline(model) or not isinstance(model, dict | list | tuple):
        return {"": model}
    return {f"{key}.": part for key, part in (model.copy().items() if isinstance(model, dict) else enumerate(model))}
