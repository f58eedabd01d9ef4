"""Lets a test observe worker processes, and block them at chosen points."""

import os
import time
from pathlib import Path


class EventLog:
    """Its methods serve as a pool's `load`, `unload` and jobs. All state is in `directory`, so it can be pickled.

    A gate is a named barrier: `wait_for_gate` blocks, in any process, until `open_gate` is called.
    """

    def __init__(self, directory):
        self.directory = Path(directory)

    def record_event(self, event, name):
        with (self.directory / "events.log").open("a") as file:
            file.write(f"{event} {name} {os.getpid()}\n")

    def read_entries(self):
        path = self.directory / "events.log"
        lines = path.read_text().splitlines() if path.exists() else []
        return [(event, name, int(pid)) for event, name, pid in map(str.split, lines)]

    def list_names(self, event):
        return [name for entry_event, name, _ in self.read_entries() if entry_event == event]

    def get_pid(self, event, name):
        """Return the pid of the latest matching entry, or None."""
        return next((pid for *entry, pid in reversed(self.read_entries()) if entry == [event, name]), None)

    def open_gate(self, gate):
        (self.directory / gate).touch()

    def wait_for_gate(self, gate):
        while not (self.directory / gate).exists():
            time.sleep(0.005)

    def load_model(self, name, gate=None):
        self.record_event("load", name)
        if gate:
            self.wait_for_gate(gate)
        return name

    def unload_model(self, model):
        self.record_event("unload", model)

    def run_job(self, model, gate=None):
        self.record_event("begin", model)
        if gate:
            self.wait_for_gate(gate)
        self.record_event("end", model)
        return os.getpid()
