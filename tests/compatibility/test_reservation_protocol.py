"""The JSON messages on the WebSocket at `/hotseat/reserve`, from a client that shares no code with hotseat."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import pytest

from tests.compatibility.harness import GIB, MIB, TIMEOUT_S, assert_contains


@asynccontextmanager
async def open_connection(gateway, **message):
    async with aiohttp.ClientSession() as session, session.ws_connect(f"{gateway.url}/hotseat/reserve") as connection:
        await connection.send_json(message)
        yield connection


async def expect_message(connection, **expected):
    """Check the next message of the expected type. Only `error` and `granted` must not precede it."""
    while (message := await connection.receive_json(timeout=TIMEOUT_S))["type"] != expected["type"]:
        assert message["type"] not in ("error", "granted"), message
    assert_contains(message, expected)


@pytest.mark.parametrize(("memory", "memory_bytes"), [("8MiB", 8 * MIB), (8 * MIB, 8 * MIB), ("all", GIB)])
def test_reserve_fields(gateway, memory, memory_bytes):
    fields = {"memory": memory, "exclusive": True, "priority": 3, "label": "Render", "gives_way": True}
    fields |= {"parks_memory": True, "owner": "owner-token", "caller": "caller-token", "detached": True}

    async def reserve_memory():
        async with open_connection(gateway, type="reserve", **fields) as holder:
            env = {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
            await expect_message(holder, type="granted", devices=["cuda:0"], env=env)
            lease = {"name": "Render", "models": [], "priority": 3, "memory_bytes": memory_bytes, "exclusive": True}
            assert_contains(gateway.get_status()["leases"], [lease])

    asyncio.run(reserve_memory())


@pytest.mark.parametrize("uses_join", [False, True])
def test_preemption_messages(gateway, uses_join):
    async def preempt_holder(holder):
        async with open_connection(gateway, type="reserve", exclusive=True, priority=1, label="Upscale") as preemptor:
            await expect_message(preemptor, type="waiting", place=1, reason=...)
            await expect_message(holder, type="asked", by="Upscale")
            await holder.send_json({"type": "give_way"})
            await expect_message(preemptor, type="granted")
            assert sorted(lease["paused"] for lease in gateway.get_status()["leases"]) == [False, True]
        await expect_message(holder, type="asked", by=None)
        await expect_message(holder, type="resumed")

    async def hold_reservation():
        async with open_connection(gateway, type="reserve", exclusive=True, gives_way=True, owner="token") as holder:
            await expect_message(holder, type="granted")
            if uses_join:
                async with open_connection(gateway, type="join", owner="token") as member:
                    await expect_message(member, type="granted")
                    await preempt_holder(member)
            else:
                await preempt_holder(holder)

    asyncio.run(hold_reservation())


@pytest.mark.parametrize(
    ("message", "error_name"),
    [
        ({"type": "reserve", "memory": "2GiB"}, "ModelTooLarge"),
        ({"type": "reserve"}, "Error"),
        ({"type": "join", "owner": "missing"}, "Closed"),
    ],
)
def test_error_message(gateway, message, error_name):
    async def send_message():
        async with open_connection(gateway, **message) as connection:
            await expect_message(connection, type="error", error=error_name, message=...)
            assert (await connection.receive(TIMEOUT_S)).type is aiohttp.WSMsgType.CLOSE

    asyncio.run(send_message())
