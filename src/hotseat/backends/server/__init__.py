"""The backend for models that are served over HTTP by a process of their own."""
