"""The cost of a scheduling decision, as the queue, the models and the devices grow.

The simulator drives the real core. A closed loop of clients keeps the stated number of requests waiting, for models of
skewed popularity of which a quarter fit. The figure is the CPU time inside `handle_event`, per event.

The second table submits a burst in which no two requests share a queue, and gives the CPU time per request, from
submission to release. It is constant if the total cost is linear.
"""

import logging
import time
from random import Random
from unittest.mock import patch

from benchmarks.measuring import print_header, print_row
from hotseat.core import DEVICE, DeviceSpec, MachineSpec, ModelSpec, handle_event
from hotseat.simulator import Simulation, TransitionTimes
from tests.core.bursts import BURSTS


def measure_event_us(client_count, model_count, device_count=1, event_count=3000, think_s=0.0):
    rng = Random(1)
    names = [f"m{index}" for index in range(model_count)]
    weights = [1 / rank for rank in range(1, model_count + 1)]
    capacity = max(20, model_count * 10 // 4 // device_count)
    machine = MachineSpec(tuple(DeviceSpec(f"gpu{index}", capacity) for index in range(device_count)))
    specs = [ModelSpec(name, {DEVICE: rng.randint(5, 15)}, slots=4, max_replicas=device_count) for name in names]
    simulation = Simulation(machine, specs, {name: TransitionTimes(rng.uniform(2, 10)) for name in names})

    def submit_request():
        at_s = simulation.clock.get_time() + think_s * rng.expovariate(1)
        [name] = rng.choices(names, weights)
        simulation.submit_request(name, at_s=at_s, duration_s=rng.uniform(0.5, 2), on_end=submit_request)

    def time_event(*arguments):
        started_s = time.process_time()
        actions = handle_event(*arguments)
        times_s.append(time.process_time() - started_s)
        return actions

    for _ in range(client_count):
        submit_request()
    simulation.run_until(30)
    times_s = []
    with patch("hotseat.engine.driver.handle_event", time_event):
        while len(times_s) < event_count:
            simulation.run_until(simulation.clock.get_time() + 0.1)
    return 1e6 * sum(times_s) / len(times_s)


def measure_burst_us(submit_burst, request_count):
    started_s = time.process_time()
    simulation, _ = submit_burst(request_count)
    simulation.run_until_idle()
    return 1e6 * (time.process_time() - started_s) / request_count


def main():
    logging.disable()
    print_header("case", "µs per event", "events per second", "ratio to the row above", "goal")
    cases = [
        ("100 requests, 10 models", (100, 10), ""),
        ("10,000 requests, 10 models", (10_000, 10), "no growth"),
        ("10,000 requests, 200 models", (10_000, 200, 1, 1000), "at most 20"),
        ("1,000 models, 256 devices, 2,000 clients with 10 s of think time", (2000, 1000, 256, 1000, 10.0), ""),
    ]
    previous_us = 0.0
    for case, arguments, goal in cases:
        cost_us = measure_event_us(*arguments)
        print_row(
            case, f"{cost_us:,.0f}", f"{1e6 / cost_us:,.0f}", f"{cost_us / previous_us:.2f}" if goal else "", goal
        )
        previous_us = cost_us
    print()
    print_header("distinct", "µs per request, of 1,000", "of 10,000", "ratio", "goal")
    for name, submit_burst in BURSTS.items():
        small_us, large_us = (measure_burst_us(submit_burst, count) for count in (1000, 10_000))
        print_row(name, f"{small_us:,.0f}", f"{large_us:,.0f}", f"{large_us / small_us:.2f}", "at most 1.5")


if __name__ == "__main__":
    main()
