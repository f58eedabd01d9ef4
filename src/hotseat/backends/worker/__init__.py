"""The backend of `ProcessPool`: replicas in worker processes. A worker holds one replica at a time, and is reused."""
