"""Decides when a worker is replaced although it has not failed."""

import logging
from typing import Literal, NamedTuple

from hotseat.backends.worker.measured_model import ModelMeasurement
from hotseat.backends.worker.model_record import WorkerModelRecord
from hotseat.backends.worker.worker_group import WorkerRecord
from hotseat.units import format_size

log = logging.getLogger("hotseat")

MIN_GROWTH_LIMIT_BYTES = 64 << 20  # less may be the allocator's fragmentation, or a library's caches


class RecyclingPolicy(NamedTuple):
    max_job_count: int | None  # `max_tasks_per_child`
    max_growth_bytes: int | Literal["auto"] | None  # `max_memory_growth`
    is_ram_device: bool

    def check_finished_job(
        self, worker: WorkerRecord, model: WorkerModelRecord | None, measurement: ModelMeasurement | None
    ) -> str | None:
        """Return why `worker` must be recycled after its latest job, or None."""
        if model and measurement and (growth_bytes := self._find_excess_growth(worker, model, measurement)):
            model.has_caused_recycling = True
            log.warning(
                "Jobs on %s have left %s in worker %d, so it is replaced and the model is loaded again. "
                "To keep such a worker, raise the model's memory= or the pool's max_memory_growth=.",
                *(model.name, format_size(growth_bytes), worker.client.worker.pid),
            )
            return f"its memory grew by {format_size(growth_bytes)}"
        if self.max_job_count is not None and worker.job_count >= self.max_job_count:
            return f"it reached max_tasks_per_child={self.max_job_count}"
        return None

    def exceeds_growth_limit(self, growth_bytes: int, model_bytes: int = 0) -> bool:
        if self.max_growth_bytes == "auto":
            return growth_bytes > max(model_bytes, MIN_GROWTH_LIMIT_BYTES)
        return self.max_growth_bytes is not None and growth_bytes > self.max_growth_bytes

    def _find_excess_growth(self, worker: WorkerRecord, model: WorkerModelRecord, measurement: ModelMeasurement) -> int:
        """Return 0 if the growth is within the limit."""
        if measurement.has_modified_weights and self.max_growth_bytes == "auto":
            return 0  # the growth may be an optimizer's state, and a new worker would lose the training
        growth_bytes = measurement.ram_growth_bytes + measurement.gpu_growth_bytes
        if worker.job_count == worker.job_count_at_load + 1:
            # A new worker would fill the same caches again. A GPU's first kernels take hundreds of MiB of host RAM.
            is_expected = model.has_caused_recycling or not self.is_ram_device
            worker.expected_growth_bytes = growth_bytes if is_expected else 0
        growth_bytes -= worker.expected_growth_bytes
        return growth_bytes if self.exceeds_growth_limit(growth_bytes, model.size_bytes) else 0
