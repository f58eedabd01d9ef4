"""The watchdog process of a `ProcessReaper`: it runs the registered cleanup tasks when its stdin closes.

Each line of stdin is a JSON object that maps keys to tasks, or to null to cancel one. A task is one of:
- a process tree, keyed by its tag, with the optional fields `pid`, `stop_argv` and `env`;
- temporary files, keyed by a glob pattern, with the field `files`.

`$WATCHDOG_PATH` is the parent's `sys.path`.
"""

import json
import os
import signal
import sys
from typing import Any


def read_tasks_until_eof() -> dict[str, Any]:
    tasks = {}
    for line in sys.stdin.buffer:
        if line.endswith(b"\n"):
            tasks.update(json.loads(line))
            tasks = {key: task for key, task in tasks.items() if task is not None}
    return tasks


def kill_process_tree(tag: str, task: dict[str, Any]) -> None:
    from hotseat.system.process_tree import ProcessTree

    tree = ProcessTree(tag)
    if "pid" in task:
        tree.set_root(task["pid"])
    tree.stop_orphans(task.get("stop_argv", ()), task.get("env"))


def main() -> None:
    # A service manager sends SIGTERM to every process at once, and the watchdog must exit last.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if not (tasks := read_tasks_until_eof()):
        return
    # Imported late, so that the watchdog starts quickly and uses little memory unless it has tasks to run.
    import shutil
    from concurrent.futures import ThreadPoolExecutor
    from contextlib import suppress
    from pathlib import Path

    sys.path += os.environ["WATCHDOG_PATH"].split(os.pathsep)
    patterns = [key for key, task in tasks.items() if "files" in task]
    with ThreadPoolExecutor(len(tasks)) as executor:
        for tag in tasks.keys() - patterns:
            executor.submit(kill_process_tree, tag, tasks[tag])
    for pattern in map(Path, patterns):
        for path in pattern.parent.glob(pattern.name):
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    main()
