"""Starts Python programs from a fork server that has already imported their libraries. Linux only."""

from hotseat.system.fork_server.command import Program, parse_python_command
from hotseat.system.fork_server.plan_store import ImportPlanStore
from hotseat.system.fork_server.warm_starter import TracedProcess, WarmStarter

__all__ = ["ImportPlanStore", "Program", "TracedProcess", "WarmStarter", "parse_python_command"]
