"""Elastic models are whole where that is possible, and otherwise get what is left."""

from hotseat.errors import ModelTooLarge
from tests.core.factories import build_model, build_simulation, build_torch_model


def build_elastic_model(name, size):
    return build_torch_model(name, size, elastic_min_bytes=4, slots=1)


def get_sizes_at(simulation, at_s):
    """Return the resident and the streamed bytes of each model that is ready."""
    simulation.run_until(at_s)
    models = simulation.driver.get_status().models
    return {
        name: (model.resident_bytes, model.streamed_bytes) for name, model in models.items() if model.state == "ready"
    }


def test_oversized_model_takes_the_memory_of_idle_models():
    simulation = build_simulation(build_elastic_model("large", 40), build_model("small", 10))
    simulation.submit_request("small", at_s=0, duration_s=1)
    simulation.submit_request("large", at_s=100, duration_s=50)
    assert get_sizes_at(simulation, 120) == {"large": (24, 16)}


def test_model_that_can_be_whole_waits_instead_of_streaming():
    simulation = build_simulation(build_elastic_model("fits", 20), build_model("small", 10))
    simulation.submit_request("small", at_s=0, duration_s=30)
    simulation.submit_request("fits", at_s=10, duration_s=50)
    assert get_sizes_at(simulation, 30) == {"small": (10, 0)}
    assert get_sizes_at(simulation, 60) == {"fits": (20, 0)}


def test_partial_replica_grows_when_memory_is_freed():
    simulation = build_simulation(build_elastic_model("large", 40))
    simulation.submit_request(at_s=0, duration_s=30, memory_bytes=10)
    simulation.submit_request("large", at_s=1, duration_s=40)
    assert get_sizes_at(simulation, 35) == {"large": (14, 26)}, "a grant does not change during a lease"
    assert get_sizes_at(simulation, 60) == {"large": (24, 16)}


def test_next_request_takes_the_memory_of_a_model_that_has_become_idle():
    simulation = build_simulation(build_elastic_model("large", 40), build_model("small", 10))
    simulation.submit_request("small", at_s=0, duration_s=30)
    simulation.submit_request("large", at_s=10, duration_s=10)
    simulation.submit_request("large", at_s=100, duration_s=50)
    assert get_sizes_at(simulation, 20) == {"large": (14, 26), "small": (10, 0)}
    assert get_sizes_at(simulation, 120) == {"large": (24, 16)}


def test_only_the_largest_model_of_a_request_streams_and_only_for_that_request():
    simulation = build_simulation(build_elastic_model("a", 20), build_elastic_model("b", 10))
    simulation.submit_request("a", at_s=0, duration_s=1)
    simulation.submit_request("a", "b", at_s=50, duration_s=30)
    simulation.submit_request("a", at_s=200, duration_s=30)
    assert get_sizes_at(simulation, 70) == {"a": (14, 6), "b": (10, 0)}
    assert get_sizes_at(simulation, 220) == {"a": (20, 0)}


def test_model_whose_minimum_does_not_fit_is_too_large():
    simulation = build_simulation(build_torch_model("large", 40, elastic_min_bytes=25))
    client = simulation.submit_request("large", at_s=0, duration_s=1)
    simulation.run_until(1)
    assert isinstance(client.error, ModelTooLarge) and "25 on gpu0 with streaming" in str(client.error)
