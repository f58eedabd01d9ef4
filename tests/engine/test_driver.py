import threading

import hotseat
from hotseat.core import Request, RequestSpec, RequestSubmitted
from tests.core.factories import build_model, build_simulation


def raise_error(*_):
    raise ValueError("a faulty callback")


def test_exception_in_a_listener_or_callback_stops_no_other_action(caplog):
    simulation = build_simulation(build_model("a"))
    simulation.driver.add_listener(raise_error)
    simulation.driver.send(RequestSubmitted(Request(RequestSpec(("a",)), raise_error)))
    client = simulation.submit_request("a")
    simulation.run_until_idle()
    assert client.granted_at_s == 5
    assert {str(record.exc_info[1]) for record in caplog.records} == {"a faulty callback"}


def test_models_swap_when_no_thread_can_be_started(monkeypatch):
    def fail_to_start(_):
        raise RuntimeError("can't start new thread")

    unloaded = []
    with hotseat.Pool(budget="1GiB", device="cpu") as pool:
        for name in "ab":
            pool.add(name, load=name.upper, unload=unloaded.append, memory="600MiB")
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", fail_to_start)
            for name in "ab":
                with pool.use(name, timeout=30) as model:
                    assert model == name.upper()
        assert unloaded == ["A"]
