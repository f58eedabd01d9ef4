"""Builds the command line that starts this package in any interpreter."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

# It is valid in every Python version, defines no name in `__main__`, and imports nothing from the working directory.
_SOURCE = """\
import sys
if sys.path[0] == "":
    del sys.path[0]
import os
directory, settings, fallback_argv = sys.argv[1], sys.argv[2], sys.argv[3:]
if sys.version_info < (3, 9):
    if not fallback_argv:
        sys.exit("Python 3.9 or later is required")
    os.execvp(fallback_argv[0], fallback_argv)
package = sys.modules["_hotseat_runtime"] = type(sys)("_hotseat_runtime")
package.__path__ = [directory]
from _hotseat_runtime.main import main
main(settings)
"""


def build_bootstrap_argv(
    interpreter_argv: Sequence[str], settings: dict[str, Any], fallback_argv: Sequence[str] = ()
) -> list[str]:
    """Return a command that calls `main` with `settings`. An interpreter that is too old executes `fallback_argv`."""
    code = f"exec({_SOURCE!r}, {{}})"
    return [*interpreter_argv, "-c", code, str(Path(__file__).parent), json.dumps(settings), *fallback_argv]
