"""Starts worker processes: warm, from a fork server, once earlier workers have imported large libraries."""

import os
import sys
import threading
from collections.abc import Sequence
from typing import NamedTuple

from hotseat.backends.worker.main import BOOTSTRAP_CODE
from hotseat.system.fork_server import ImportPlanStore, Program, TracedProcess, WarmStarter, parse_python_command
from hotseat.system.fork_server.plan import ImportPlan
from hotseat.system.processes import ManagedProcess, ProcessReaper

TRACE_INTERVAL_S = 0.25
PRELOAD_WAIT_S = 10  # for a preload in progress, which usually ends sooner than a new interpreter's imports would
# A worker imports about 100 modules itself, and torch has over 1,000. Below this, a fork server saves too little.
MIN_PRELOADED_MODULE_COUNT = 300


class _InterpreterState(NamedTuple):
    """What a fork server fixes for all of its children."""

    env: dict[str, str]
    import_paths: list[str]


class _NullPlanStore(ImportPlanStore):
    """A pool's imports depend on its program, so no later pool can use them."""

    def __init__(self) -> None:
        pass

    def load_plan(self, key: str) -> None:
        return None

    def save_plan(self, key: str, plan: ImportPlan) -> None:
        pass


class WorkerProcess:
    """A worker that started as a new interpreter, with no fork server."""

    def __init__(self, process: ManagedProcess) -> None:
        self.process = process

    def confirm_start(self) -> bool:
        """Call this after the initializer. False: the process must be replaced."""
        return True

    def record_exit(self) -> None:
        pass


class WorkerLauncher:
    """Thread-safe. A worker gets the environment and `sys.path` that this process has when it starts."""

    def __init__(self, reaper: ProcessReaper) -> None:
        self._reaper = reaper
        self._argv = [sys.executable, "-u", "-c", BOOTSTRAP_CODE]
        self._fork_server: _WorkerForkServer | None = None
        self._lock = threading.Lock()

    def start_process(self, stdin_descriptor: int, inherited_descriptors: Sequence[int]) -> WorkerProcess:
        with self._lock:
            if fork_server := self._get_fork_server():
                return fork_server.start_process(stdin_descriptor, inherited_descriptors)
        argv = [*self._argv, *map(str, sys.path)]
        return WorkerProcess(self._reaper.spawn(argv, stdin=stdin_descriptor, pass_fds=inherited_descriptors))

    def close(self) -> None:
        with self._lock:
            if self._fork_server:
                self._fork_server.close()

    def _get_fork_server(self) -> "_WorkerForkServer | None":
        state = _InterpreterState(dict(os.environ), list(map(str, sys.path)))
        if self._fork_server and self._fork_server.state != state:
            self._fork_server.close()
            self._fork_server = None
        if not self._fork_server and (program := parse_python_command(self._argv, state.env)):
            self._fork_server = _WorkerForkServer(self._reaper, program, state)
        return self._fork_server


class _WorkerForkServer:
    """It imports, in the background, the libraries that its workers import. So the first replacement is warm."""

    def __init__(self, reaper: ProcessReaper, program: Program, state: _InterpreterState) -> None:
        self.state = state
        # The worker restores the variable. The fork server must find the same libraries as the program does.
        env = {**state.env, "PYTHONPATH": os.pathsep.join(state.import_paths)}
        self._starter = WarmStarter(
            reaper, _NullPlanStore(), "", program, env, name="the workers' fork server", traces_children=False
        )
        self._runs: set[TracedProcess] = set()
        # Cold workers that started before the plan was verified. They contribute to it only once it has been.
        self._unverified_runs: set[TracedProcess] = set()
        self._verified_plan: ImportPlan | None = None
        self._closed = threading.Event()
        self._runs_lock = threading.Lock()
        self._preload_lock = threading.Lock()
        threading.Thread(target=self._follow_traces, name="hotseat-fork-server", daemon=True).start()

    def start_process(self, stdin_descriptor: int, inherited_descriptors: Sequence[int]) -> WorkerProcess:
        descriptors = {0: stdin_descriptor, **{number: number for number in (1, 2, *inherited_descriptors)}}
        may_fork = self._preload_lock.acquire(timeout=PRELOAD_WAIT_S)
        try:
            run = self._starter.start_process(self.state.import_paths, may_fork=may_fork, descriptors=descriptors)
        finally:
            if may_fork:
                self._preload_lock.release()
        with self._runs_lock:
            self._runs.add(run)
        return _TracedWorkerProcess(run, self)

    def verify_run(self, run: TracedProcess) -> bool:
        """Return False if it is warm, and its initializer set variables that its libraries have not seen."""
        with self._runs_lock:
            differing_names: set[str] = set()
            if not run.plan:
                ImportPlan().merge_trace(run.trace)  # computes its signature
                run.trace.is_ready = True
                self._unverified_runs.add(run)
            elif not (differing_names := self._starter.verify_start(run)):
                self._verified_plan = run.plan
            if differing_names := differing_names or self._join_unverified_runs():
                self._verified_plan = None
                self._unverified_runs.clear()
                self._starter.relearn_plan(differing_names)
        return not (run.is_warm and differing_names)

    def finish_run(self, run: TracedProcess) -> None:
        with self._runs_lock:
            self._runs.discard(run)
            self._unverified_runs.discard(run)
            returncode = run.process.popen.returncode
            if run.is_warm and not run.trace.is_ready and returncode != -9:  # SIGKILL comes from outside
                self._starter.record_failure("a warm worker exited while it started")
            self._starter.finish_trace(run)

    def close(self) -> None:
        self._closed.set()
        self._starter.stop_fork_server()
        while not self._preload_lock.acquire(timeout=0.05):  # a preload was about to begin
            self._starter.stop_fork_server()
        self._starter.stop_fork_server()
        self._preload_lock.release()

    def _join_unverified_runs(self) -> set[str]:
        """Return the variables that one of them set differently from the plan."""
        while (plan := self._verified_plan) and self._unverified_runs:
            run = self._unverified_runs.pop()
            if differences := set(plan.signature or ()) ^ set(run.trace.signature):
                return {name for name, _ in differences}
            run.plan = plan
        return set()

    def _follow_traces(self) -> None:
        while not self._closed.wait(TRACE_INTERVAL_S):
            with self._runs_lock:
                for run in self._runs:
                    self._starter.read_trace(run)
            if self._starter.planned_step_count >= MIN_PRELOADED_MODULE_COUNT and self._starter.has_pending_modules:
                with self._preload_lock:
                    if not self._closed.is_set():
                        self._starter.preload_modules()


class _TracedWorkerProcess(WorkerProcess):
    def __init__(self, run: TracedProcess, fork_server: _WorkerForkServer) -> None:
        super().__init__(run.process)
        self._run = run
        self._fork_server = fork_server

    def confirm_start(self) -> bool:
        return self._fork_server.verify_run(self._run)

    def record_exit(self) -> None:
        self._fork_server.finish_run(self._run)
