"""`Pool` and `ProcessPool`: the scheduler inside a Python program."""
