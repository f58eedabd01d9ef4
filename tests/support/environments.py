"""Virtual environments without hotseat, into which tests write libraries."""

import venv
from textwrap import dedent

# Its `IMPORTER_PID` differs from the program's own process id only after a warm start.
PROBE_LIBRARY = "import os; IMPORTER_PID = os.getpid()"


class VirtualEnvironment:
    def __init__(self, directory):
        venv.create(directory / "venv", symlinks=True)
        self.directory = directory
        self.python = str(directory / "venv/bin/python")
        (self.site_packages,) = directory.glob("venv/lib/python*/site-packages")
        self.install_module("probe", PROBE_LIBRARY)

    def install_module(self, name, source):
        (self.site_packages / f"{name}.py").write_text(dedent(source))

    def write_script(self, name, source):
        path = self.directory / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(dedent(source))
        return path
