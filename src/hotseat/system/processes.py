"""Child processes that are stopped with all their descendants, and never outlive this process."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from hotseat.system.process_tree import ProcessTree, generate_tree_tag
from hotseat.system.tree_marker import mark_spawned_process, write_marker
from hotseat.system.tree_records import TreeRecordStore

log = logging.getLogger("hotseat")

# Only the stop command can reach a container, and it has a grace period of its own, so it gets several of ours.
STOP_COMMAND_GRACE_PERIOD_COUNT = 6
MIN_STOP_COMMAND_TIMEOUT_S = 20
_EXIT_AFTER_STOP_COMMAND_S = 2  # a container's client exits shortly after its container
_WATCHDOG_RESTART_INTERVAL_S = 0.1  # bounds the CPU use of a watchdog that cannot start

# `subprocess.Popen` options that keep the terminal's Ctrl-C from reaching a child.
DETACH_OPTIONS: dict[str, Any] = {"start_new_session": True}
if sys.platform == "win32":
    DETACH_OPTIONS = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}

type CleanupTask = dict[str, Any]  # watchdog.py describes the keys


class ManagedProcess:
    """A running command and all its descendants."""

    def __init__(
        self,
        popen: "subprocess.Popen[Any]",
        tree: ProcessTree,
        env: dict[str, str],
        stop_argv: Sequence[str],
        on_stopped: Callable[[], None],
    ) -> None:
        self.popen = popen
        self._tree = tree
        self._env = env
        self._stop_argv = stop_argv
        self._on_stopped = on_stopped
        self._is_stopped = False

    def list_processes(self) -> list[psutil.Process]:
        return [] if self._is_stopped else self._tree.list_processes()

    def terminate(self) -> None:
        if not self._is_stopped:
            self._tree.terminate()

    def stop(self, grace_period_s: float) -> None:
        """Stop gracefully, kill the processes that remain after `grace_period_s`, and wait until all have exited."""
        if self._is_stopped:
            return
        deadline_s = time.monotonic() + grace_period_s
        if self._stop_argv and self._run_stop_command(grace_period_s):
            deadline_s = max(deadline_s, time.monotonic() + min(grace_period_s, _EXIT_AFTER_STOP_COMMAND_S))
        elif grace_period_s:
            self._tree.terminate()
            deadline_s = time.monotonic() + grace_period_s
        if not self._tree.wait(deadline_s - time.monotonic()):
            self._tree.kill()
        self.popen.poll()
        self._is_stopped = True
        self._on_stopped()

    def _run_stop_command(self, grace_period_s: float) -> bool:
        """Return whether it succeeded."""
        timeout_s = max(MIN_STOP_COMMAND_TIMEOUT_S, STOP_COMMAND_GRACE_PERIOD_COUNT * grace_period_s)
        if failure := self._tree.run_stop_command(self._stop_argv, self._env, timeout_s):
            log.warning("cmdStop (%s) %s, so its server gets SIGTERM instead", self._stop_argv[0], failure)
        return not failure


class ProcessReaper:
    """Spawns processes and registers them with a watchdog process, which kills them when its stdin pipe closes.

    Unlike a parent-death signal, this reaches grandchildren and containers, and adds no latency to a spawn. A
    watchdog that dies is replaced. `records` covers the case in which it dies together with this process.
    """

    def __init__(self, records: TreeRecordStore | None = None) -> None:
        self._records = records
        self._lock = threading.Lock()
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._cleanup_tasks: dict[str, CleanupTask] = {}
        _reapers.add(self)

    def spawn(
        self,
        argv: Sequence[str],
        env: Mapping[str, str] | None = None,
        detach: bool = True,
        stop_argv: Sequence[str] = (),
        **popen_options: Any,
    ) -> ManagedProcess:
        """Start `argv`. `${PID}` in `stop_argv` is replaced with its process id."""
        options = {**(DETACH_OPTIONS if detach else {}), **popen_options}
        return self.spawn_with(lambda tagged_env: subprocess.Popen(argv, env=tagged_env, **options), env, stop_argv)

    def spawn_with(
        self,
        create_process: Callable[[Mapping[str, str]], "subprocess.Popen[Any]"],
        env: Mapping[str, str] | None = None,
        stop_argv: Sequence[str] = (),
    ) -> ManagedProcess:
        """As `spawn`, for a child that `create_process` starts when it is called with the environment."""
        tag = generate_tree_tag()
        env = {**(os.environ if env is None else env), tag: "1"}
        self._register_task(tag, {})
        tree = ProcessTree(tag, unrelated_pids=psutil.pids())
        try:
            with mark_spawned_process(tree.marker) as known_pids:
                popen = create_process(env)
                known_pids.add(popen.pid)
        except BaseException:
            self._unregister_task(tag)
            raise
        tree.set_root(popen.pid)
        write_marker(popen.pid, tree.marker)  # a process that a fork server created has inherited another
        stop_command = {"stop_argv": list(stop_argv), "env": env} if stop_argv else {}
        self._register_task(tag, {"pid": popen.pid, **stop_command})
        return ManagedProcess(popen, tree, env, stop_argv, lambda: self._unregister_task(tag))

    @contextmanager
    def adopt_process(self, tag: str, pid: int) -> Iterator[ProcessTree]:
        """Register, for this block, a process that another program started and whose children inherit `tag`."""
        tree = ProcessTree(tag)
        tree.set_root(pid)
        write_marker(pid, tree.marker)
        self._register_task(tag, {"pid": pid})
        yield tree
        self._unregister_task(tag)

    def register_temp_files(self, pattern: Path) -> None:
        """Remove the paths that match `pattern` on close or exit. Only its last component may have a wildcard."""
        self._register_task(str(pattern), {"files": True})

    def start(self) -> None:
        """Start the watchdog now, so that its start-up does not compete with that of the first command."""
        with self._lock:
            self._send_updates({})

    def close(self) -> None:
        with self._lock:
            watchdog, self._watchdog, self._cleanup_tasks = self._watchdog, None, {}
        if watchdog:
            watchdog.communicate()

    def reset_after_fork(self) -> None:
        """Close a forked child's copy of the pipe, which would hide the parent's exit from the watchdog."""
        if self._watchdog and self._watchdog.stdin:
            self._watchdog.stdin.close()
        self._lock, self._watchdog, self._cleanup_tasks = threading.Lock(), None, {}

    def _register_task(self, key: str, task: CleanupTask) -> None:
        with self._lock:
            self._cleanup_tasks[key] = task
            self._send_updates({key: task})
        if self._records and "pid" in task:
            self._records.add_record(key, task["pid"], task.get("stop_argv", ()))

    def _unregister_task(self, key: str) -> None:
        with self._lock:
            if self._cleanup_tasks.pop(key, None) is not None:
                self._send_updates({key: None})
        if self._records:
            self._records.remove_record(key)

    def replace_watchdog(self, watchdog: "subprocess.Popen[bytes]") -> None:
        """Replace `watchdog`, which has exited, if it still has tasks. After a failure, the next update does."""
        with self._lock, suppress(OSError):
            if self._watchdog is watchdog and self._cleanup_tasks:
                self._send_updates({})

    def _send_updates(self, updates: Mapping[str, CleanupTask | None]) -> None:
        """Send `updates`, or every task to a new watchdog if none is running. The caller holds the lock."""
        if not self._watchdog or self._watchdog.poll() is not None:
            self._watchdog, updates = _start_watchdog(), self._cleanup_tasks
            with suppress(RuntimeError):  # no thread can start
                arguments = (weakref.ref(self), self._watchdog)
                threading.Thread(target=_monitor_watchdog, args=arguments, name="hotseat-watchdog", daemon=True).start()
        assert self._watchdog.stdin
        with suppress(BrokenPipeError):
            self._watchdog.stdin.write(json.dumps(updates).encode() + b"\n")


def _start_watchdog() -> "subprocess.Popen[bytes]":
    """Start it without "hotseat" in its command line, so that it survives `pkill -9 -f hotseat` and cleans up."""
    script_path = Path(__file__).with_name("watchdog.py")
    import_path = os.pathsep.join([str(script_path.parents[2]), *filter(None, sys.path)])
    return subprocess.Popen(
        [os.path.realpath(sys.executable), "-I", "-S", "-c", "import os; exec(open(os.environ['WATCHDOG']).read())"],
        env={**os.environ, "WATCHDOG": str(script_path), "WATCHDOG_PATH": import_path},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        bufsize=0,
        **DETACH_OPTIONS,
    )


def _monitor_watchdog(reference: "weakref.ref[ProcessReaper]", watchdog: "subprocess.Popen[bytes]") -> None:
    started_at_s = time.monotonic()
    if watchdog.wait():  # status 0 follows the end of its stdin
        time.sleep(max(0, started_at_s + _WATCHDOG_RESTART_INTERVAL_S - time.monotonic()))
        if reaper := reference():
            reaper.replace_watchdog(watchdog)


def _reset_reapers_after_fork() -> None:
    for reaper in _reapers:
        reaper.reset_after_fork()


_reapers: "weakref.WeakSet[ProcessReaper]" = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_reapers_after_fork)
