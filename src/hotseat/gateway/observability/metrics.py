"""Prometheus metrics. Every label value is a configured name or a constant, so the cardinality is bounded."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from hotseat.gateway.activity import RequestRecord, UsageTotals
from hotseat.status import Status

NAMESPACE = "hotseat"
BUCKETS_S = (0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0)
_USAGE_COUNTERS = (  # the metric's name, the field of `UsageTotals`, and the help text
    ("key_requests", "requests", "Finished requests, by API key."),
    ("prompt_tokens", "prompt_tokens", "Prompt tokens, including the cached ones."),
    ("cached_tokens", "cached_tokens", "Prompt tokens that were read from the backend's cache."),
    ("generated_tokens", "generated_tokens", "Generated tokens."),
    ("running_seconds", "running_s", "Time from the grant of a request to its end."),
)


class _ModelHistogram:
    """A histogram by model, at a third of the cost of prometheus_client's, which locks and searches linearly."""

    def __init__(self, name: str, help_text: str) -> None:
        self._name, self._help_text = name, help_text
        self._bucket_counts: defaultdict[str, list[int]] = defaultdict(lambda: [0] * (len(BUCKETS_S) + 1))
        self._sums_s: defaultdict[str, float] = defaultdict(float)

    def observe(self, model: str, duration_s: float) -> None:
        self._bucket_counts[model][bisect_left(BUCKETS_S, duration_s)] += 1
        self._sums_s[model] += duration_s

    def build_metric(self) -> Metric:
        metric = HistogramMetricFamily(f"{NAMESPACE}_{self._name}", self._help_text, labels=["model"])
        for model, counts in self._bucket_counts.items():
            buckets = zip((*map(str, BUCKETS_S), "+Inf"), accumulate(counts), strict=True)
            metric.add_metric([model], list(buckets), self._sums_s[model])
        return metric


class GatewayMetrics(Collector):
    """Counters and histograms are updated as events occur. Gauges are computed from the status at each scrape."""

    def __init__(self, get_status: Callable[[], Status], list_usage: Callable[[], list[UsageTotals]]) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]  # a `_created` series for each counter is noise
        self._get_status, self._list_usage = get_status, list_usage
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        create_counter = partial(Counter, namespace=NAMESPACE, registry=self._registry)
        create_histogram = partial(Histogram, namespace=NAMESPACE, registry=self._registry, buckets=BUCKETS_S)

        self.loads = create_counter("loads", "Successful loads and restores.", ["model"])
        self.backend_failures = create_counter("backend_failures", "Failed loads and backend crashes.", ["model"])
        self.evictions = create_counter("evictions", "Offloads and unloads, by cause.", ["model", "action", "reason"])
        self.load_duration = create_histogram("load_seconds", "Duration of a load or restore.", ["model", "action"])
        requests = create_counter("requests", "Requests served or rejected, by HTTP status.", ["model", "code"])
        queue_wait = create_histogram("queue_wait_seconds", "Time from request arrival to grant.", ["model"])
        self._durations = _ModelHistogram("request_seconds", "Time from request arrival to its end.")
        self._first_token_times = _ModelHistogram("time_to_first_token_seconds", "Time from arrival to first token.")
        # Every request updates these, and `labels` costs more than the update.
        self._get_request_counter = cache(requests.labels)
        self._get_queue_wait_histogram = cache(queue_wait.labels)

    def count_request(self, model: str, status_code: int) -> None:
        self._get_request_counter(model, status_code).inc()

    def observe_queue_wait(self, model: str, wait_s: float) -> None:
        self._get_queue_wait_histogram(model).observe(wait_s)

    def observe_request(self, record: RequestRecord) -> None:
        self._durations.observe(record.model_id, record.finished_at_s - record.arrived_at_s)
        if record.first_token_at_s:
            self._first_token_times.observe(record.model_id, record.first_token_at_s - record.arrived_at_s)

    def collect(self) -> Iterator[Metric]:
        status = self._get_status()
        # Export each counter at 0, because Prometheus computes no increase for a series that first appears at 1.
        for model in status.models:
            self.loads.labels(model)
            self.backend_failures.labels(model)
        yield from _build_usage_counters(self._list_usage())  # first: it also brings the histograms up to date
        yield from (self._durations.build_metric(), self._first_token_times.build_metric())
        yield from self._registry.collect()
        yield from _build_model_gauges(status)
        yield from _build_device_gauges(status)
        reservation_count = sum(not lease.models for lease in status.leases)
        yield _build_gauge("reservations", "Active reservations.", [], {(): reservation_count})


def _build_usage_counters(usage: Sequence[UsageTotals]) -> Iterator[Metric]:
    for name, field, help_text in _USAGE_COUNTERS:
        values: defaultdict[tuple[str, str], float] = defaultdict(float)  # a default name can pass to another key
        for totals in usage:
            values[totals.key or "", totals.model] += getattr(totals, field)
        counter = CounterMetricFamily(f"{NAMESPACE}_{name}", help_text, labels=["key", "model"])
        for label_values, value in values.items():
            counter.add_metric(label_values, value)
        yield counter


def _build_model_gauges(status: Status) -> Iterator[Metric]:
    models = status.models.items()
    yield _build_gauge(
        "model_state",
        "1 for the current state of the model.",
        ["model", "state"],
        {(name, model.state): 1 for name, model in models},
    )
    yield _build_gauge(
        "model_memory_bytes",
        "Device memory allocated to the model.",
        ["model"],
        {(name,): model.resident_bytes for name, model in models},
    )
    yield _build_gauge(
        "running_requests",
        "Requests that the model is serving.",
        ["model"],
        {(name,): model.leases for name, model in models},
    )
    yield _build_gauge(
        "waiting_requests",
        "Requests that are queued for the model.",
        ["model"],
        {(name,): model.waiting for name, model in models},
    )


def _build_device_gauges(status: Status) -> Iterator[Metric]:
    devices = [((device.name, device.node), device) for device in status.devices]
    yield _build_gauge(
        "device_capacity_bytes",
        "The memory budget of the device, if it has one.",
        ["device", "node"],
        {labels: device.capacity_bytes for labels, device in devices if device.capacity_bytes is not None},
    )
    yield _build_gauge(
        "device_used_bytes",
        "Memory allocated to models and reservations.",
        ["device", "node"],
        {labels: device.used_bytes for labels, device in devices},
    )
    yield _build_gauge(
        "device_taken_bytes",
        "Memory used by other programs.",
        ["device", "node"],
        {labels: device.taken_bytes for labels, device in devices},
    )


def _build_gauge(name: str, help_text: str, label_names: Sequence[str], values: Mapping[Sequence[str], int]) -> Metric:
    gauge = GaugeMetricFamily(f"{NAMESPACE}_{name}", help_text, labels=label_names)
    for label_values, value in values.items():
        gauge.add_metric(label_values, value)
    return gauge
