import pytest

from tests.support.ray_cluster import LocalRayCluster, is_isolated

GPU_NODES = ("n1", "n2", "n3")


@pytest.fixture(autouse=True, scope="session")
def require_isolation():
    if not is_isolated():
        pytest.skip("run by test_on_ray.py, in a loopback-only network namespace")


@pytest.fixture(scope="session")
def session_cluster(require_isolation):
    """A cluster with a head that has no GPU."""
    import ray

    with LocalRayCluster() as cluster:
        cluster.add_nodes("head")
        ray.init(cluster.address)
        yield cluster
        ray.shutdown()


@pytest.fixture(scope="module")
def cluster(session_cluster):
    """The cluster with three nodes that each declare one GPU. Nodes that an earlier module killed are restarted."""
    session_cluster.add_nodes(
        *(name for name in GPU_NODES if name not in session_cluster.nodes), cpu_count=0, gpu_count=1
    )
    return session_cluster
