"""Readers for model file headers and server command lines."""
