"""Runs the real core and driver in virtual time, to test them and to replay recordings."""

from hotseat.simulator.clock import SimulatedTask, VirtualClock
from hotseat.simulator.simulation import SimulatedRequest, Simulation, TransitionTimes

__all__ = ["SimulatedRequest", "SimulatedTask", "Simulation", "TransitionTimes", "VirtualClock"]
