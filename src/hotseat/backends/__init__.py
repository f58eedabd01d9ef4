"""Backends: they load, offload, restore and unload replicas."""
