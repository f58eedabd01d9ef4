"""Translates a torch model's footprint into its model spec."""

from msgspec.structs import replace

from hotseat.core import DEVICE, ModelSpec, TierSpec
from hotseat.weights import Footprint


def apply_footprint(spec: ModelSpec, footprint: Footprint, capacity_bytes: int, may_stream: bool = False) -> ModelSpec:
    """Return `spec` with the footprint's sizes. A size that `spec` declares is a lower bound."""
    # Device memory outside the budget is available to a first pass too.
    peak_bytes = footprint.peak_bytes - max(0, footprint.unmeasured_device_bytes - capacity_bytes)
    # A peak is an estimate, so it may evict every other model, but never makes this one unschedulable.
    peak_bytes = max(0, min(peak_bytes, capacity_bytes - footprint.weight_bytes))
    min_bytes = max(footprint.weight_bytes, spec.preferred_device_bytes)
    preferred_bytes = max(min_bytes, footprint.weight_bytes + peak_bytes)
    shared_bytes = sum(footprint.shared_bytes.values())
    elastic_min_bytes = None
    # Concurrent callers would each need their own blocks, so only a model that cannot be whole gives up its slots.
    is_oversized = footprint.weight_bytes > capacity_bytes
    if may_stream and footprint.min_private_bytes is not None and (is_oversized or spec.slots == 1):
        elastic_min_bytes = max(footprint.min_private_bytes, spec.preferred_device_bytes - shared_bytes)
    return replace(
        spec,
        elastic_min_bytes=elastic_min_bytes,
        slots=spec.slots if elastic_min_bytes is None else 1,
        resources={**spec.resources, DEVICE: preferred_bytes - shared_bytes},
        min_device_bytes=min_bytes - shared_bytes,
        shared_bytes=footprint.shared_bytes,
        offload_tiers=spec.offload_tiers or (TierSpec(),),
        is_divisible=True,
        loads_offloaded=True,
    )
