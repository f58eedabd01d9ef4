"""Loads a model before any caller requests it."""

from hotseat.core import Request, RequestReleased, RequestSpec, RequestState, RequestSubmitted
from hotseat.engine.driver import Driver


def preload_model(driver: Driver, name: str) -> None:
    """Submit a request for the model, and release it as soon as it is granted. Return without waiting."""

    def release_unless_waiting(request: Request) -> None:
        if request.state is not RequestState.WAITING:
            driver.send(RequestReleased(request))

    request = Request(RequestSpec((name,)), release_unless_waiting)
    driver.send(RequestSubmitted(request))
    release_unless_waiting(request)
