"""A pool that takes its share from a gateway."""

import pytest

import hotseat
from tests.support.gateway import find_free_port, wait_until
from tests.support.pools import TIMEOUT_S, TransitionLog, run_in_background


def create_pool(url, log, budget="6GiB"):
    pool = hotseat.Pool(budget, device="cpu", gateway=url)
    hooks = {"wake": lambda _: log.append("restore"), "park": lambda _: log.append("offload")}
    pool.add("a", load=lambda: "A", memory="5GiB", **hooks)
    return pool


def list_reserved_gib(gateway):
    return [lease["memory_bytes"] >> 30 for lease in gateway.get_status()["leases"] if lease["memory_bytes"]]


def test_idle_pool_offloads_for_the_gateway_and_a_busy_one_finishes_first(gateway):
    log = TransitionLog()
    with create_pool(gateway.url, log) as pool:
        assert list_reserved_gib(gateway) == []
        assert pool.submit("a", str).result(TIMEOUT_S) == "A"
        assert gateway.chat("small").status_code == 200
        assert (log, list_reserved_gib(gateway)) == (["restore"], [6])
        assert gateway.chat("big").status_code == 200
        assert (log, list_reserved_gib(gateway)) == (["restore", "offload"], [])
        with pool.use("a"):
            assert "big" not in gateway.get_states()
            response = run_in_background(gateway.chat, "big")
            wait_until(lambda: pool.status().waiting)
            assert log[2:] == ["restore"] and not response.done()
        assert response.result(TIMEOUT_S).status_code == 200


def test_two_pools_with_backlogs_never_hold_the_memory_together(gateway):
    log = TransitionLog()
    with create_pool(gateway.url, log) as first, create_pool(hotseat.connect(gateway.url), log) as second:
        clients = [run_in_background(lambda pool=pool: list(pool.map("a", max, "b" * 50))) for pool in (first, second)]
        assert [client.result(TIMEOUT_S) for client in clients] == [["b"] * 50] * 2
    assert len(log) >= 3 and set(log[::2]) == {"restore"} and set(log[1::2]) == {"offload"}


def test_request_that_times_out_withdraws_the_reservation(gateway):
    blocker = hotseat.connect(gateway.url).reserve(memory="all").acquire()
    with create_pool(gateway.url, []) as pool:
        with pytest.raises(TimeoutError, match="the gateway"):
            pool.submit("a", str, timeout=0.1).result(TIMEOUT_S)
        wait_until(lambda: not gateway.get_status()["waiting"])
    blocker.release()


def test_errors_of_the_gateway_fail_the_waiting_requests(gateway):
    with create_pool(gateway.url, [], "11GiB") as pool, pytest.raises(hotseat.ModelTooLarge):
        pool.preload("a")
    with create_pool(f"127.0.0.1:{find_free_port()}", []) as pool, pytest.raises(hotseat.Error, match="No gateway"):
        pool.preload("a")
    with pytest.raises(ValueError, match="size to reserve"):
        hotseat.Pool(gateway=gateway.url)


def test_reservation_releases_its_run_slot_on_the_gateway(gateway):
    with hotseat.connect(gateway.url).reserve(exclusive=True, memory="1GiB"):
        hotseat.release_run_slot()
        assert gateway.chat("small").status_code == 200
        assert list_reserved_gib(gateway) == [1]
