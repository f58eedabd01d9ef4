"""Recognizes the requests that observe a model server without using it."""

import re

from aiohttp import web

from hotseat.config import Config, ModelConfig
from hotseat.gateway.model_resolver import RouteTarget

_MONITORING_PATH_PATTERN = re.compile(
    r"(/v1|/api)?/(metrics|props|slots|healthz?|(health/)?(live|ready)z?|ping|version|load|is_sleeping"
    r"|(get_)?(server_info|model_info|load)|system_stats|queue)/?"
)
_DEFAULT_IGNORED_PATTERNS = Config().ignored_path_patterns
_ENTRY_PATHS = ("/", "/models", "/v1/models")  # often the health endpoint, but also the first request of a client


def is_monitoring_request(request: web.Request, target: RouteTarget, upstream_path: str) -> bool:
    """Return whether it reads the server's status. `?autoload=true` makes it an ordinary request."""
    if request.method not in ("GET", "HEAD") or request.query.get("autoload") in ("1", "true"):
        return False
    if isinstance(target.config, ModelConfig) and upstream_path == target.config.server.health_endpoint:
        return upstream_path not in _ENTRY_PATHS
    return bool(_MONITORING_PATH_PATTERN.fullmatch(upstream_path))


def matches_ignored_path(config: Config, upstream_path: str) -> bool:
    return any(re.search(pattern, upstream_path) for pattern in config.ignored_path_patterns)


def is_ignored_request(request: web.Request, config: Config, upstream_path: str) -> bool:
    """The default patterns describe static files, so a POST that happens to match them is still work."""
    is_possible_work = (
        request.method not in ("GET", "HEAD") and config.ignored_path_patterns == _DEFAULT_IGNORED_PATTERNS
    )
    return not is_possible_work and matches_ignored_path(config, upstream_path)
