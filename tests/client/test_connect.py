import asyncio
import subprocess
import sys

import aiohttp
import psutil
import pytest

import hotseat
from hotseat.client.address import GatewayUnreachable
from tests.support.gateway import find_free_port, run_gateway, wait_until
from tests.support.pools import TIMEOUT_S, LeaseHolderThread, run_in_background


def request_reservation(gateway, **options):
    return hotseat.connect(gateway.url).reserve(**options)


def get_first_response(gateway, *messages, **options):
    """Send `messages` on a new connection, and return the gateway's first message."""

    async def main():
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{gateway.url}/hotseat/reserve", **options) as socket,
        ):
            for message in messages:
                await socket.send_str(message)
            return await socket.receive_json()

    return asyncio.run(main())


def test_reservation_evicts_an_idle_model_and_blocks_only_models_that_do_not_fit(gateway):
    assert gateway.chat("big").status_code == 200
    with request_reservation(gateway, memory="8GiB", label="Training") as lease:
        assert lease.devices
        assert gateway.get_status()["models"]["big"]["state"] == "unloaded"
        big = run_in_background(gateway.chat, "big")
        assert "Training" in wait_until(lambda: gateway.get_status()["queue"])[0]["reason"]
        assert gateway.chat("small").status_code == 200
        assert not big.done()
    assert big.result(TIMEOUT_S).status_code == 200


def test_higher_priority_request_preempts_the_holder(gateway):
    messages = []
    hooks = {"park": lambda: messages.append("park"), "wake": lambda: messages.append("wake")}
    training = LeaseHolderThread(
        request_reservation(gateway, memory="8GiB", on_pause=messages.append, **hooks)
    ).wait_until_granted()
    assert gateway.chat("big", headers={"X-Hotseat-Priority": "1"}).status_code == 200
    training.wait_for_progress()
    training.stop()
    assert messages == ["park", "Suspended while big runs", "wake"]


def test_remote_leases_nest_wait_and_pause_like_local_ones(gateway):
    messages = []
    holder = LeaseHolderThread(request_reservation(gateway, exclusive=True, label="Generation")).wait_until_granted()
    with pytest.raises(TimeoutError, match="Generation"):
        request_reservation(gateway, exclusive=True, timeout=0.3, on_wait=messages.append, on_wait_after=0).acquire()
    assert "number 1" in messages[0]
    with (
        request_reservation(gateway, exclusive=True, priority=1),
        request_reservation(gateway, exclusive=True, timeout=0),
    ):
        assert [lease["paused"] for lease in gateway.get_status()["leases"]] == [True, False, False]
    holder.wait_for_progress()
    holder.stop()


def test_task_can_reserve_and_yield(gateway):
    async def main():
        async with request_reservation(gateway, exclusive=True):
            tool = run_in_background(
                lambda: request_reservation(gateway, exclusive=True, priority=1).acquire().release()
            )
            while not await hotseat.give_way_async():
                await asyncio.sleep(0.01)
        return tool

    assert asyncio.run(main()).result(TIMEOUT_S) is None


def test_unschedulable_request_raises_the_same_errors_as_a_pool(gateway):
    with pytest.raises(hotseat.ModelTooLarge):
        request_reservation(gateway, memory="11GiB").acquire()
    with request_reservation(gateway, memory="8GiB"), pytest.raises(hotseat.Deadlock):
        request_reservation(gateway, memory="8GiB").acquire()


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_killed_holder_is_released_although_its_forked_child_lives(gateway):
    script = f"""
import os, time, hotseat
with hotseat.connect({gateway.url!r}).reserve(memory="8GiB"):
    if child_pid := os.fork():
        print(child_pid, flush=True)
    time.sleep(120)
"""
    with subprocess.Popen([sys.executable, "-W", "ignore", "-c", script], stdout=subprocess.PIPE) as holder:
        child = psutil.Process(int(holder.stdout.readline()))
        try:
            assert gateway.get_status()["leases"]
            holder.kill()
            wait_until(lambda: not gateway.get_status()["leases"], 30)
        finally:
            child.kill()


@pytest.mark.parametrize("stop_method", ["terminate", "kill"])
def test_gateway_exit_notifies_holders_and_fails_waiters(tmp_path, stop_method):
    messages = []
    with run_gateway(tmp_path, None) as gateway:
        paused = LeaseHolderThread(
            request_reservation(gateway, exclusive=True, on_lost=messages.append)
        ).wait_until_granted()
        running = LeaseHolderThread(
            request_reservation(gateway, exclusive=True, priority=1, on_lost=messages.append)
        ).wait_until_granted()
        waiter = LeaseHolderThread(request_reservation(gateway, exclusive=True, label="Waiter"))
        wait_until(lambda: "Waiter" in gateway.get("/hotseat/status").text)
        getattr(gateway.process, stop_method)()
        gateway.process.wait(TIMEOUT_S)
    assert isinstance(waiter.future.exception(TIMEOUT_S), hotseat.Closed)
    for holder in (paused, running):
        holder.wait_for_progress()
        holder.stop()
    wait_until(lambda: len(messages) == 2)
    assert all("continues to run" in message for message in messages)


def test_unreachable_gateway_error_says_how_to_start_one():
    with pytest.raises(GatewayUnreachable, match="hotseat serve"):
        hotseat.connect(f"127.0.0.1:{find_free_port()}").reserve(exclusive=True).acquire()


def test_keys_and_origins_are_checked(gateway, tmp_path):
    with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
        get_first_response(gateway, '{"type": "reserve", "exclusive": true}', origin="https://other.example")
    with run_gateway(tmp_path, {"apiKeys": ["sesame"]}) as gateway:
        with pytest.raises(hotseat.Error, match="HOTSEAT_API_KEY"):
            request_reservation(gateway, exclusive=True).acquire()
        hotseat.connect(gateway.url, api_key="sesame").reserve(exclusive=True).acquire().release()


def test_documented_messages_work_from_any_client(gateway):
    assert get_first_response(gateway, '{"type": "reserve", "memory": "1MiB", "label": "Render"}')["type"] == "granted"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("{", "truncated"),
        pytest.param('{"x": ' + "[" * 1000, "limit is 1,000 levels", id="deep"),
        ('{"type": "reserve"}', "nothing to reserve"),
        ('{"type": "reserve", "memory": -1}', "not a size"),
        ('{"type": "reserve", "memroy": 1}', "memroy"),
        ('{"type": "reserve", "memory": "99999999999999999999TiB"}', "allocatable capacity"),
        ('{"type": "join", "owner": "unknown"}', "no reservation"),
    ],
)
def test_invalid_message_gets_an_error_with_its_cause(gateway, message, cause):
    assert cause in get_first_response(gateway, message)["message"]
