"""Acts on torch's accelerators if this process uses them. It never imports torch or opens a device context."""

import sys
from types import ModuleType

# cuBLAS, cuDNN and the CPU allocator report exhaustion as a plain RuntimeError.
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "_ALLOC_FAILED", "can't allocate memory")


def is_out_of_memory(error: BaseException | None) -> bool:
    return error is not None and any(
        isinstance(cause, MemoryError)
        or type(cause).__name__ == "OutOfMemoryError"
        or (isinstance(cause, RuntimeError) and any(message in str(cause) for message in _OUT_OF_MEMORY_MESSAGES))
        for cause in (error, error.__cause__)
    )


def synchronize_devices() -> None:
    """Wait for the work that this process has queued on its accelerators."""
    for accelerator, arguments in list_active_devices():
        accelerator.synchronize(*arguments)


def free_cached_memory() -> None:
    """Return torch's cached blocks to the driver, so that other libraries and processes can allocate them."""
    for accelerator, _ in list_active_devices():
        accelerator.empty_cache()


def list_active_devices() -> list[tuple[ModuleType, tuple[int, ...]]]:
    """Return the torch module of each device with a context, and the arguments that select the device."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch, "compile"):  # another thread may still be importing it
        return []
    if torch.cuda.is_initialized():
        indices = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
        return [(torch.cuda, (index,)) for index in indices]
    return [(torch.mps, ())] if torch.backends.mps.is_available() else []
