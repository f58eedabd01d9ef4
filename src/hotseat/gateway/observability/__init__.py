"""The dashboard, the routes behind `hotseat ps` and `hotseat why`, and metrics. All report the scheduler's reasons."""

from hotseat.gateway.observability.routes import add_routes

__all__ = ["add_routes"]
