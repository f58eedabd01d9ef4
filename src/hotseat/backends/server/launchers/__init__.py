"""Launchers: the ways to create a server's process."""

from hotseat.backends.server.launchers.base import LaunchedProcess, Launcher, RelaunchRequired
from hotseat.backends.server.launchers.registry import create_launchers

__all__ = ["LaunchedProcess", "Launcher", "RelaunchRequired", "create_launchers"]
