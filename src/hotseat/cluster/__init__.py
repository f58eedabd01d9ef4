"""The same scheduler on a Ray cluster. Ray supplies membership, remote processes and failure detection.

Call `connection.connect_to_ray` before importing the other modules: it reports a missing Ray installation.
"""
