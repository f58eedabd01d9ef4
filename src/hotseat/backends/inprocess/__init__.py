"""The backend for models that are Python objects in the current process."""
