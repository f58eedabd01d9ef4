"""The directory for what hotseat keeps between runs."""

import os
from pathlib import Path

import platformdirs


def get_state_directory() -> Path:
    return Path(os.environ.get("HOTSEAT_STATE_DIR") or platformdirs.user_state_path("hotseat"))
