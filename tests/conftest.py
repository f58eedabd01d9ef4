import os
import signal

import platformdirs
import pytest

# A shell starts background jobs with SIGINT ignored, and the tests that send it would then hang.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No test sees the developer's models or writes to their caches. These are set on import, so that they also apply to
# fixtures of a wider scope and to `huggingface_hub`, which reads them once.
os.environ["HOTSEAT_STORES"] = "none"
os.environ["HF_HUB_CACHE"] = str(platformdirs.user_cache_path("hotseat-tests") / "hub")


@pytest.fixture(autouse=True)
def isolated_state_directory(tmp_path_factory, monkeypatch):
    """Keep the profiles that a test's gateway saves out of other tests and out of the user's state directory."""
    monkeypatch.setenv("HOTSEAT_STATE_DIR", str(tmp_path_factory.mktemp("state")))
