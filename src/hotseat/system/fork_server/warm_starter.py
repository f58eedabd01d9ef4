"""Starts the runs of one Python program: warm if its fork server is ready, and otherwise normally but traced."""

import logging
import os
import tempfile
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from hotseat.system.fork_server.plan import ImportPlan, Trace
from hotseat.system.fork_server.plan_store import ImportPlanStore
from hotseat.system.fork_server.process import (
    STREAM_OPTIONS,
    ForkedProcess,
    ForkServerFailed,
    ForkServerProcess,
    StaleImports,
    UnsafeModules,
)
from hotseat.system.fork_server.runtime.bootstrap import build_bootstrap_argv
from hotseat.system.fork_server.runtime.program import Program
from hotseat.system.processes import ManagedProcess, ProcessReaper

log = logging.getLogger("hotseat")

MAX_FAILURE_COUNT = 3  # with no successful warm start in between; then the program always starts normally
MAX_EXCLUSION_COUNT = 12  # each costs a restart of the fork server

_EMPTY_TRACE_REASON = (
    "no import was traced. That needs Python 3.9 or later, and no file beside the script that is named like a module "
    "of the standard library"
)


@dataclass(eq=False)
class TracedProcess:
    """One run of the program. Its merged stdout and stderr is `process.popen.stdout`."""

    process: ManagedProcess
    is_warm: bool
    trace: Trace
    plan: ImportPlan | None  # the one that it started under and contributes to


class WarmStarter:
    """Blocking and thread-safe. It starts a fork server only in `preload_modules`, so its owner decides on the RAM.

    Every run has the environment `env`, the working directory of this process, and the interpreter and entry point of
    `program`. `launch_variables` names the further variables that each run sets, and `plan_key` the stored plan.
    """

    def __init__(
        self,
        reaper: ProcessReaper,
        store: ImportPlanStore,
        plan_key: str,
        program: Program,
        env: Mapping[str, str],
        launch_variables: Sequence[str] = (),
        name: str = "fork server",
        traces_children: bool = True,
    ) -> None:
        self.name = name
        self._traces_children = traces_children  # False: `multiprocessing` starts them as it normally does
        self._reaper, self._store, self._plan_key = reaper, store, plan_key
        self._program, self._env, self._launch_variables = program, env, launch_variables
        self._plan = store.load_plan(plan_key) or self._create_plan()
        self._first_trace: Trace | None = None  # the only one that extends a plan with no signature
        self._server: ForkServerProcess | None = None
        self._server_plan = self._plan
        self._failure_count = self._exclusion_count = self._stop_count = 0
        self._plan_lock = threading.RLock()
        self._server_lock = threading.RLock()  # taken first; held for as long as a preload takes

    @property
    def is_enabled(self) -> bool:
        return self._failure_count < MAX_FAILURE_COUNT

    @property
    def ram_bytes(self) -> int:
        """The fork server's size when it was last measured, or 0."""
        return self._plan.ram_bytes

    @property
    def planned_step_count(self) -> int:
        return len(self._plan.steps)

    @property
    def has_verified_plan(self) -> bool:
        return self.is_enabled and self._plan.signature is not None and bool(self._plan.steps)

    @property
    def is_running(self) -> bool:
        server = self._server
        return server is not None and server.is_running()

    @property
    def has_pending_modules(self) -> bool:
        server = self._server
        is_current = server and self._server_plan is self._plan and server.is_running()
        return self.is_enabled and len(self._plan.steps) > (server.step_count if server and is_current else 0)

    def discard_outdated_plan(self) -> None:
        """Call this before `preload_modules` and `start_process`."""
        with self._plan_lock:
            if self._plan.has_changed_source():
                log.info("%s: the program's source has changed, so its imports are learned again", self.name)
                self._plan, self._first_trace, self._failure_count = self._create_plan(), None, 0

    def preload_modules(self) -> None:
        """Start the fork server if necessary, and return once it has imported the plan or has failed."""
        stop_count = self._stop_count
        with self._server_lock:
            while self.has_pending_modules and stop_count == self._stop_count:
                plan = self._plan
                try:
                    self._preload_plan(plan)
                except UnsafeModules as error:
                    self._close_server()
                    self._exclude_modules(plan, error)
                except (ForkServerFailed, OSError) as error:
                    self._close_server()
                    if stop_count == self._stop_count:
                        self.record_failure(str(error))
                    return

    def start_process(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str] = {},
        stop_argv: Sequence[str] = (),
        may_fork: bool = True,
        descriptors: Mapping[int, int] | None = None,
    ) -> TracedProcess:
        """Raise OSError if the interpreter cannot run. Call `finish_trace` once the process has stopped.

        `descriptors` replaces the default streams. It maps 0 to any descriptor, and other numbers to themselves.
        """
        descriptor, trace_path = tempfile.mkstemp(prefix=f"hotseat-trace-{os.getpid()}-")
        os.close(descriptor)
        self._reaper.register_temp_files(Path(trace_path).with_name(f"hotseat-trace-{os.getpid()}-*"))
        program, trace, plan = self._program._replace(arguments=arguments), Trace(Path(trace_path)), self._plan
        settings = {
            "program": program,
            "trace_path": trace_path,
            "generation": 0,
            "traces_children": self._traces_children,
            "max_generation": plan.max_generation,
        }
        env = {**self._env, **variables}
        may_fork = may_fork and self.has_verified_plan
        if may_fork and (forked := self._fork_process(plan, settings, env, stop_argv, descriptors)):
            return TracedProcess(forked, True, trace, plan)
        argv = build_bootstrap_argv(program.interpreter_argv, settings, program.command_line)
        options = {"stdin": descriptors[0], "pass_fds": descriptors.keys() - {0}} if descriptors else STREAM_OPTIONS
        process = self._reaper.spawn(argv, env, stop_argv=stop_argv, **options)
        with self._plan_lock:
            plan = self._plan
            if plan.signature is None and not self._first_trace:
                self._first_trace = trace
            is_contributing = plan.signature is not None or trace is self._first_trace
        return TracedProcess(process, False, trace, plan if is_contributing else None)

    def read_trace(self, run: TracedProcess) -> None:
        """Add what the process has imported so far to the plan."""
        with self._plan_lock:
            if run.plan:
                run.plan.merge_trace(run.trace)

    def verify_start(self, run: TracedProcess) -> set[str]:
        """Call this once the process is ready. Return the variables that it did not set as the plan expects.

        If there are any and it is warm, its modules were imported with other values, and it must be restarted.
        """
        with self._plan_lock:
            self.read_trace(run)
            run.trace.is_ready = True
            if not (plan := run.plan):
                return set()
            if plan.signature is None:
                plan.signature = run.trace.signature
                if not plan.steps:
                    log.info("%s is not used: %s", self.name, _EMPTY_TRACE_REASON)
            if plan.signature != run.trace.signature:
                run.plan = None
                differences = set(plan.signature) ^ set(run.trace.signature) or plan.signature + run.trace.signature
                return {name for name, _ in differences}
            if run.is_warm:
                self._failure_count = 0
            self._save_plan(plan)
            return set()

    def relearn_plan(self, varying_variables: set[str]) -> None:
        """Start a new plan, which preloads nothing that the program imports after it sets one of these variables."""
        with self._plan_lock:
            plan = self._create_plan()
            plan.varying_variables = self._plan.varying_variables | varying_variables
            self._plan, self._first_trace = plan, None

    def finish_trace(self, run: TracedProcess) -> None:
        with self._plan_lock:
            if run.trace.is_ready:
                self.read_trace(run)
            elif run.trace is self._first_trace:
                self.relearn_plan(set())
            run.plan = None
        run.trace.path.unlink(missing_ok=True)

    def record_failure(self, reason: str) -> None:
        self._failure_count += 1
        consequence = "the next start may be a normal one" if self.is_enabled else "it is no longer used"
        log.warning("%s failed, so %s: %s", self.name, consequence, reason)

    def stop_fork_server(self) -> None:
        """Return once it has exited, even during a preload. The processes that it forked keep running."""
        self._stop_count += 1
        while not self._server_lock.acquire(timeout=0.05):
            if server := self._server:
                server.kill()
        try:
            self._close_server()
        finally:
            self._server_lock.release()

    def _create_plan(self) -> ImportPlan:
        plan = ImportPlan()
        if len(self._program.entry_point) == 1:
            plan.add_source_file(self._program.entry_point[0])
        return plan

    def _save_plan(self, plan: ImportPlan) -> None:
        with self._plan_lock:
            if plan is self._plan and plan.signature is not None:
                self._store.save_plan(self._plan_key, plan)

    def _preload_plan(self, plan: ImportPlan) -> None:
        if not (self._server and self._server_plan is plan and self._server.is_running()):
            self._close_server()
            self._server = ForkServerProcess(self._reaper, self._program, self._env, self._launch_variables)
            self._server_plan = plan
        with self._plan_lock:
            steps, excluded_modules = list(plan.steps), list(plan.excluded_modules)
        self._server.preload_steps(steps, excluded_modules)
        plan.ram_bytes = self._server.measure_ram_bytes()
        self._save_plan(plan)

    def _exclude_modules(self, plan: ImportPlan, error: UnsafeModules) -> None:
        log.info("%s: a module is not preloaded: %s", self.name, error)
        self._exclusion_count += 1
        with self._plan_lock:
            plan.excluded_modules.update(error.modules)
            if self._exclusion_count > MAX_EXCLUSION_COUNT:  # whole packages, so that it converges
                plan.excluded_modules.update(name.partition(".")[0] for name in error.modules)

    def _fork_process(
        self,
        plan: ImportPlan,
        settings: dict[str, object],
        env: Mapping[str, str],
        stop_argv: Sequence[str],
        descriptors: Mapping[int, int] | None,
    ) -> ManagedProcess | None:
        with self._server_lock:
            if not (server := self._server) or self._server_plan is not plan:
                return None

            def create_process(tagged_env: Mapping[str, str]) -> ForkedProcess:
                return server.fork_child(settings, dict(tagged_env.items() - self._env.items()), descriptors)

            try:
                return self._reaper.spawn_with(create_process, env, stop_argv)
            except StaleImports as error:
                log.info("%s: its imports are learned again, since %s", self.name, error)
                self.relearn_plan(set())
            except ForkServerFailed as error:
                self.record_failure(str(error))
            self._close_server()
            return None

    def _close_server(self) -> None:
        server, self._server = self._server, None
        if server:
            server.close()
