"""Finds the tensors of a model, and the parts of it that cannot be offloaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor, nn
from torch.utils._mode_utils import no_dispatch

from hotseat.weights.detection import is_module_or_pipeline, list_parts

_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_PLAIN_TYPES = (nn.Parameter, Tensor)
_OPAQUE_TYPES = (torch.ScriptObject, torch.cuda.CUDAGraph)


class ModelInventory(Struct):
    weights: list[Tensor] = []  # parameters, gradients and buffers, or the tensors inside them
    weights_by_module: dict[int, list[Tensor]] = {}  # by the module's id, without its children's
    buffers: list[Tensor] = []  # the weights that a module may resize in place
    attributes: list[Tensor] = []  # as with `.to()`, these do not move, unless they are views of weights
    wrappers: list[Tensor] = []  # subclasses with no storage of their own, innermost first
    recurrent_modules: list[nn.RNNBase] = []
    unsupported_parts: list[str] = []  # each with the reason
    gradient_bytes: int = 0

    def has_same_structure(self, other: "ModelInventory") -> bool:
        """Return whether both have the same modules and the same weight objects."""
        has_same_weights = list(map(id, self.weights)) == list(map(id, other.weights))
        return has_same_weights and list(self.weights_by_module) == list(other.weights_by_module)

    def finish_move(self, streaming_device: torch.device | None = None) -> None:
        """Do the rest of what `.to()` does after the tensors have moved, or have begun to stream."""
        for wrapper in self.wrappers:
            device = streaming_device or getattr(wrapper, wrapper.__tensor_flatten__()[0][0]).device  # type: ignore[attr-defined]
            if wrapper.device != device:
                layout = wrapper.shape, wrapper.stride(), wrapper.storage_offset()
                with torch.inference_mode(wrapper.is_inference()):
                    wrapper.data = Tensor._make_wrapper_subclass(
                        type(wrapper), *layout, dtype=wrapper.dtype, device=device
                    )
        for module in self.recurrent_modules:
            # cuDNN requires the weights in one storage, which then moves as a whole.
            if len({id(weight.untyped_storage()) for weight in module.parameters()}) > 1:
                with torch.inference_mode(next(module.parameters()).is_inference()):
                    module.flatten_parameters()


def get_original_type(value: object) -> type:
    """A streamed tensor has a subclass of its own type while it is not on the device."""
    return vars(type(value)).get("original_type", type(value)) if isinstance(value, Tensor) else type(value)


@contextmanager
def disable_tensor_modes() -> Iterator[None]:
    """Ignore the calling thread's grad, inference, function and dispatch modes, and every subclass's overrides."""
    with torch.inference_mode(False), torch.no_grad(), torch._C.DisableTorchFunction(), no_dispatch():
        yield


def inspect_model(model: object) -> ModelInventory:
    """Another thread may be running the model, so each of its dictionaries is copied before it is read."""
    inventory = ModelInventory()
    for path, module in _walk_modules(model):
        first_index = len(inventory.weights)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                _add_tensor(inventory, path + name, tensor)
                if tensor.is_leaf and (gradient := tensor.grad) is not None:
                    _add_tensor(inventory, f"{path}{name}.grad", gradient)
                    inventory.gradient_bytes += gradient.numel() * gradient.element_size()
        inventory.weights_by_module[id(module)] = inventory.weights[first_index:]
        if module._buffers and not isinstance(module, nn.modules.batchnorm._NormBase):
            inventory.buffers += [
                buffer for buffer in list(module._buffers.values()) if get_original_type(buffer) is Tensor
            ]
        unsupported = inventory.unsupported_parts
        if isinstance(module, nn.RNNBase):
            inventory.recurrent_modules.append(module)
        elif isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training"):
            unsupported.append(f"{path}forward is frozen TorchScript, which stores its weights as constants")
        attributes = vars(module)
        for name in attributes.keys() - _MODULE_INTERNALS:
            value = attributes.get(name)
            if get_original_type(value) in _PLAIN_TYPES and not _get_unsupported_reason(value):
                inventory.attributes.append(value)
            elif type(value) in _OPAQUE_TYPES:
                unsupported.append(f"{path}{name} is a {type(value).__name__}, whose memory is not accessible")
            elif name in ("_hf_hook", "_diffusers_hook") and _is_offload_hook(value):
                unsupported.append(f"{path}{name} already offloads it; remove that hook")
    return inventory


def set_input_device(model: object, device: torch.device) -> None:
    """A transformers pipeline stores its device, whereas modules and diffusers pipelines read their weights'."""
    for pipeline in filter(is_module_or_pipeline, list_parts(model).values()):
        if not isinstance(pipeline, nn.Module) and isinstance(vars(pipeline).get("device"), torch.device):
            vars(pipeline)["device"] = device


def list_root_modules(model: object) -> list[tuple[str, nn.Module]]:
    """Return the model if it is a module, and otherwise its components, each with its dotted path prefix."""
    roots: dict[str, object] = {}
    for path, part in list_parts(model).items():
        if isinstance(part, nn.Module):
            roots[path] = part
        elif is_module_or_pipeline(part):
            roots |= {f"{path}{name}.": value for name, value in vars(part).copy().items()}
    return [(path, root) for path, root in roots.items() if isinstance(root, nn.Module)]


def _walk_modules(model: object) -> Iterator[tuple[str, Any]]:
    """Yield each module once, with its dotted path prefix."""
    stack: list[tuple[str, Any]] = list_root_modules(model)[::-1]
    visited_ids = set()
    while stack:
        path, module = stack.pop()
        if module is not None and id(module) not in visited_ids:
            visited_ids.add(id(module))
            yield path, module
            if children := list(module._modules.items()):
                stack += [(f"{path}{name}.", child) for name, child in reversed(children)]


def _add_tensor(inventory: ModelInventory, name: str, tensor: Any) -> None:
    if reason := _get_unsupported_reason(tensor):
        inventory.unsupported_parts.append(f"{name} {reason}")
    elif get_original_type(tensor) in _PLAIN_TYPES:
        inventory.weights.append(tensor)
    else:
        inner = {attribute: value for attribute, value in vars(tensor).copy().items() if isinstance(value, Tensor)}
        if hasattr(tensor, "__tensor_flatten__"):
            inner |= {attribute: getattr(tensor, attribute) for attribute in tensor.__tensor_flatten__()[0]}
        for attribute, value in inner.items():
            if value is not tensor:
                _add_tensor(inventory, f"{name}.{attribute}", value)
        (inventory.weights if has_storage(tensor) else inventory.wrappers).append(tensor)


def _get_unsupported_reason(tensor: Tensor) -> str | None:
    if get_original_type(tensor) not in _PLAIN_TYPES:
        type_name = type(tensor).__name__
        if nn.parameter.is_lazy(tensor):
            return "is not initialized yet; run the model once first"
        if type(tensor).__module__.startswith("bitsandbytes"):
            return f"is a bitsandbytes {type_name}, which keeps part of its state elsewhere"
        if not has_storage(tensor) and not hasattr(tensor, "__tensor_flatten__"):
            return f"is a {type_name}, which has no __tensor_flatten__ to expose its data"
        if hasattr(tensor, "device_mesh"):
            return "is distributed over several devices"
    if tensor.is_meta:
        return "is on the meta device, so it has no data; load its weights first"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "is sparse, nested or of a torch.q* type"
    if tensor.is_conj() or tensor.is_neg():
        return "is a lazy conjugate; call resolve_conj() and resolve_neg() on it"
    return None


def has_storage(tensor: Tensor) -> bool:
    try:
        with torch._C.DisableTorchFunctionSubclass():
            tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return False
    return True


def _is_offload_hook(hook: Any) -> bool:
    """Return whether a hook of accelerate or diffusers, or a group of hooks, moves the weights itself."""
    inner_hooks = getattr(hook, "hooks", ())
    return (
        "Offload" in type(hook).__name__
        or bool(getattr(hook, "offload", False))
        or any(map(_is_offload_hook, inner_hooks.values() if isinstance(inner_hooks, dict) else inner_hooks))
    )
