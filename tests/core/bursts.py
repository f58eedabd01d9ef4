"""Bursts of requests that wait in thousands of different queues. Each function returns the simulation and clients."""

import math
from random import Random

from hotseat.core import DEVICE, DeviceSpec, MachineSpec, ModelSpec
from hotseat.simulator import Simulation, TransitionTimes


def build_unvalidated_simulation(*models, device_sizes=(24,), **machine_fields):
    """`validate_state` takes linear time, so it would make these tests quadratic."""
    devices = tuple(DeviceSpec(f"gpu{index}", size) for index, size in enumerate(device_sizes))
    times = {model.name: TransitionTimes(0.001) for model in models}
    return Simulation(MachineSpec(devices, **machine_fields), models, times)


def submit_distinct_priorities(request_count):
    simulation = build_unvalidated_simulation(ModelSpec("a", {DEVICE: 16}, slots=1))
    priorities = Random(1).sample(range(request_count), request_count)
    return simulation, [simulation.submit_request("a", priority=priority, duration_s=0.001) for priority in priorities]


def submit_distinct_models(request_count):
    """Five requests for each model, of which one fits."""
    models = [ModelSpec(str(index), {DEVICE: 16}) for index in range(request_count // 5)]
    simulation = build_unvalidated_simulation(*models)
    return simulation, [simulation.submit_request(model.name, duration_s=0.001) for model in models * 5]


def submit_distinct_owners(request_count):
    simulation = build_unvalidated_simulation(ModelSpec("outer", {DEVICE: 1}), ModelSpec("inner", {DEVICE: 1}, slots=1))
    clients = []
    for owner in range(request_count):
        outer = simulation.submit_request("outer", owner=owner, caller=owner, duration_s=math.inf)
        clients.append(simulation.submit_request("inner", owner=owner, caller=owner, at_s=1, duration_s=0.001))
        clients[-1].on_end = lambda outer=outer: simulation.end_request(outer)
    return simulation, clients


BURSTS = {"priorities": submit_distinct_priorities, "owners": submit_distinct_owners, "models": submit_distinct_models}
