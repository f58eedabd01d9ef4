"""Seeded traffic for `benchmarks.swapping`, at about ten times real-time speed.

A workload yields clients. A client is a list of requests, each sent after the response to the previous one.
"""

from typing import NamedTuple


class ModelProfile(NamedTuple):
    size_gib: int
    load_s: float
    slots: int


class WorkloadRequest(NamedTuple):
    pause_s: float
    model: str
    work_s: float


# llama-swap checks a loading server after 0.25 s and then every second. These loads end just before a check.
MODELS = {
    "coder": ModelProfile(18, 3.15, 2),
    "chat": ModelProfile(14, 2.15, 4),
    "draw": ModelProfile(12, 3.15, 1),
    "vision": ModelProfile(9, 2.15, 2),
    "summary": ModelProfile(7, 1.15, 4),
    "speech": ModelProfile(4, 1.15, 2),
}
MEAN_WORK_S = {"coder": 0.4, "chat": 0.3, "draw": 0.8, "vision": 0.35, "summary": 0.2, "speech": 0.15}


def generate_request(rng, model, pause_s=0.0):
    return WorkloadRequest(pause_s, model, MEAN_WORK_S[model] * rng.gammavariate(4, 1 / 4))


def generate_tool_loops(rng):
    """Four agents, each with three tasks. A task is a sequence of requests, with a short tool call between them."""
    for model in ("coder", "coder", "chat", "vision"):
        pauses_s = []
        for _ in range(3):
            pauses_s += [rng.uniform(0, 6), *(rng.uniform(0.02, 0.2) for _ in range(rng.randint(4, 10)))]
        yield [generate_request(rng, model, pause_s) for pause_s in pauses_s]


def generate_chat_users(rng):
    """Seven chat users, who read each response before the next request, and occasionally use another model."""
    for model in ("chat", "chat", "chat", "coder", "vision", "summary", "speech"):
        models = [model if rng.random() < 0.9 else rng.choice([*MODELS]) for _ in range(11)]
        yield [generate_request(rng, name, rng.gammavariate(2, 1.5)) for name in models]


def generate_saturated_model(rng):
    """Three scripts keep one model busy, while two users occasionally need its memory."""
    for _ in range(3):
        yield [generate_request(rng, "chat") for _ in range(120)]
    for model in ("coder", "draw"):
        yield [generate_request(rng, model, rng.uniform(5, 15)) for _ in range(3)]


def generate_pipeline(rng):
    """Three workers illustrate voice notes, through four models that cannot all be loaded."""
    stages = ("speech", "summary", "chat", "draw")
    for _ in range(3):
        yield [generate_request(rng, stage, rng.uniform(0, 2 if stage == "speech" else 0.05)) for stage in stages * 6]


def generate_batch(rng):
    """An evaluation sends 150 requests for all the models within a second."""
    for model in rng.choices([*MODELS], k=150):
        yield [generate_request(rng, model, rng.random())]


def generate_independent_requests(rng):
    """Eighty independent requests at random times, mostly for a few models. An idle grace period never helps."""
    for model in rng.choices(["chat", "summary", "vision", "speech", "coder", "draw"], [12, 6, 4, 3, 2, 1], k=80):
        yield [generate_request(rng, model, rng.uniform(0, 80))]


WORKLOADS = {
    "tool_loops": generate_tool_loops,
    "people": generate_chat_users,
    "never_idle": generate_saturated_model,
    "pipeline": generate_pipeline,
    "batch": generate_batch,
    "unrelated": generate_independent_requests,
}
