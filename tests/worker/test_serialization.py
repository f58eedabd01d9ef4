"""The serialization of calls, results and exceptions between the pool and a worker."""

import asyncio
import sys
import threading
import traceback
import urllib.error

import pytest

import hotseat


class CustomInitError(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class FailsToUnpickle:
    def __reduce__(self):
        return int, ("not a number",)


def return_value(_, value):
    return value


def raise_error(_, create_error):
    raise create_error()


def test_exception_keeps_its_type_fields_and_remote_traceback(pool):
    error = pool.submit("text", raise_error, lambda: CustomInitError(7, reason="no")).exception()
    assert (type(error), str(error), error.code) == (CustomInitError, "7: no", 7)
    assert "raise create_error()" in "".join(traceback.format_exception(error))


@pytest.mark.parametrize(
    "create_error",
    [
        lambda: FileNotFoundError(2, "Missing", "x.bin"),
        lambda: urllib.error.ContentTooShortError("cut", b"x"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "failing_job"),
        lambda: TimeoutError("raised by the job"),
        EOFError,
        lambda: SystemExit(3),
    ],
)
def test_exception_is_not_corrupted_and_worker_survives(pool, create_error):
    initial_pid = pool.status().workers[0].pid
    error = pool.submit("text", raise_error, create_error).exception()
    assert (type(error), str(error)) == (type(create_error()), str(create_error()))
    assert pool.status().workers[0].pid == initial_pid


@pytest.mark.parametrize(
    ("call", "message_pattern"),
    [
        ((return_value, threading.Lock()), "pickle the job's function or arguments.*lock"),
        ((lambda _: threading.Lock(),), "pickle the result.*lock"),
        ((return_value, FailsToUnpickle()), "unpickle the function or arguments sent.*not a number"),
        ((lambda _: FailsToUnpickle(),), "unpickle the result"),
        ((raise_error, lambda: KeyError(threading.Lock())), "(?s)cannot be pickled.*KeyError"),
        ((lambda _: hotseat.progress(threading.Lock()),), "pickle the progress value"),
    ],
)
def test_pickling_error_fails_only_that_job(pool, call, message_pattern):
    failing_job, next_job = pool.submit("text", *call), pool.submit("text", return_value, 1)
    with pytest.raises(hotseat.Error, match=message_pattern):
        failing_job.result()
    assert next_job.result() == 1
    assert pool.status().models["text"].loads == 1


def test_unpicklable_model_is_named_in_error(create_pool):
    pool, lock = create_pool(), threading.Lock()
    pool.add("locked", load=lambda: lock)
    with pytest.raises(hotseat.Error, match="pickle model 'locked'"):
        pool.submit("locked", return_value, 1).result()


def test_on_progress_exception_is_logged_and_job_continues(pool, caplog):
    job = pool.submit("text", lambda _: hotseat.progress(0) or "done", on_progress=lambda value: 1 / value)
    assert job.result() == "done"
    assert "ZeroDivisionError" in caplog.text


def test_job_has_empty_standard_input(pool):
    assert pool.submit("text", lambda _: sys.stdin.read()).result() == ""


def test_stream_is_closed_in_worker_when_consumer_stops(pool, event_log):
    def generate_letters(text):
        try:
            yield from text
        finally:
            event_log.record_event("closed", text)

    async def read_streams():
        assert [letter async for letter in pool.stream("text", generate_letters)] == list("text")
        stream = pool.stream("text", generate_letters, run_timeout=1)
        await anext(stream)
        await asyncio.sleep(1.1)  # the consumer's time does not count towards run_timeout
        assert await anext(stream) == "e"
        await stream.aclose()
        await pool.run("text", return_value, None)

    asyncio.run(read_streams())
    assert event_log.list_names("closed") == ["text", "text"]


def test_arrays_arrive_intact_and_writable(pool):
    numpy = pytest.importorskip("numpy")
    large_array = numpy.arange(3_000_000.0).reshape(1000, -1)
    arrays = [
        large_array,
        large_array.T,
        large_array[::2, 1::3],
        large_array[:40],
        large_array[0, :5],
        large_array[:0],
        numpy.array([None, "x"]),
    ]
    for sent, received in zip(arrays, pool.submit("text", return_value, arrays).result(), strict=True):
        assert received.flags.writeable
        numpy.testing.assert_array_equal(received, sent, strict=True)
    assert pool.submit("text", return_value, b"x" * 5_000_000).result() == b"x" * 5_000_000


def test_generator_result_and_invalid_timeout_are_rejected():
    with hotseat.ProcessPool(1, budget=10, device="cpu") as pool:
        pool.add("m", load=str, memory=1)
        with pytest.raises(TypeError, match="`stream`"):
            pool.submit("m", lambda _: (yield)).result()
        with pytest.raises(ValueError, match="run_timeout"):
            pool.submit("m", str, run_timeout=-1)
