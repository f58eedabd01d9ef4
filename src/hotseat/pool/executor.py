"""Creates a pool's jobs, admits them to its queue, and owns their threads."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from hotseat.lease.controller import get_current_lease
from hotseat.lease.waiting import run_async, run_blocking
from hotseat.pool.backend import JobSpec, PoolBackend
from hotseat.pool.job import Job, JobDependencies
from hotseat.pool.job_queue import JobQueue
from hotseat.pool.local_scheduler import LocalScheduler
from hotseat.pool.shutdown import PoolShutdown
from hotseat.pool.stream import StreamChannel
from hotseat.pool.wait_timer import WaitTimer
from hotseat.system.signals import defer_interrupts

MAX_PREPARE_THREADS = 16
MAX_ON_WAIT_THREADS = 8


class JobExecutor:
    def __init__(
        self, scheduler: LocalScheduler, backend: PoolBackend, queue: JobQueue, shutdown: PoolShutdown
    ) -> None:
        self._queue = queue
        self._scheduler = scheduler
        self._create_dependencies = partial(JobDependencies, scheduler, backend, queue, shutdown)
        self.reset_threads()

    def reset_threads(self) -> None:
        """Create the executors and the timer. A forked child needs its own."""
        self._dependencies = self._create_dependencies(
            # The scheduler limits what runs. A thread limit could leave a granted job behind jobs that wait for it.
            run_executor=ThreadPoolExecutor(sys.maxsize, "hotseat-job"),
            prepare_executor=ThreadPoolExecutor(MAX_PREPARE_THREADS, "hotseat-prepare"),
            on_wait_executor=ThreadPoolExecutor(MAX_ON_WAIT_THREADS, "hotseat-on-wait"),
            wait_timer=WaitTimer(),
        )

    def submit_job(self, spec: JobSpec) -> Job:
        """Start a job that the caller does not necessarily wait for. Block while the queue is full."""
        self._scheduler.check_process()
        job = Job(spec, self._dependencies)
        try:
            if not self._try_admit(job):
                run_blocking(partial(self._queue.wait_for_admission, job))
            self._start_job(job)
        except BaseException:
            job.cancel()
            raise
        return job

    async def submit_awaited_job(self, spec: JobSpec, channel: StreamChannel | None = None) -> Job:
        """Start a job that the calling task waits for."""
        self._scheduler.check_process()
        job = Job(spec, self._dependencies, is_awaited=True, channel=channel)
        try:
            if not self._try_admit(job):
                await run_async(partial(self._queue.wait_for_admission, job))
            job.start()
        except BaseException:
            job.cancel()
            raise
        return job

    def stop_threads(self) -> None:
        self._dependencies.run_executor.shutdown(wait=False)
        self._dependencies.prepare_executor.shutdown(wait=False)
        self._dependencies.on_wait_executor.shutdown(wait=False)

    def _try_admit(self, job: Job) -> bool:
        # A holder is never blocked, since the queued jobs may be waiting for its lease.
        return self._queue.try_admit(job, ignores_limit=get_current_lease() is not None)

    @defer_interrupts
    def _start_job(self, job: Job) -> None:
        job.start()
