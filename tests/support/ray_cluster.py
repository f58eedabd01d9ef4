"""A real Ray cluster on this machine.

Ray probes cloud metadata and public DNS addresses as it starts, so it runs only in a loopback-only network
namespace. It also gets a PID namespace, so that no process outlives the isolated program.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support.gateway import is_process_running, wait_until

_ISOLATION_COMMAND = [
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"),  # the shell stays as PID 1, to reap orphans
]
_RAY_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_FAST_HEALTH_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}


def get_isolation_error():
    """Return why the namespaces cannot be created here, or None if they can."""
    if not shutil.which("unshare"):
        return "unshare is not installed"
    result = subprocess.run([*_ISOLATION_COMMAND, "true"], capture_output=True, text=True)
    return (result.stderr.strip() or "unshare failed") if result.returncode else None


def run_isolated(argv, **options):
    # A short path, because Ray puts Unix sockets under it.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTEST_"))}
        env |= {**_RAY_ENVIRONMENT, "HOME": home, "RAY_TMPDIR": home, "HOTSEAT_STATE_DIR": f"{home}/state"}
        return subprocess.run([*_ISOLATION_COMMAND, *argv], env=env, **options)


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"] and _RAY_ENVIRONMENT.items() <= os.environ.items()


class LocalRayCluster:
    """The first node to be added is the head."""

    def __init__(self):
        assert is_isolated(), "Ray may only be started through run_isolated."
        from ray import cluster_utils

        self._cluster = cluster_utils.Cluster()
        self.nodes = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._cluster.shutdown()

    @property
    def address(self):
        return self._cluster.address

    def add_nodes(self, *names, cpu_count=1, gpu_count=0):
        """Start the nodes, each with `NODE_NAME` in its environment."""
        for name in names:
            os.environ["NODE_NAME"] = name
            try:
                self.nodes[name] = self._cluster.add_node(
                    wait=False,
                    node_name=name,
                    node_ip_address="127.0.0.1",
                    num_cpus=cpu_count,
                    num_gpus=gpu_count,
                    object_store_memory=80_000_000,
                    include_dashboard=False,
                    _system_config={} if self.nodes else _FAST_HEALTH_CHECKS,
                )
            finally:
                del os.environ["NODE_NAME"]

    def kill_node(self, name):
        """Kill all of the node's processes at once, as when its machine fails."""
        processes = self.list_processes(name)
        for send_signal in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    send_signal(process)
        wait_until(lambda: not any(is_process_running(process.pid) for process in processes))
        del self.nodes[name]

    def list_processes(self, name):
        return [process for process in psutil.process_iter() if get_node_name(process.pid) == name]


def get_node_name(pid):
    """Return the process's node. Search its ancestors too: Ray's workers overwrite their environment with a title."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        names = (ancestor.environ().get("NODE_NAME") for ancestor in (process, *process.parents()))
        return next(filter(None, names), None)


def count_free_gpus():
    import ray

    assert ray.is_initialized()
    return ray.available_resources().get("GPU", 0)
