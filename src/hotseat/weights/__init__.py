"""Moves torch weights between a device and one host copy. Importing this package does not import torch."""

from hotseat.weights.detection import is_torch_model
from hotseat.weights.footprint import Footprint

__all__ = ["Footprint", "is_torch_model"]
