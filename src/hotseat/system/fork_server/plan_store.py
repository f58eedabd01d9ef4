"""Keeps import plans between runs, one file each. A plan that is lost is learned again."""

import hashlib
import itertools
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from hotseat.system.fork_server.plan import ImportPlan
from hotseat.system.fork_server.runtime.trace_events import VARIABLE

MAX_PLAN_COUNT = 100


class ImportPlanStore:
    def __init__(self, state_directory: Path) -> None:
        self._directory = state_directory / "imports-v1"

    def load_plan(self, key: str) -> ImportPlan | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(self._get_path(key).read_bytes(), type=ImportPlan)
        return None

    def save_plan(self, key: str, plan: ImportPlan) -> None:
        """Omit the steps from the first assignment to a variable on, since its value may be a secret."""
        steps = list(itertools.takewhile(lambda step: step.kind != VARIABLE or not step.value, plan.steps))
        path = self._get_path(key)
        temp_path = path.with_suffix(f".{os.getpid()}.{id(plan)}.tmp")
        with suppress(OSError):
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            temp_path.write_bytes(msgspec.json.encode(msgspec.structs.replace(plan, steps=steps)))
            temp_path.replace(path)
            for old_path in sorted(self._directory.iterdir(), key=lambda path: path.stat().st_mtime)[:-MAX_PLAN_COUNT]:
                old_path.unlink()

    def _get_path(self, key: str) -> Path:
        return self._directory / f"{hashlib.sha256(os.fsencode(key)).hexdigest()[:32]}.json"
