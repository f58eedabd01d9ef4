import asyncio
import threading
from queue import SimpleQueue

from hotseat.memory.resource_monitor import ResourceMonitor


def test_polling_continues_after_exceptions_and_logs_the_series_once(caplog):
    errors, recovered = [OSError("first"), ValueError("second")], threading.Event()

    def poll():
        if errors:
            raise errors.pop(0)
        recovered.set()

    monitor = ResourceMonitor(poll, interval_s=0.001)
    monitor.start()
    assert recovered.wait(30)
    monitor.stop()
    assert [str(record.exc_info[1]) for record in caplog.records] == ["first"]


def test_suspended_monitor_polls_once_for_each_wake_and_ends_when_stopped():
    threads = SimpleQueue()
    monitor = ResourceMonitor(lambda: threads.put(threading.current_thread()), interval_s=0.001)
    monitor.start()
    threads.get(timeout=30)
    monitor.wake()
    thread = threads.get(timeout=30)
    monitor.stop()
    thread.join(30)
    assert not thread.is_alive() and threads.empty()


def test_coroutine_is_polled_on_its_event_loop():
    async def poll_once():
        polled_loop = asyncio.get_running_loop().create_future()

        async def poll():
            polled_loop.set_result(asyncio.get_running_loop())

        monitor = ResourceMonitor.from_coroutine(poll, interval_s=0.001)
        monitor.start()
        assert await polled_loop is asyncio.get_running_loop()
        monitor.stop()

    asyncio.run(poll_once())
