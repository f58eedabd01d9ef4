"""Threads and tasks run random pool operations concurrently."""

import asyncio
import concurrent.futures
import contextlib
import random
import time

import hotseat
from tests.support.gateway import wait_until
from tests.support.pools import TIMEOUT_S, is_idle, run_in_background

SIZES = {"a": 6, "b": 6, "c": 4, "d": 2}
DURATION_S = 2
EXPECTED_ERRORS = (TimeoutError, hotseat.Deadlock, hotseat.ModelTooLarge)


class FakeModel:
    is_resident = False

    def __init__(self, name, models):
        self.size, self.models = SIZES[name], models

    def restore(self):
        self.is_resident = True
        assert sum(model.size for model in self.models if model.is_resident) <= 10

    def offload(self):
        self.is_resident = False

    def run_steps(self):
        for _ in range(3):
            assert self.is_resident
            time.sleep(0.0002)
            assert self.is_resident
            hotseat.give_way()

    def generate_items(self):
        for _ in range(3):
            yield self.run_steps()


def test_every_request_ends_and_no_model_is_offloaded_in_use():
    seed = random.randrange(10**9)
    print("seed", seed)
    rng, models, jobs = random.Random(seed), [], []
    pool = hotseat.Pool(budget=10, device="cpu", patience=0.02)
    for name in SIZES:
        models.append(model := FakeModel(name, models))
        pool.add(name, model, wake=FakeModel.restore, park=FakeModel.offload, memory=model.size, slots=2)
    end_s = time.monotonic() + DURATION_S

    def choose_options():
        options = {"priority": rng.randrange(3), "exclusive": rng.random() < 0.2}
        return options | {"timeout": rng.choice([None, None, 0.002])}

    def choose_name():
        return rng.choice(list(SIZES))

    def use_model(depth=0):
        with pool.use(choose_name(), **choose_options()) as model:
            model.run_steps()
            if depth < 2 and rng.random() < 0.3:
                rng.choice([use_model, reserve_memory, submit_job])(depth + 1)

    def reserve_memory(depth=0):
        with pool.reserve(memory=rng.randrange(1, 6), park=list, wake=list, **choose_options()):
            hotseat.give_way()
            use_model(depth + 1)

    def submit_job(depth=0):
        jobs.append(job := pool.submit(choose_name(), FakeModel.run_steps, **choose_options()))
        rng.choice([job.cancel, job.exception, job.exception, list])()

    async def read_stream():
        async for _ in pool.stream(choose_name(), FakeModel.generate_items, **choose_options()):
            pass

    async def run_with_timeout():
        await asyncio.wait_for(
            rng.choice([read_stream, lambda: pool.run(choose_name(), FakeModel.run_steps)])(), rng.random() / 100
        )

    def run_actor():
        while time.monotonic() < end_s:
            with contextlib.suppress(*EXPECTED_ERRORS):
                rng.choice(
                    [use_model, use_model, reserve_memory, submit_job, lambda: asyncio.run(run_with_timeout())]
                )()

    actors = [run_in_background(run_actor) for _ in range(6)]
    assert not concurrent.futures.wait(actors, TIMEOUT_S).not_done, pool.status()
    assert [actor.result() for actor in actors] == [None] * 6
    assert not concurrent.futures.wait(jobs, TIMEOUT_S).not_done, pool.status()
    assert all(job.cancelled() or isinstance(job.exception(), (*EXPECTED_ERRORS, type(None))) for job in jobs)
    wait_until(lambda: is_idle(pool))
    pool.close(timeout=TIMEOUT_S)
    assert not any(model.is_resident for model in models)
