"""A worker that pulls jobs from a queue, runs them on three language models, and classifies each text with a service.

    python examples/job_worker.py

A job that its client abandons is cancelled between two tokens. A job that has generated its text releases its run
slot, so that the next one runs while it uploads.

It needs the `transformers` extra, and downloads about 1.5 GB the first time.
"""

import asyncio
import time
from functools import partial
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

import hotseat

GENERATOR_MODELS = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
CLASSIFIER_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPTS = ["The best thing about the sea is", "The worst film that I ever saw was", "Once upon a time"]
UPLOAD_S = 0.3
# With these, even a model's first load runs beside other jobs.
MODEL_OPTIONS: dict[str, Any] = {"memory": "600MiB", "loads_to_ram": True}


class JobServer:
    """Simulates a remote queue, which returns a job for the first of a worker's models that has one."""

    def __init__(self) -> None:
        self._prompts = {name: list(PROMPTS) for name in GENERATOR_MODELS}

    def pull_job(self, model_names: list[str]) -> tuple[str, str] | None:
        return next(((name, self._prompts[name].pop(0)) for name in model_names if self._prompts.get(name)), None)


def initialize_worker() -> None:
    import torch
    from transformers import logging, pipeline  # noqa: F401 (the slow import, done before any load is timed)

    torch.set_num_threads(1)
    logging.set_verbosity_error()
    logging.disable_progress_bar()


def download_model(name: str) -> str:
    return snapshot_download(name, allow_patterns=["model.safetensors", "*.json", "*.txt"], ignore_patterns="*/*")


def load_pipeline(task: str, name: str) -> Any:
    from transformers import pipeline

    return pipeline(task, download_model(name), device="cpu")  # hotseat moves it to the GPU when a job needs it


def report_token(token_ids: Any, scores: Any, **_: Any) -> bool:
    """A stopping criterion, which transformers calls after each token."""
    hotseat.progress(token_ids.shape[-1])  # raises `hotseat.Cancelled` once the job is cancelled
    return False


def generate_text(generator: Any, prompt: str, token_count: int = 12) -> str:
    options = {"max_new_tokens": token_count, "min_new_tokens": token_count, "do_sample": False}
    text = str(generator(prompt, stopping_criteria=[report_token], **options)[0]["generated_text"])
    hotseat.release_run_slot()
    time.sleep(UPLOAD_S)  # simulates an upload, which needs no GPU
    return text


def classify_text(classifier: Any, text: str) -> str:
    return str(classifier(text)[0]["label"])


async def process_jobs(pool: hotseat.ProcessPool, server: JobServer) -> None:
    while job := server.pull_job(pool.wanted()):
        name, prompt = job
        text = await pool.run(name, generate_text, prompt, prepare=partial(download_model, name), retries=1)
        print(f"{name}: {await pool.run('classifier', classify_text, text)}: {text!r}")


async def cancel_long_job(pool: hotseat.ProcessPool) -> None:
    """Simulate a client that disconnects after the first few of 900 tokens."""
    name = next(name for name in pool.wanted() if name in GENERATOR_MODELS)
    lengths: list[int] = []

    def handle_progress(length: int) -> None:
        lengths.append(length)
        if len(lengths) == 5:
            job.cancel()

    job = pool.submit(name, generate_text, PROMPTS[0], 900, on_progress=handle_progress)
    await asyncio.wait([asyncio.wrap_future(job)])
    print(f"cancelled: {job.cancelled()}, after {len(lengths)} tokens")


async def main() -> None:
    async with hotseat.ProcessPool(
        workers=2, max_running=1, initializer=initialize_worker, progress_timeout=120
    ) as pool:
        for name in GENERATOR_MODELS:
            pool.add(name, load=partial(load_pipeline, "text-generation", name), **MODEL_OPTIONS)
        load_classifier = partial(load_pipeline, "text-classification", CLASSIFIER_MODEL)
        pool.add("classifier", load=load_classifier, service=True, **MODEL_OPTIONS)
        server = JobServer()
        # Four consumers keep enough jobs queued for the next model to load while this one runs.
        await asyncio.gather(*(process_jobs(pool, server) for _ in range(4)))
        await cancel_long_job(pool)
        print(pool.status())


if __name__ == "__main__":
    disable_progress_bars()
    asyncio.run(main())
