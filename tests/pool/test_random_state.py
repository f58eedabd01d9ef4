"""A pause does not change what a seeded holder draws."""

import random
from contextvars import Context

import pytest

import hotseat
from tests.support.gateway import wait_until
from tests.support.modules import torch
from tests.support.pools import TIMEOUT_S

numpy = pytest.importorskip("numpy")


def seed_generators(seed):
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def draw_numbers(_=None):
    return random.random(), numpy.random.randn(), torch.rand(1).item()


def pause_for_job(pool, function):
    job = Context().run(pool.submit, "a", function, priority=1)
    wait_until(hotseat.give_way)
    return job.result(TIMEOUT_S)


def test_seeded_numbers_are_the_same_with_and_without_pauses():
    seed_generators(42)
    expected = [draw_numbers() for _ in range(3)]
    with create_pool() as pool, pool.use("holder"):
        seed_generators(42)
        for numbers in expected:
            assert draw_numbers() == numbers
            pause_for_job(pool, lambda _: seed_generators(7))


def test_unseeded_preemptors_do_not_repeat_each_other():
    with create_pool() as pool:
        with pool.use("holder"):
            draws = [pause_for_job(pool, draw_numbers) for _ in range(2)]
        draws.append(draw_numbers())
    assert [len(set(numbers)) for numbers in zip(*draws, strict=True)] == [3, 3, 3]


def create_pool():
    pool = hotseat.Pool(budget=10, device="cpu", max_running=1)
    for name in ("holder", "a"):
        pool.add(name, load=object, memory=1)
    return pool
